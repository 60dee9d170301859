"""Makes an ordinary convolution of one phase of a transposed one. Gluon calls these too."""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis
from tilewright.ops._conv.kernels.window import output_of
from tilewright.ops._gemm.kernels.arguments import Divisor
from tilewright.ops._gemm.kernels.tiles import divide


@triton.jit
def enter_phase(phase: tl.tensor, axes: tl.tuple, phases: tl.tuple) -> tl.tuple:
    """Give the phase's own axes, and the weights' tap that its windows begin with."""
    if len(phases) == 0:
        return axes, 0
    else:  # Triton 3.6 forgets a named tuple's fields when it is appended to a tuple
        first, first_tap = _enter_along(0, phase, axes, phases)
        if len(axes) == 1:
            return (first,), (first_tap,)
        else:
            second, second_tap = _enter_along(1, phase, axes, phases)
            if len(axes) == 2:
                return (first, second), (first_tap, second_tap)
            else:
                third, third_tap = _enter_along(2, phase, axes, phases)
                return (first, second, third), (first_tap, second_tap, third_tap)


@triton.jit
def count_taps(axes: tl.tuple) -> tl.tensor:
    count = axes[0].taps.value
    for axis in tl.static_range(1, len(axes)):
        count *= axes[axis].taps.value
    return count


@triton.jit
def weights_tap(tap: tl.tuple, last_tap: tl.tuple, phases: tl.tuple) -> tl.tuple:
    """Find a window's tap in the weights."""
    if len(phases) == 0:
        return tap
    else:
        place = ()
        for axis in tl.static_range(len(phases)):
            place += (last_tap[axis] - tap[axis] * phases[axis].tap_step,)
        return place


@triton.jit
def pixel_of(row: tl.tensor, phase: tl.tensor, axes: tl.tuple, phases: tl.tuple) -> tl.tuple:
    """Give the output pixel of a phase's row, and say whether the image has it."""
    pixel, place = output_of(row, axes)
    inside = row >= 0
    for axis in tl.static_range(len(axes)):
        along = place[axis] * phases[axis].count.value + _remainder(phase, phases, axis)
        inside &= along < phases[axis].all_outputs
        pixel = pixel * phases[axis].all_outputs + along
    return pixel, inside


@triton.jit
def _remainder(phase: tl.tensor, phases: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    remainder = 0
    for axis in tl.static_range(len(phases) - 1, AXIS - 1, -1):
        if len(phases[axis].each) > 1:
            phase, remainder = divide(phase, phases[axis].count)
        else:
            remainder = 0
    return remainder


@triton.jit
def _enter_along(
    AXIS: tl.constexpr, phase: tl.tensor, axes: tl.tuple, phases: tl.tuple
) -> tl.tuple:
    axis, table, index = axes[AXIS], phases[AXIS].each, _remainder(phase, phases, AXIS)
    taps, multiplier, shift, last_tap, padding = table[0]
    for other in tl.static_range(1, len(table)):
        is_it, entry = index == other, table[other]
        taps = tl.where(is_it, entry.taps, taps)
        multiplier = tl.where(is_it, entry.multiplier, multiplier)
        shift = tl.where(is_it, entry.shift, shift)
        last_tap = tl.where(is_it, entry.last_tap, last_tap)
        padding = tl.where(is_it, entry.padding, padding)
    own_taps = Divisor(taps, multiplier, shift)
    return Axis(axis.size, axis.outputs, own_taps, axis.stride, padding, axis.dilation), last_tap
