"""`load` turns a Plan into something to call."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.launch import Binary, Launch, Plan
from tilewright._core.trial import CandidateError, Status
from tilewright._gpu import counters
from tilewright._gpu.cuda_driver import DriverLauncher
from tilewright._gpu.pool import POOL, URGENT, WANTED, Job
from tilewright._gpu.probe import sms_of_stream
from tilewright._torch.cuda import current_device, current_stream, empty_strided

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# Those, and the types that only some ops take.
ELEMENT_TYPES = TORCH_DTYPES | {"i8": torch.int8, "i16": torch.int16, "i32": torch.int32}
ELEMENT_TYPES |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2, "i1": torch.bool}
ELEMENT_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}

Program = Callable[[Sequence[Any]], None]  # takes the values of the plan's slots


def start_compiling(plan: Plan, device: Device, urgent: bool = False) -> list[Job]:
    if device.interpreted:
        return []
    priority = URGENT if urgent else WANTED
    return [POOL.submit(launch.spec(device.target), priority) for launch in plan.launches]


def is_compiled(plan: Plan, device: Device) -> bool:
    """Whether a plan's kernels are compiled, or on their way."""
    jobs = (POOL.find(launch.spec(device.target)) for launch in plan.launches)
    return device.interpreted or all(jobs)


def wait_for_binaries(jobs: list[Job], device: Device) -> list[Binary]:
    """Wait for a plan's kernels. Raises CandidateError if one does not compile or does not fit."""
    binaries = [job.result() for job in jobs]
    for binary in binaries:
        if (needed := binary.resources.smem_bytes) > device.smem_bytes:
            reason = f"needs {needed} bytes of shared memory; the limit is {device.smem_bytes}"
            raise CandidateError(Status.TOO_BIG, reason)
    return binaries


def load(plan: Plan, device: Device, where: torch.device) -> Program:
    binaries = wait_for_binaries(start_compiling(plan, device), device)
    if device.capability and not device.interpreted:
        green_sms = sms_of_stream(where)
        launchers: list[Any] = [
            DriverLauncher(launch, binary, where.index, green_sms).launch
            for launch, binary in zip(plan.launches, binaries, strict=True)
        ]
    else:
        launchers = [_through_triton(launch, device, where) for launch in plan.launches]
    scratch = [
        allocator((elements,), ELEMENT_TYPES[dtype], where) for dtype, elements in plan.scratch
    ]
    uses_counters, index = plan.uses_counters, where.index
    stream_of = current_stream if where.type == "cuda" else lambda _: 0

    def run(values: Sequence[Any]) -> None:
        stream = stream_of(index)
        for allocate in scratch:
            values = (*values, allocate())
        if uses_counters:
            zeroed = counters.new(where) if device.interpreted else counters.of(where, stream)
            values = (*values, zeroed)
        for launcher in launchers:
            launcher(values, stream)

    return run


def allocator(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    where: torch.device,
    strides: tuple[int, ...] | None = None,
) -> Callable[[], torch.Tensor]:
    strides = strides or tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    general = partial(torch.empty_strided, shape, strides, dtype=dtype, device=where)
    if empty_strided is None or where.type != "cuda":
        return general
    direct, index = empty_strided, where.index
    return lambda: direct(shape, strides, dtype) if current_device() == index else general()


def _through_triton(launch: Launch, device: Device, where: torch.device) -> Any:
    from tilewright._triton import launcher  # on NVIDIA, only the workers need to import Triton

    if device.interpreted:
        return launcher.interpreted(launch)
    return launcher.compiled(launch, device.target, where.index)
