"""A fused product multiplies one input by up to three weights, and does a layer's next step too."""

from tilewright.ops._framework.registry import OpSpec
from tilewright.ops._gemm import VERSION

version = f"{VERSION}+8c1d4e0b7a93f265"
SPEC = OpSpec("fused", __name__, version, ("gated_linear",), ".problem:Fused", ".task:FusedTask")
