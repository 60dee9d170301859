"""What is behind `tilewright.perf_model`."""
