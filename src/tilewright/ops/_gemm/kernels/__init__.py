"""Compile workers import these kernels, so none of them may import torch."""
