"""Rollouts in, batches out."""
