"""In the interpreter, and on GPUs other than NVIDIA's, launches go through Triton itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright._core.launch import (
    Descriptor,
    Float,
    Function,
    Int,
    Launch,
    Pointer,
    Target,
    map_leaves,
)
from tilewright._core.patches import INTERPRETER_FIXES, LOST_KERNELS
from tilewright._core.trial import PatchError
from tilewright._triton import interpreter
from tilewright._triton.compiler import compile_kernel, find_kernel

Launcher = Callable[[Sequence[Any], int], None]  # the slots' values, and a stream


def interpreted(launch: Launch) -> Launcher:
    interpreter.install_fixes()
    if INTERPRETER_FIXES.fault:
        LOST_KERNELS.add(launch.kernel)
        raise PatchError(INTERPRETER_FIXES.fault)
    kernel = find_kernel(launch.kernel)

    def run(values: Sequence[Any], stream: int) -> None:
        kernel[(launch.grid,)](*_arguments(launch, values, interpreter.scalar))

    return run


def compiled(launch: Launch, target: Target, device_index: int) -> Launcher:
    with torch.cuda.device(device_index):
        kernel = compile_kernel(launch.spec(target))[launch.grid, 1, 1]

    def run(values: Sequence[Any], stream: int) -> None:
        with torch.cuda.device(device_index):
            kernel(*_arguments(launch, values, lambda value, _: value), stream=stream)

    return run


def _arguments(launch: Launch, values: Sequence[Any], scalar: Callable[[Any, str], Any]) -> Any:
    return map_leaves(partial(_argument, values, scalar), tuple(launch.args.values()))


def _argument(values: Sequence[Any], scalar: Callable[[Any, str], Any], arg: Any) -> Any:
    match arg:
        case Pointer():
            return values[arg.slot].detach()
        case Descriptor():
            base = values[arg.slot].detach()
            return TensorDescriptor(base, list(arg.shape), list(arg.strides), list(arg.block))
        case Int():
            return scalar(arg.value, "i64" if arg.wide else "i32")
        case Float():
            return scalar(float(values[arg.slot]), "fp32")
        case Function():
            return find_kernel(arg.name)
        case int():
            return tl.constexpr(arg)
    return arg
