"""This package implements `tilewright.perf_model`."""
