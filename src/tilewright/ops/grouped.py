"""Grouped products in DeepGEMM's contiguous layout, under the names of its Triton fallback.

Each writes into `d`, and returns it. The tables are int32 tensors, which only the GPU reads.
"""

from torch import Tensor as _Tensor

from tilewright._core.errors import ArgumentError as _ArgumentError
from tilewright.ops._calls.dispatch import run as _run
from tilewright.ops._grouped import contiguous as _contiguous

__all__ = [
    "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl",
    "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "get_mk_alignment_for_contiguous_layout",
    "m_grouped_bf16_gemm_nn_contiguous_tl",
    "m_grouped_bf16_gemm_nt_contiguous_tl",
    "set_mk_alignment_for_contiguous_layout",
]

_SMALLEST_TILE = 16
_alignment = 128


def get_mk_alignment_for_contiguous_layout() -> int:
    """What each group is padded to a multiple of."""
    return _alignment


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """For the whole process. It must be a multiple of 16."""
    global _alignment
    if type(value) is not int or value <= 0 or value % _SMALLEST_TILE:
        raise _ArgumentError(f"the alignment must be a positive multiple of 16, not {value!r}")
    _alignment = value


def m_grouped_bf16_gemm_nt_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, m_indices: _Tensor
) -> _Tensor:
    """`d[i] = a[i] @ b[m_indices[i]].T` for `b` of [G, N, K]; zeros where `m_indices` is -1."""
    op = "m_grouped_bf16_gemm_nt_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, m_indices))


def m_grouped_bf16_gemm_nn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, m_indices: _Tensor
) -> _Tensor:
    """`d[i] = a[i] @ b[m_indices[i]]` for `b` of [G, K, N]; zeros where `m_indices` is -1."""
    op = "m_grouped_bf16_gemm_nn_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, m_indices))


def a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, mappings: tuple[_Tensor, _Tensor]
) -> _Tensor:
    """`mappings` is `(m_indices, m_row_indices)`, and row i reads `a[m_row_indices[i]]`."""
    op = "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, mappings))


def a_fused_m_grouped_bf16_gemm_nn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, mappings: tuple[_Tensor, _Tensor]
) -> _Tensor:
    """The same for `b` of [G, K, N]."""
    op = "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, mappings))


def a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, handle: tuple[_Tensor, _Tensor, _Tensor], acc: bool
) -> _Tensor:
    """`d[g] = a[k_indices[s:e]].T @ b[s:e]`, added to `d` if `acc`.

    `handle` is `(k_indices, k_start, k_end)`, and s and e are `k_start[g]` and `k_end[g]`.
    """
    op = "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl"
    return _run(*_contiguous.along_k(op, _alignment, a, b, d, handle, acc))


def b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, handle: tuple[_Tensor, _Tensor, _Tensor], acc: bool
) -> _Tensor:
    """The same with `a[s:e].T @ b[k_indices[s:e]]`."""
    op = "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl"
    return _run(*_contiguous.along_k(op, _alignment, a, b, d, handle, acc))
