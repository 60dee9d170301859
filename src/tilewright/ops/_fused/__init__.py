"""A fused product multiplies one input by up to three weights, and does a layer's next step too."""

from tilewright.ops._framework.registry import OpSpec

version = "fac87d743b5f0ece+8c1d4e0b7a93f265"
SPEC = OpSpec("fused", __name__, version, ("gated_linear",), ".problem:Fused", ".task:FusedTask")
