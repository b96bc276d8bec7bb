"""Writes a policy as one file that runs without actorlearner."""
