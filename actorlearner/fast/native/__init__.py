"""The native kernels: their C sources, how they are built, and how Python calls them."""
