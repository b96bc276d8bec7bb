"""What is done with runs and envs, beside training: export, report, tune and check."""
