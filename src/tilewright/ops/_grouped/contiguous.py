"""These check the contiguous layout's calls, and state the problems that they stand for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import SIXTEEN_BIT
from tilewright.ops._framework.dispatch import run
from tilewright.ops._framework.operators import Arguments, define_operator, operator_for
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.plan import OUT, RESIDUAL
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.task import GroupedTask
from tilewright.ops._grouped.vendor import looped_contiguous


def by_rows(op: str, alignment: int, a: Any, b: Any, d: Any, tables: Any) -> tuple[Any, ...]:
    """The result is the arguments of `run`."""
    gathered, groups, rows = None, tables, None
    if op.startswith("a_fused"):
        gathered = "a"
        groups, rows = _members(op, "mappings", tables, ("m_indices", "m_row_indices"))
    b = _transposed(b, 3) if "_nt_" in op else b
    tables = map(_contiguous, (groups, None, rows))
    return _ByRows, op, (alignment, gathered), a, b, None, None, d, *tables


def along_k(
    op: str, alignment: int, a: Any, b: Any, d: Any, handle: Any, acc: Any
) -> tuple[Any, ...]:
    """The result is the arguments of `run`."""
    gather, starts, ends = _members(op, "handle", handle, ("k_indices", "k_start", "k_end"))
    tables, residual = map(_contiguous, (ends, starts, gather)), d if acc else None
    return _AlongK, op, (alignment, op[0]), _transposed(a, 2), b, None, residual, d, *tables


def _members(op: str, name: str, given: Any, wanted: tuple[str, ...]) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != len(wanted):
        raise ArgumentError(f"{op}: `{name}` must be the tuple ({', '.join(wanted)})")
    return given


def _transposed(tensor: Any, rank: int) -> Any:
    """What is no such tensor is left for the checks to refuse."""
    return tensor.mT if isinstance(tensor, Tensor) and tensor.dim() == rank else tensor


def _contiguous(table: Any) -> Any:
    return table.contiguous() if isinstance(table, Tensor) else table


class _ContiguousCall(ProductCall):
    """It sees `a` and `b` as [M, K] and [K, N], however they were given."""

    option_names = ("alignment", "gathered")
    outputs, may_overlap = ("d",), ("a", "b")

    @classmethod
    def call_operator(cls, op: str, options: tuple[Any, ...], values: tuple[Any, ...]) -> Tensor:
        a, b, _, residual, d, *tables = values
        _refuse_gradients(op, a, b, d)
        axes = varying("m.", d.shape)
        if cls is _AlongK:
            axes = "k" if varying(".k", a.shape) + varying("k.", b.shape) else ""
        accumulates = residual is not None
        operator = operator_for("_contiguous_mm")
        operator(d, a, b, *tables, op, *options, accumulates, varying=axes)
        return d  # type: ignore[no-any-return]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.tensors["d"].shape)

    def plain_route(self) -> Route:
        return partial(looped_contiguous, self.options["gathered"])

    def trivial_route(self) -> Route:
        return lambda *values: values[OUT] if values[RESIDUAL] is not None else values[OUT].zero_()

    def task(self, device: Device) -> GroupedTask:
        a, b, d = (describe(self.tensors[name]) for name in "abd")
        residual = d if self.values[RESIDUAL] is not None else None
        along_k = self.tensors["d"].dim() == 3
        return GroupedTask(
            Grouped(a, b, d, None, residual, along_k=along_k, **self.options), device
        )

    def _check_kinds(self, b_rank: int, d_rank: int) -> None:
        a = self.tensors["a"]
        self.check_dtype("a", SIXTEEN_BIT)
        self.check_dtype("b", (a.dtype,))
        self.check_dtype("d", (a.dtype, torch.float32))
        for name, rank in (("a", 2), ("b", b_rank), ("d", d_rank)):
            self.check_rank(name, rank)
        for name in self.slots[OUT + 1 :]:
            self.check_dtype(name, (torch.int32,))
            self.check_rank(name, 1)
        self.check_distinct_elements("d")
        _refuse_gradients(self.op, *(self.tensors[name] for name in "abd"))


class _ByRows(_ContiguousCall):
    slots = ("a", "b", "bias", "residual", "d", "m_indices", "starts", "m_row_indices")
    required = ("a", "b", "d", "m_indices")

    def check_arguments(self) -> None:
        self._check_kinds(b_rank=3, d_rank=2)
        a, b, alignment = self.tensors["a"], self.tensors["b"], self.options["alignment"]
        if a.shape[1] != b.shape[1]:
            self.refuse("b", f"has a K of {b.shape[1]}, but `a` has {a.shape[1]}")
        if self.options["gathered"] and "m_row_indices" not in self.tensors:
            self.refuse("m_row_indices", "must be a tensor, not NoneType")
        rows = len(self.tensors["m_indices"] if self.options["gathered"] else a)
        self.check_shape("m_indices", (rows,))
        self.check_shape("m_row_indices", (rows,))
        self.check_shape("d", (rows, b.shape[2]))
        if rows % alignment:
            self.refuse(
                "m_indices", f"has {rows} rows, not a multiple of the alignment {alignment}"
            )


class _AlongK(_ContiguousCall):
    slots = ("a", "b", "bias", "residual", "d", "k_end", "k_start", "k_indices")
    required = ("a", "b", "d", "k_end", "k_start", "k_indices")

    def check(self) -> None:
        self.tensors.pop("residual", None)  # it is `d`, and is to be refused by that name
        super().check()

    def check_arguments(self) -> None:
        self._check_kinds(b_rank=2, d_rank=3)
        a, b, groups = self.tensors["a"], self.tensors["b"], len(self.tensors["k_start"])
        self.check_shape("k_indices", (len(b) if self.options["gathered"] == "a" else a.shape[1],))
        self.check_shape("k_end", (groups,))
        self.check_shape("d", (groups, len(a), b.shape[1]))


def _refuse_gradients(op: str, a: Tensor, b: Tensor, d: Tensor) -> None:
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or d.requires_grad):
        raise ArgumentError(
            f"{op} writes into `d` and has no derivative, but an argument needs a gradient. Call "
            "it under torch.no_grad() or in an autograd.Function, or use ops.grouped_mm"
        )


def _operator(d: Tensor, a: Tensor, b: Tensor, *others: Any) -> None:
    *tables, op, alignment, gathered, accumulates = others
    kind = _AlongK if "_k_grouped_" in op else _ByRows
    run(kind, op, (alignment, gathered), a, b, None, d if accumulates else None, d, *tables)


def _flops(arguments: Arguments) -> int:
    d, a, gather = (arguments[name] for name in ("d", "a", "gather"))
    depth = len(gather) if d.dim() == 3 else a.shape[1]
    return 2 * d.shape[-2] * d.shape[-1] * depth  # type: ignore[no-any-return]


define_operator(
    "_contiguous_mm(Tensor(a!) d, Tensor a, Tensor b, Tensor? table, Tensor? starts, "
    "Tensor? gather, str op, int alignment, str? gathered, bool accumulates, *, "
    "str varying='') -> ()",
    _operator,
    lambda _: None,
    _flops,
)
