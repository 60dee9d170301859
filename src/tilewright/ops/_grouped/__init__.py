"""`grouped_mm`, and the contiguous layout of `tilewright.ops.grouped`."""
