"""Persistent kernels, which find their tiles from tables that only the GPU reads."""
