"""From observations to actions: front end, normalisers, encoders, core and output layer."""
