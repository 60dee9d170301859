"""These grouped products take DeepGEMM's contiguous layout, under its Triton fallback's names.

Each writes into `d`, and returns it. The tables are int32 tensors, which only the GPU reads.
"""

from torch import Tensor as _Tensor

from tilewright._core.errors import ArgumentError as _ArgumentError
from tilewright.ops._framework.dispatch import run as _run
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
    """Each group is padded to a multiple of this."""
    return _alignment


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """The value holds for the whole process, and must be a multiple of 16."""
    global _alignment
    if type(value) is not int or value <= 0 or value % _SMALLEST_TILE:
        raise _ArgumentError(f"the alignment must be a positive multiple of 16, not {value!r}")
    _alignment = value


def m_grouped_bf16_gemm_nt_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, m_indices: _Tensor
) -> _Tensor:
    """This sets `d[i] = a[i] @ b[m_indices[i]].T` for `b` of [G, N, K]. Padding becomes zero."""
    op = "m_grouped_bf16_gemm_nt_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, m_indices))


def m_grouped_bf16_gemm_nn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, m_indices: _Tensor
) -> _Tensor:
    """This sets `d[i] = a[i] @ b[m_indices[i]]` for `b` of [G, K, N]. Padding becomes zero."""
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
    """This does the same for `b` of [G, K, N]."""
    op = "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl"
    return _run(*_contiguous.by_rows(op, _alignment, a, b, d, mappings))


def a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, handle: tuple[_Tensor, _Tensor, _Tensor], acc: bool
) -> _Tensor:
    """This sets `d[g] = a[k_indices[s:e]].T @ b[s:e]`, or adds that to `d` if `acc`.

    `handle` is `(k_indices, k_start, k_end)`, and s and e are `k_start[g]` and `k_end[g]`.
    """
    op = "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl"
    return _run(*_contiguous.along_k(op, _alignment, a, b, d, handle, acc))


def b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: _Tensor, b: _Tensor, d: _Tensor, handle: tuple[_Tensor, _Tensor, _Tensor], acc: bool
) -> _Tensor:
    """This does the same with `a[s:e].T @ b[k_indices[s:e]]`."""
    op = "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl"
    return _run(*_contiguous.along_k(op, _alignment, a, b, d, handle, acc))
