"""Runs actors and evaluations as child processes on this machine."""

# What their process server imports beforehand. It is named here so that the server can start before torch is imported.
PRELOAD = "actorlearner.launch.local.evaluation_jobs"  # which imports all that an actor needs too
PRELOAD_WITHOUT_TORCH = "actorlearner.launch.local.children"  # for actors with central inference
