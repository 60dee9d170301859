"""The kernels. Compile workers import these, so none of them may import torch."""
