"""Carries rollouts and weights between actors and their learner. It imports no torch."""
