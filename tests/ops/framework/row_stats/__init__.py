"""`row_stats` is the smallest op: it is no product, and it has two outputs.

A test copies this folder into `tilewright/ops`, as `_row_stats`. Start a new op from it.
"""

from tilewright.ops._framework.registry import OpSpec

SPEC = OpSpec("row_stats", __name__, "1", ("row_stats",), ".problem:RowStats", ".task:RowStatsTask")
