"""A convolution runs as an implicit product, or on a depthwise kernel."""

from tilewright.ops._framework.registry import OpSpec

functions = ("best_conv_layout", "conv1d", "conv2d", "conv3d", "conv_transpose2d")
version = "fac87d743b5f0ece+cf8c9317e279802d"
SPEC = OpSpec("conv", __name__, version, functions, ".problem:Conv", ".task:ConvTask")
