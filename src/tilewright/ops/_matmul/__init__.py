"""The dense products are `mm`, `bmm`, `addmm` and `linear`."""

from tilewright.ops._framework.registry import OpSpec

functions = ("addmm", "bmm", "linear", "mm")
version = "fac87d743b5f0ece"
SPEC = OpSpec("matmul", __name__, version, functions, ".._gemm.problem:Matmul", ".task:MatmulTask")
