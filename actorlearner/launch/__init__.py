"""Assembles a run from its options, and keeps its processes alive."""
