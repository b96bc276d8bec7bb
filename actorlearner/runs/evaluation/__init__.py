"""Scores a policy, shows it and films it, with the actor's stepping code and no learner."""
