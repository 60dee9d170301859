"""A `Case` is a product as a person names it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops
from tilewright._cases.conv_cases import CONVOLUTIONS, ConvCase
from tilewright._cases.names import check_choices, parse_dtype, parse_sizes
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.vendor import apply_epilogue
from tilewright.ops._matmul.task import MatmulTask

OPS = ("mm", "bmm", "addmm", "linear", *CONVOLUTIONS)
LAYOUTS = ("nt", "nn", "tn", "tt")  # of a, then b: n is row-major and t transposed

LLAMA = "llama-3-8b"
# (N, K) of each weight, with the Q, K and V projections fused, and the gate and up projections.
LLAMA_3_8B = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
LLAMA_TOKENS = (1, 32, 256, 2048)


@dataclass(frozen=True)
class Case:
    op: str
    sizes: tuple[int, ...]  # M, N, K, after the batch for bmm
    dtype: str = "bf16"
    layout: str = "nt"
    activation: str | None = None
    label: str = ""

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise ArgumentError(f"op must be one of {', '.join(OPS)}, not {self.op!r}")
        check_choices(self, LAYOUTS)
        if len(self.sizes) != 3 + (self.op == "bmm") or min(self.sizes) < 1:
            form = "BxMxNxK" if self.op == "bmm" else "MxNxK"
            raise ArgumentError(f"{self.op} takes positive sizes as {form}, not {self.shape}")
        if self.activation and self.op != "linear":
            raise ArgumentError(f"only linear takes an activation, not {self.op}")

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.sizes))

    def problem(self) -> Matmul:
        batch, m, n, k = (1, *self.sizes)[-4:]
        dtype = "fp32" if self.dtype == "tf32" else self.dtype
        has_bias = self.op in ("addmm", "linear")
        return Matmul(
            Operand.dense(dtype, (batch, m, k), column_major=self.layout[0] == "t"),
            Operand.dense(dtype, (batch, k, n), column_major=self.layout[1] == "t"),
            Operand.dense(dtype, (batch, m, n)),
            bias=Operand.of(dtype, (1, m, n), (0, 0, 1)) if has_bias else None,
            activation=self.activation,
            tf32=self.dtype == "tf32",
            batch_invariant=settings.current().batch_invariant,
        )

    def task(self, device: Device) -> MatmulTask:
        return MatmulTask(self.problem().for_device(device), device)

    def arguments(self, where: torch.device) -> tuple[Tensor, ...]:
        """These are random inputs for `ours` and `eager`. PyTorch's TF32 flag is set to match."""
        problem, generator = self.problem(), torch.Generator(where).manual_seed(1)
        torch.backends.cuda.matmul.allow_tf32 = problem.tf32
        a, b = sample_input(problem.a, where, generator), sample_input(problem.b, where, generator)
        if self.op == "bmm":
            return a, b
        if problem.bias is None:
            return a[0], b[0]
        bias = sample_input(problem.bias, where, generator)[0, 0]
        return (bias, a[0], b[0]) if self.op == "addmm" else (a[0], b[0].T, bias)

    def ours(self) -> Callable[..., Any]:
        if self.op == "linear":
            return partial(ops.linear, activation=self.activation)
        function: Callable[..., Any] = getattr(ops, self.op)
        return function

    def eager(self) -> Callable[..., Any]:
        if self.op == "linear":
            return lambda *args: apply_epilogue(functional.linear(*args), self.activation)
        function: Callable[..., Any] = getattr(torch, self.op)
        return function


AnyCase = Case | ConvCase


def parse_workload(
    workload: str, sizes: list[str] | None, dtype: str, layout: str | None, activation: str | None
) -> Sequence[AnyCase]:
    workload = workload.lower()
    if workload in OPS:
        if not sizes:
            example = (
                f"{workload} {CONVOLUTIONS[workload][1]}"
                if workload in CONVOLUTIONS
                else "mm 512x4096x4096"
            )
            raise ArgumentError(f"{workload} needs sizes, as in `{example}`")
        return [parse_case(workload, text, dtype, layout, activation) for text in sizes]
    if workload != LLAMA:
        choices = ", ".join((LLAMA, *OPS))
        raise ArgumentError(f"the workload must be one of {choices}, not {workload!r}")
    if sizes or activation:
        raise ArgumentError(f"{LLAMA} takes neither sizes nor an activation")
    return llama_3_8b(parse_dtype(dtype), (layout or "nt").lower())


def parse_case(
    op: str, sizes: str, dtype: str, layout: str | None, activation: str | None
) -> AnyCase:
    others: dict[str, Any] = {"dtype": parse_dtype(dtype), "activation": activation}
    others |= {"layout": layout.lower()} if layout is not None else {}
    if op.lower() in CONVOLUTIONS:
        return ConvCase.parse(op.lower(), sizes, **others)
    return Case(op.lower(), parse_sizes(sizes), **others)


def llama_3_8b(dtype: str, layout: str) -> list[Case]:
    return [
        Case("mm", (tokens, n, k), dtype, layout, label=name)
        for tokens in LLAMA_TOKENS
        for name, (n, k) in LLAMA_3_8B.items()
    ]


def token_counts(text: str | None) -> list[int]:
    words = re.split(r"[,\s]+", text.strip()) if text is not None else map(str, LLAMA_TOKENS)
    counts = [int(word) if re.fullmatch(r"[1-9][0-9]{0,8}", word) else 0 for word in words]
    if not all(counts):
        raise ArgumentError(f"--tokens looks like 1,16,2048, not {text!r}")
    return counts
