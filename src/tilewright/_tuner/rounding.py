"""Tells rounding from a fault, where two configs differ by more than the usual tolerance.

A result that comes of cancellation has rounding errors far above its own last place. To measure
them, a config runs again with its inputs nudged by +d, and by -d. Its true response to so small a
step is linear, and cancels in f(x + d) + f(x - d) - 2 f(x). What is left is its rounding.
"""

from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._gpu import closeness
from tilewright._gpu.closeness import BITS, Gap
from tilewright._gpu.snapshot import is_alive, is_small_part, memory_of
from tilewright._tuner.memory import GuardedRun, Memory, Outcome, address_of
from tilewright._tuner.results import Place, Results, copies

if TYPE_CHECKING:  # which imports Triton, and an op's search must not
    from tilewright._tuner.launch import KernelLaunch

# In units in the last place. A wide type needs many, or its sums would round just as before.
STEPS = {torch.bfloat16: 1, torch.float16: 1, torch.float32: 1021, torch.float64: 2**24 + 43}
# How far a difference may exceed the noise. Two results' errors add up to 0.6 of that measure.
MARGIN = 2.0
# Of the largest value. Beyond it, a fault could hide behind a jump, such as another argmax.
MAX_SHARE = 0.25
FAINT_COUNT = 1e-3  # of the elements, that may be beyond the tolerance
FAINT_SIZE = 2**-8  # of the largest value, which is one rounding of it to bf16


def is_small(gap: Gap) -> bool:
    """Whether a difference is worth measuring the noise for."""
    return gap.largest <= MAX_SHARE * gap.largest_value


def is_faint(gap: Gap | None) -> bool:
    """Whether a difference is so rare and slight that one side's noise is enough to explain it.

    The other may round less, or its nudges may miss its rounding: an input that is only slightly
    changed before it is rounded again, as by a matrix near the identity, moves by whole steps.
    """
    if gap is None or gap.beyond_tolerance > FAINT_COUNT * gap.elements:
        return False
    return gap.largest <= FAINT_SIZE * gap.largest_value


def explains(noise: Gap, gap: Gap) -> bool:
    is_within = gap.rms <= MARGIN * noise.rms and gap.largest <= MARGIN * noise.largest
    return is_within and isfinite(noise.largest)


def noise(
    memory: Memory, work: GuardedRun, results_of: Callable[[Outcome], Results]
) -> dict[Place, Gap]:
    """Measure the rounding errors in each of a candidate's results, where that is possible."""
    try:
        middle, again = copies(results_of(memory.run(work))), results_of(memory.run(work))
        # A result that changes from run to run with no atomics is a race, which excuses nothing.
        places = [
            place
            for place, tensor in middle.items()
            if tensor.is_floating_point()
            and (memory.has_atomics or closeness.are_identical(tensor, again[place]))
        ]
        low = copies(results_of(memory.run(work, send=partial(_launch_nudged, sign=-1))))
        high = results_of(memory.run(work, send=partial(_launch_nudged, sign=1)))
        return {p: closeness.second_difference(low[p], middle[p], high[p]) for p in places}
    except Exception:  # such as a lack of room for the copies; the difference then stands
        if not is_alive(memory.where):
            raise
        return {}


def _launch_nudged(launch: "KernelLaunch", sign: int) -> Any:
    """Launch with the inputs nudged: in place if the guard has saved them, or else as copies."""
    written = {address_of(tensor) for _, tensor, access in launch.tensors if access.writes}
    updated = {id(t): t for _, t, access in launch.tensors if access.reads and access.writes}
    for tensor in updated.values():
        if tensor.dtype in STEPS and 0 not in tensor.stride():
            tensor.data.copy_(_nudged(tensor.data, sign))

    def moved(tensor: Tensor) -> Tensor:
        is_pinned = tensor.device.type == "cpu" and launch.compiled is not None
        if tensor.dtype not in STEPS or address_of(tensor) in written:
            return tensor
        if is_pinned or is_small_part(tensor):  # a copy would be out of reach, or far too large
            return tensor
        storage = memory_of(tensor)  # all of it, as a kernel may read beside its view
        whole = storage[: len(storage) - len(storage) % tensor.element_size()].view(tensor.dtype)
        return _nudged(whole, sign).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    return launch.run_on(moved)


def _nudged(values: Tensor, sign: int) -> Tensor:
    """Move each value up or down at random. The other sign makes just the opposite moves."""
    bits = values.contiguous().view(BITS[values.element_size()])
    step = (bits + STEPS[values.dtype]).view(values.dtype) - values
    # A whole number may be an index, a count or a mask.
    step.masked_fill_((values == values.round()) | ~step.isfinite(), 0)
    generator = torch.Generator(values.device).manual_seed(0)
    goes_up = torch.rand(values.shape, generator=generator, device=values.device) < 0.5
    return values + sign * torch.where(goes_up, step, -step)
