"""A grouped product gives each group of rows its own weights, as a mixture of experts does."""

from tilewright.ops._framework.registry import OpSpec

functions = ("grouped_mm",)
version = "fac87d743b5f0ece+a1f26e960db1b935"
SPEC = OpSpec("grouped", __name__, version, functions, ".problem:Grouped", ".task:GroupedTask")
