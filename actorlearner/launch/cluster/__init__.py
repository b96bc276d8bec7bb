"""Several learner ranks, and the launchers that start them: torchrun, SLURM and Ray."""
