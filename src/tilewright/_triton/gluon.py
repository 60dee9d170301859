"""What Gluon lacks, and what it has renamed since Triton 3.6."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.constexpr_function
def _prefetch_instruction(kernel: str, index: int) -> str:
    # A 3-D descriptor takes seven parameters: the tensor map, three sizes and three strides.
    return f"prefetch.param.tensormap [{kernel}_param_{7 * index}]; mov.b32 $0, 0;"


@gluon.jit
def prefetch_descriptor(KERNEL: gl.constexpr, INDEX: gl.constexpr) -> None:
    """Saves a descriptor's first use a trip to memory. The kernel's descriptors must come first."""
    gl.inline_asm_elementwise(_prefetch_instruction(KERNEL, INDEX), "=r", [], gl.int32, False, 1)
