"""What the order of the tiles does to the traffic in L2 and DRAM."""

from typing import NamedTuple

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device

L2_SHARE_KEPT = 0.9
# Programs with consecutive numbers behave as if about this many shared one request to L2.
NEIGHBOURS = 14


class Grid(NamedTuple):
    """Tiles that are walked down bands of rows. A row of tiles shares input, as does a column."""

    rows: Column
    cols: Column
    band: Column
    row_bytes: Column
    col_bytes: Column
    slices: Column = 1  # consecutive programs that share out one tile's reduction

    def neighbourly_bytes(self) -> Column:
        """A tile's share of what it and its neighbours read."""
        tiles = np.maximum(NEIGHBOURS / self.slices, 1)
        rows = np.minimum(self._height(tiles), tiles)
        straddled = 0.5 * (rows > 1)
        cols = np.minimum(tiles / rows + straddled, self.cols)
        shared = rows * self.row_bytes + cols * self.col_bytes
        return shared / np.minimum(tiles, self.rows * self.cols)

    def read_again(self, programs: Column, device: Device) -> tuple[Column, Column]:
        """The bytes that later waves of so many programs read again, and those that L2 has lost.

        Each wave of a band reads the band's rows again, and each band reads every column again.
        """
        tiles = programs / self.slices
        rows = self._height(tiles)
        cols = np.minimum(np.maximum(tiles / rows, 1), self.cols)
        band_bytes, all_cols_bytes = rows * self.row_bytes, self.cols * self.col_bytes
        rows_again = (self.cols / cols - 1) * self.rows * self.row_bytes
        cols_again = (self.rows / rows - 1) * all_cols_bytes
        lost = rows_again * _lost_share(band_bytes + cols * self.col_bytes, device)
        lost += cols_again * _lost_share(band_bytes + all_cols_bytes, device)
        return rows_again + cols_again, lost

    def _height(self, tiles: Column) -> Column:
        """Of the patch that so many consecutive tiles cover."""
        return np.minimum(np.maximum(self.band, tiles / self.cols), self.rows)


def _lost_share(bytes_between: Column, device: Device) -> Column:
    """Of the lines that wait for their next use while so much else is read."""
    filled = np.minimum(bytes_between / (L2_SHARE_KEPT * device.l2_bytes), 1)
    return filled * filled * filled
