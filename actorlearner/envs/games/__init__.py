"""Hides the rules of PettingZoo's, RLlib's and other multi-agent envs behind one kind of event."""
