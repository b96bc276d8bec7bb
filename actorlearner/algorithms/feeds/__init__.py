"""Turns rollouts into the batches that an algorithm learns from, through a store and a sampler."""
