"""A convolution's weights' gradient is a product whose K runs through the output's pixels."""

from tilewright.ops._framework.registry import OpSpec

version = "3d1b7c52e09a48f6"
SPEC = OpSpec("conv_weight", __name__, version, (), ".problem:WeightGradient", ".task:WeightTask")
