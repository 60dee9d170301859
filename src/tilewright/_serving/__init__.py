"""Readies a model for serving: lists its problems, and loads a bundle's kernels."""
