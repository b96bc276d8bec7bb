"""Starts several learner ranks, locally or by torchrun, SLURM or Ray."""
