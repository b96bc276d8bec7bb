"""Runs an actor's policies, in its own process or in a server beside the learner."""
