"""`mixed_mm` multiplies 16-bit activations by int8, fp8 or int4 weights."""

from tilewright.ops._framework.registry import OpSpec

functions = ("mixed_mm", "pack_int4")
version = "fac87d743b5f0ece+52119abed5699e7c"
SPEC = OpSpec("mixed", __name__, version, functions, ".problem:Mixed", ".task:MixedTask")
