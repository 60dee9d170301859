"""A kernel that was tuned for one size runs others, with a schedule that suits each."""

from collections.abc import Sequence

from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm import space as common
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import SPLIT_K, STREAM_K
from tilewright.ops._gemm.families.base import Configs
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._matmul.config import DenseConfig

EXACT_ROWS = 128  # up to here, every row changes what a tile loads
ROW_STEP = 64


def variants(others: Sequence[Config], problem: Matmul, device: Device) -> Configs:
    """The binaries of another size's configs can run this one, if it `lies_as_a_layer`."""
    whole = Table.of(DenseConfig, (c._replace(group_m=8, split=1, tail=0) for c in others))
    whole = whole.where((whole.columns.slide == 0) | (whole.columns.group_rows < problem.m))
    configs = whole.without(SPLIT_K, STREAM_K)
    for family in (SPLIT_K, STREAM_K):
        if own := whole.of_family(family):
            configs += family.sharing(own, problem, device, wide=False)
    configs = common.tile_orders(configs, problem, device, wide=False)
    return Space(configs, common.rules(configs.columns, problem, device)).table


def alike_rows(rows: int, configs: Sequence[Config]) -> range:
    """These row counts have the same tiles as `rows` has, and so the same `variants`.

    A count that fills its tiles stands alone, as it has no overhang to pay for.
    """
    heights = {ROW_STEP, *(c.block_n if c.swap else c.group_rows for c in configs)}
    if rows <= EXACT_ROWS or not all(rows % height for height in heights):
        return range(rows, rows + 1)
    below = max(rows - rows % height for height in heights)
    return range(below + 1, min(rows + -rows % height for height in heights))
