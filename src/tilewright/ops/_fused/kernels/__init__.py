"""The kernels of the fused products, and of their unfused rival."""
