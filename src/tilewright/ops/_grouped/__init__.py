"""A grouped product gives each group of rows its own weights, as a mixture of experts does."""

from tilewright.ops._framework.registry import OpSpec
from tilewright.ops._gemm import VERSION

functions = ("grouped_mm",)
version = f"{VERSION}+a1f26e960db1b935"
SPEC = OpSpec("grouped", __name__, version, functions, ".problem:Grouped", ".task:GroupedTask")
