"""Convolution kernels. Like the dense ones, they import only Triton."""
