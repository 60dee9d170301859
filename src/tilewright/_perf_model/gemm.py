"""These read someone else's GEMM, from its arguments and its configs, as a problem of ours."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price
from tilewright._core.search.space import Table
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER, SPLIT_K
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.space import MAX_EXTENT
from tilewright.ops._gemm.work import describe_work

# Only a type's width matters to the model. By how PyTorch's and Triton's names for it begin.
TYPES = {
    "fp16": ("float16", "bfloat16", "half", "fp16", "bf16"),
    "fp32": ("float32", "fp32", "tf32", "int32"),
    "i8": ("float8", "fp8", "int8", "uint8"),
}


def type_name(dtype: Any) -> str:
    text = str(dtype).lower().removeprefix("torch.")
    for name, spellings in TYPES.items():
        if text.startswith(spellings):
            return name
    raise ArgumentError(f"the model knows 8-bit, 16-bit and fp32 types, not {dtype!r}")


def positive(name: str, value: Any) -> int:
    value = getattr(value, "value", value)  # of a tl.constexpr
    if not hasattr(value, "__index__") or not 0 < operator.index(value) <= MAX_EXTENT:
        raise ArgumentError(f"{name} must be a positive 32-bit integer, not {value!r}")
    return operator.index(value)


def find(values: Mapping[str, Any], *names: str) -> Any:
    """The first name that is there counts, in capitals or not."""
    spellings = (spelling for name in names for spelling in (name, name.lower()))
    return next((values[s] for s in spellings if values.get(s) is not None), None)


def sizes_of(values: Mapping[str, Any], default: int | None = None) -> list[int]:
    """An empty problem is priced as the smallest."""
    sizes = []
    for axis in "MNK":
        size = find(values, axis)
        if default and not isinstance(size, Integral):
            size = default
        sizes.append(positive(axis, 1 if isinstance(size, Integral) and size == 0 else size))
    return sizes


def blocks_of(values: Mapping[str, Any]) -> list[Any]:
    return [find(values, f"BLOCK_{axis}", f"BLOCK_SIZE_{axis}") for axis in "MNK"]


def config_of(values: Mapping[str, Any]) -> Config:
    blocks = map(positive, ("BLOCK_M", "BLOCK_N", "BLOCK_K"), blocks_of(values))
    block_m, block_n, block_k = blocks
    split = positive("SPLIT_K", find(values, "SPLIT_K") or 1)
    return Config(
        SPLIT_K if split > 1 else POINTER,
        block_m,
        block_n,
        block_k,
        warps=positive("num_warps", find(values, "num_warps") or 4),
        stages=positive("num_stages", find(values, "num_stages") or 1),
        group_m=positive("GROUP_M", find(values, "GROUP_M", "GROUP_SIZE_M") or 8),
        split=split,
    )


def tensors_of(values: Mapping[str, Any]) -> list[Any]:
    """A, B and C go by those names, or else are the first three tensors that hold no indices."""
    unwrapped = {
        name: getattr(v, "base", v) if hasattr(v, "block_shape") else v
        for name, v in values.items()
    }
    a, b, c = (find(unwrapped, name, f"{name}_ptr") for name in "ABC")
    if not hasattr(a, "dtype"):
        found = (v for v in unwrapped.values() if hasattr(v, "dtype") and hasattr(v, "data_ptr"))
        not_indices = (v for v in found if not str(v.dtype).endswith(("int32", "int64", "bool")))
        a, b, c, *_ = *not_indices, None, None, None
    if a is None:
        raise ArgumentError("A must be a tensor: the model reads its dtype")
    return [tensor if hasattr(tensor, "dtype") else a for tensor in (a, b, c)]


def problem_of(values: Mapping[str, Any], sizes: Sequence[int], device: Device) -> Matmul:
    (m, n, k), (a, b, c) = sizes, tensors_of(values)
    dtype = type_name(a.dtype)
    return Matmul(
        _operand(a, dtype, m, k),
        _operand(b, dtype, n, k).transposed,
        Operand.dense(type_name(c.dtype), (1, m, n)),
        tf32=uses_tf32(values, dtype, device),
    )


def uses_tf32(values: Mapping[str, Any], dtype: str, device: Device) -> bool:
    """The default is that of `tl.dot`."""
    is_exact = find(values, "INPUT_PRECISION") == "ieee" or find(values, "ALLOW_TF32") is False
    return dtype == "fp32" and device.has_tf32 and not is_exact


def price(configs: Sequence[Config], problem: Matmul, device: Device) -> Price:
    work = describe_work(Table.of(Config, configs).columns, problem, device, is_plain=True)
    return Price(work, device, constants_for(device))


def fits(config: Config, problem: Matmul, device: Device) -> bool:
    return bool(config.smem_bytes(problem, device) <= device.smem_bytes)


def _operand(tensor: Any, dtype: str, rows: int, k: int) -> Operand:
    """The view is [M or N, K]. What counts is if one stride is 1, and the other aligned."""
    inner, pitch = 1, k  # for a mock tensor, which has only a dtype
    if torch.is_tensor(tensor) and tensor.dim() > 1 and tensor.numel() >= rows * k and rows > 1:
        inner, pitch = sorted(max(stride, 1) for stride in tensor.stride()[-2:])
    # Triton knows a stride's factors only if 16 is one of them.
    return Operand(dtype, (1, rows, k), (0, pitch + (pitch % 16 > 0 and pitch % 2 == 0), inner))
