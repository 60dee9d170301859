"""The kernels of attention, which import only Triton."""
