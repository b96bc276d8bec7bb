"""Writes what a run leaves behind and shows: its folder, checkpoints, metrics, progress and profiles."""
