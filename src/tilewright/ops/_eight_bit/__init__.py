"""`scaled_mm` and `int8_mm` run the dense kernels on 8-bit tiles."""

from tilewright.ops._framework.registry import OpSpec

functions = ("int8_mm", "scaled_mm")
version = "fac87d743b5f0ece+5bfaf46732a558e1"
SPEC = OpSpec("eight_bit", __name__, version, functions, ".problem:EightBit", ".task:EightBitTask")
