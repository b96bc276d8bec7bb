"""Defines what passes between the parts: spaces, rollouts and running statistics."""
