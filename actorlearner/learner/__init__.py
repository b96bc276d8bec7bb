"""Holds the learner loop, with its sources, trainers, ranks and hooks."""
