"""Compares runs from the text files in their folders, and so needs no torch."""
