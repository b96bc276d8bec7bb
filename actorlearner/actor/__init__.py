"""Holds the actor loop, the collector, who moves in a game, and where inference runs."""
