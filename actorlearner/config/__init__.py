"""The options of a run: what they are, where they come from, and what they must satisfy."""
