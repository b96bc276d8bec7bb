"""Holds what is done with runs and envs beside training: evaluate, export, report, tune and check."""
