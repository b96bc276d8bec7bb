"""Turns observations into actions, by a front end, normalisers, encoders, a core and an output layer."""
