"""Holds the C sources of the native kernels, and builds and calls them."""
