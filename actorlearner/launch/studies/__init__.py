"""Makes many runs as one study: the seeds of an experiment, or the trials of a search."""
