"""Runs actors and evaluations as child processes on this machine."""

# What their process server imports beforehand. It is named here so that the server can start before torch is imported.
PRELOAD = "actorlearner.launch.local.with_torch"
PRELOAD_WITHOUT_TORCH = "actorlearner.launch.local.children"  # for actors with central inference
