"""Declares, loads and checks the options of a run."""
