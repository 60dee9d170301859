"""The convolution kernels, like the dense ones, may not import torch."""
