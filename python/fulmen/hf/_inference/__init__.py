"""A forward pass of a sparse model. One step is call.py, then layer.py, which uses cache.py."""
