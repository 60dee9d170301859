"""These supply what Gluon lacks, and what it has renamed since Triton 3.6."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.language.core import base_value

# Our name for each, with its module, its new name and its old one.
RENAMED = {
    "tma_load": (tma, "async_load", "async_copy_global_to_shared"),
    "tma_store": (tma, "async_store", "async_copy_shared_to_global"),
    "async_load": (async_copy, "async_load", "async_copy_global_to_shared"),
}
_shared = gl.shared_memory_descriptor
_reinterpret = getattr(_shared, "reinterpret", None) or _shared._reinterpret

# Registers for a thread of each multiplying warpgroup and of the loading warp, by warpgroups.
REGISTERS = {1: (232, 40), 2: (232, 40), 3: (160, 32), 4: (112, 32)}


def __getattr__(name: str) -> Any:
    """If Gluon has neither name, only the kernels that import it are lost."""
    if name not in RENAMED:
        raise AttributeError(name)
    module, new, old = RENAMED[name]
    if found := getattr(module, new, None) or getattr(module, old, None):
        return found
    raise ImportError(f"{module.__name__} has neither {new} nor {old}")


@builtin
def start_roles(
    consumer: Any, producer: Any, groups: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """Each role is a function and its arguments. A consumer gets its group's number ahead of them.

    The kernel's own four warps become the first group.
    """
    (consume, *shared), (produce, *own) = _retyped(consumer), _retyped(producer)
    count = getattr(groups, "value", groups)
    roles = [(consume, (gl.constexpr(group), *shared)) for group in range(count)]
    to_multiply, to_load = REGISTERS[count]
    gl.warp_specialize(
        [(getattr(role, "value", role), args) for role, args in (*roles, (produce, tuple(own)))],
        [4] * (count - 1) + [1],
        [to_multiply] * (count - 1) + [to_load],
        _semantic=_semantic,
        _generator=_generator,
    )


@builtin
def keep_constants(argument: Any, _semantic: Any = None) -> None:
    """A function calls this on a tuple of tuples, ahead of a loop that uses it."""
    whole = _retyped(argument)
    argument.values, argument.type = whole.values, whole.type


def _retyped(value: Any) -> Any:
    """Triton 3.6 leaves the constants of inner tuples out of a tuple's type, and so loses them."""
    if not isinstance(value, gl.tuple):
        return value if isinstance(value, base_value) else gl.constexpr(value)
    members = [_retyped(member) for member in value]
    return gl.tuple(members, gl.tuple_type([m.type for m in members], value.type.fields))


@gluon.jit
def as_matrix(
    tile: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    matrix = tile.reshape([tile.shape[1], tile.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def as_vectors(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """The tile is an unswizzled [1, rows, columns]. `index` of the result gives one of its rows."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return _reinterpret(tile, tile.dtype, [tile.shape[1], tile.shape[2]], PLAIN)


@gluon.jit
def reshaped_tiles(
    tiles: gl.shared_memory_descriptor, COUNT: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same memory is seen as fewer and larger tiles, with the same swizzle."""
    return _reinterpret(tiles, tiles.dtype, [COUNT, 1, ROWS, COLS], tiles.type.layout)


@gluon.constexpr_function
def _prefetch_instruction(kernel: str, place: int) -> str:
    return f"prefetch.param.tensormap [{kernel}_param_{place}]; mov.b32 $0, 0;"


@gluon.jit
def prefetch_descriptor(KERNEL: gl.constexpr, PLACE: gl.constexpr) -> None:
    """Save the first use of a descriptor, at this place among the parameters, a trip to memory."""
    gl.inline_asm_elementwise(_prefetch_instruction(KERNEL, PLACE), "=r", [], gl.int32, False, 1)
