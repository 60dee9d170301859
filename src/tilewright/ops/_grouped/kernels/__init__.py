"""These kernels are persistent, and find their tiles from tables that only the GPU reads."""
