"""Kernel launches are plain data, so that they can be planned and compiled without a GPU.

A `Plan` is made once for a problem and run many times. What changes from call to call (tensors and
scale factors) arrives in numbered slots; everything else is fixed in the plan.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Pointer:
    slot: int
    dtype: str
    align_bytes: int = 16


class Im2col(NamedTuple):
    """TMA walks the windows of a convolution over [N, H, W, C], or [N, D, H, W, C]."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lower: tuple[int, ...]  # the first window's corner, from the first pixel
    upper: tuple[int, ...]  # the last window's corner, from the last pixel
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Descriptor:
    """This TMA descriptor lies over the tensor in `slot`. The last stride is 1."""

    slot: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    round_to_tf32: bool = False
    rows: int | None = None  # copy only this many of the block's rows
    offset: int = 0  # in elements, from the tensor's first to the descriptor's
    im2col: Im2col | None = None  # instead of `shape` and `strides`


@dataclass(frozen=True)
class Int:
    """This integer arrives at run time. The compiler may assume that `divisor` divides it."""

    value: int
    divisor: int = 1
    wide: bool = False


@dataclass(frozen=True)
class Float:
    slot: int


@dataclass(frozen=True)
class Function:
    """A kernel gets this Triton function, or this type, as a compile-time constant."""

    name: str  # "module:function"


@dataclass(frozen=True)
class ArgType:
    """The compiler knows only this of a run-time argument."""

    name: str
    divisor: int = 1
    block: tuple[int, ...] = ()  # set for descriptors


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int


@dataclass(frozen=True)
class KernelSpec:
    """A spec is one compilation. Launches with equal specs share a binary."""

    kernel: str  # "module:function"
    args: tuple[tuple[str, Any], ...]
    options: tuple[tuple[str, int], ...]
    target: Target


class TensorMapFormat(NamedTuple):
    """The compiler has laid a descriptor's tile out like this in shared memory."""

    swizzle: int
    box: tuple[int, ...]


@dataclass(frozen=True)
class Resources:
    smem_bytes: int
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Binary:
    name: str
    image: bytes
    threads: int
    resources: Resources
    param_bytes: tuple[int, ...]
    tensor_maps: tuple[TensorMapFormat, ...]
    compile_s: float


@dataclass(frozen=True)
class Launch:
    """Arguments are Pointer, Descriptor, Int, Float, tuples of them, or compile-time constants."""

    kernel: str
    grid: int
    args: Mapping[str, Any]  # in the order of the kernel's parameters
    options: Mapping[str, int]

    def spec(self, target: Target) -> KernelSpec:
        return KernelSpec(self.kernel, self._types, tuple(self.options.items()), target)

    @cached_property
    def _types(self) -> tuple[tuple[str, Any], ...]:
        return tuple((name, map_leaves(_type_of, arg)) for name, arg in self.args.items())


class Scratch(NamedTuple):
    dtype: str
    elements: int


@dataclass(frozen=True)
class Plan:
    """The launches run in order. Slots hold the caller's values, then `scratch`, then counters."""

    launches: tuple[Launch, ...]
    scratch: tuple[Scratch, ...] = ()
    uses_counters: bool = False


# Counters are int32, zero when a kernel starts, and left at zero by it.
COUNTER_COUNT = 1024


def map_leaves(convert: Callable[[Any], Any], arg: Any) -> Any:
    """This rebuilds a tuple, named or not, with each leaf converted."""
    if not isinstance(arg, tuple):
        return convert(arg)
    return getattr(arg, "_make", tuple)([map_leaves(convert, item) for item in arg])


def leaves(arg: Any) -> list[Any]:
    """List what nested tuples hold, in order."""
    found, waiting = [], [arg]
    while waiting:
        item = waiting.pop()
        if isinstance(item, tuple):
            waiting += item[::-1]
        else:
            found.append(item)
    return found


def paths_of_leaves(arg: Any) -> list[tuple[int, ...]]:
    """List the indices that lead to each of `leaves`."""
    if not isinstance(arg, tuple):
        return [()]
    return [(index, *path) for index, item in enumerate(arg) for path in paths_of_leaves(item)]


def descriptor_places(args: Mapping[str, Any]) -> tuple[int, ...]:
    """Find the descriptors among the parameters of the compiled kernel."""
    places, count = [], 0
    for arg in leaves(tuple(args.values())):
        if isinstance(arg, Descriptor):
            places.append(count)
            count += 1 + len(arg.shape) + len(arg.strides)
        elif isinstance(arg, Pointer | Int | Float):
            count += 1
    return tuple(places)


def _type_of(arg: Any) -> Any:
    match arg:
        case Pointer():
            return ArgType(f"*{arg.dtype}", arg.align_bytes)
        case Descriptor():
            return ArgType(arg.dtype, block=arg.block)
        case Int():
            return ArgType("i64" if arg.wide else "i32", arg.divisor)
        case Float():
            return ArgType("fp32")
    return arg
