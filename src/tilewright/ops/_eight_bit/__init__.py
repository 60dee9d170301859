"""`scaled_mm` and `int8_mm`, which run the dense kernels on 8-bit tiles."""
