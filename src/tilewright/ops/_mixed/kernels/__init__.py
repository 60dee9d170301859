"""The kernels compute the transposed product, so that the weights are the operand in registers."""
