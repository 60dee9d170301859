"""The dense products are `mm`, `bmm`, `addmm` and `linear`."""

from tilewright.ops._framework.registry import OpSpec
from tilewright.ops._gemm import VERSION

functions = ("addmm", "bmm", "linear", "mm")
SPEC = OpSpec("matmul", __name__, VERSION, functions, ".._gemm.problem:Matmul", ".task:MatmulTask")
