"""Says how windows walk along one axis of a convolution's input.

A transposed convolution with a stride of s is s ordinary ones, its phases. Phase r makes the
outputs r, r + s and so on, from those taps that land on them, taken in reverse.
"""

from math import gcd
from typing import NamedTuple

from tilewright._core.columns import cdiv


class Phase(NamedTuple):
    taps: int
    last_tap: int  # in the weights. It is the first of the window
    padding: int


class Walk(NamedTuple):
    """Window `o` and its tap `t` read the input at `o * stride - padding + t * dilation`."""

    size: int  # of the input
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int
    # If it is transposed, `outputs`, `taps` and `padding` are the most that any phase has.
    phases: tuple[Phase, ...] = ()
    tap_step: int = 1  # in the weights, between two taps of a phase

    @property
    def is_still(self) -> bool:
        """Whether it has one window, of the input's one place. A line's height is such an axis."""
        is_single = self.size == self.outputs == self.taps == 1
        return is_single and not self.padding and len(self.phases) <= 1

    @property
    def reach(self) -> int:
        """Measure from the first place that any phase of a window reads to the last."""
        phases = self.phases or [Phase(self.taps, 0, self.padding)]
        return max(self.padding - p.padding + (p.taps - 1) * self.dilation for p in phases)

    @property
    def last_corner(self) -> int:
        """Give the last window's first place, counted from the input's last."""
        return (self.outputs - 1) * self.stride - self.padding - (self.size - 1)

    def transposed(self) -> "Walk":
        """Take these to be a transposed convolution's sizes and options, and give its walk."""
        found: dict[int, Phase] = {}
        for tap in range(self.taps):
            ahead, remainder = divmod(tap * self.dilation - self.padding, self.stride)
            earlier = found.get(remainder, Phase(0, 0, 0)).taps
            found[remainder] = Phase(earlier + 1, tap, ahead)
        padding = max(phase.padding for phase in found.values())
        phases = tuple(found.get(r, Phase(0, 0, padding)) for r in range(self.stride))
        common, outputs = gcd(self.stride, self.dilation), cdiv(self.outputs, self.stride)
        window = (max(phase.taps for phase in phases), 1, padding, self.dilation // common)
        return Walk(self.size, outputs, *window, phases, self.stride // common)
