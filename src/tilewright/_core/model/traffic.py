"""The order of the tiles decides the traffic in L2 and DRAM."""

from typing import NamedTuple

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device

L2_SHARE_KEPT = 0.9
# Programs with consecutive numbers behave as if about this many shared one request to L2.
NEIGHBOURS = 14


class Grid(NamedTuple):
    """Tiles are walked down groups of rows. A row of tiles shares input, as does a column."""

    rows: Column
    cols: Column
    group_m: Column
    row_bytes: Column
    col_bytes: Column
    slices: Column = 1  # consecutive programs that share out one tile's reduction

    def neighbourly_bytes(self) -> Column:
        """The result is a tile's share of what it and its neighbours read."""
        tiles = np.maximum(NEIGHBOURS / self.slices, 1)
        rows = np.minimum(self._height(tiles), tiles)
        straddled = 0.5 * (rows > 1)
        cols = np.minimum(tiles / rows + straddled, self.cols)
        shared = rows * self.row_bytes + cols * self.col_bytes
        return shared / np.minimum(tiles, self.rows * self.cols)

    def read_again(self, programs: Column, device: Device) -> tuple[Column, Column]:
        """Later waves of so many programs read these bytes again, and L2 has lost those.

        Each wave reads its `group_m` rows again, and each such group reads every column again.
        """
        tiles = programs / self.slices
        rows = self._height(tiles)
        cols = np.minimum(np.maximum(tiles / rows, 1), self.cols)
        group_bytes, all_cols_bytes = rows * self.row_bytes, self.cols * self.col_bytes
        rows_again = (self.cols / cols - 1) * self.rows * self.row_bytes
        cols_again = (self.rows / rows - 1) * all_cols_bytes
        lost = rows_again * _lost_share(group_bytes + cols * self.col_bytes, device)
        lost += cols_again * _lost_share(group_bytes + all_cols_bytes, device)
        return rows_again + cols_again, lost

    def _height(self, tiles: Column) -> Column:
        """So many consecutive tiles cover a patch of this height."""
        return np.minimum(np.maximum(self.group_m, tiles / self.cols), self.rows)


def _lost_share(bytes_between: Column, device: Device) -> Column:
    """L2 loses this share of the lines that wait while so much else is read."""
    filled = np.minimum(bytes_between / (L2_SHARE_KEPT * device.l2_bytes), 1)
    return filled * filled * filled
