"""What each of the grouped product's kernels prefers and costs, beyond what its family does."""

from tilewright._core.columns import Column
from tilewright._core.model.work import Work
from tilewright.ops._gemm.families import ByKernel


class OnPointer:
    """It masks what lies past a group's end."""

    tallest_band = 8  # rows of tiles that it walks down

    def zero_bytes(self, work: Work, empty_share: Column) -> Column:
        """Count the zeros that a step loads, if this share of it lies past its group's K."""
        return 0.0

    def step_load_bytes(self, work: Work) -> Column:
        """Count what a step loads, for a group of rows."""
        return work.step_load_bytes


class OnHopper(OnPointer):
    """TMA loads whole boxes: with zeros past a group's K, and the next group past its rows."""

    tallest_band = 16

    def zero_bytes(self, work: Work, empty_share: Column) -> Column:
        return empty_share * work.stage_bytes

    def step_load_bytes(self, work: Work) -> Column:
        return work.stage_bytes


KERNELS = ByKernel(OnPointer(), hopper=OnHopper())
