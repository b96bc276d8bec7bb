"""Writes a policy as C99 that needs only math.h, with no allocation and no global state."""
