"""One call of a public function: its checks, and its operands in a common form."""

from collections.abc import Callable, Mapping
from numbers import Complex, Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._gpu.program import DTYPE_NAMES
from tilewright.ops._matmul.problem import ACTIVATIONS, broadcasts_to

Multiply = Callable[..., Tensor]  # takes a Request's fields

ROLES = ("a", "b", "bias", "residual", "out")
PARAMETER_NAMES = {"addmm": {"bias": "input"}, "linear": {"a": "x", "b": "weight"}}


class Request(NamedTuple):
    op: str
    activation: str | None
    out_dtype: torch.dtype | None
    a: Tensor
    b: Tensor  # for linear, the weight: [N, K]
    bias: Tensor | None
    residual: Tensor | None
    out: Tensor | None
    alpha: float
    beta: float

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> "Request":
        """From the public function's arguments, by name."""
        roles = {name: role for role, name in PARAMETER_NAMES.get(op, {}).items()}
        fields: dict[str, Any] = dict.fromkeys(cls._fields) | {"op": op, "alpha": 1, "beta": 1}
        return cls(**fields | {roles.get(name, name): value for name, value in arguments.items()})

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {role: tensor for role in ROLES if (tensor := getattr(self, role)) is not None}

    @property
    def slots(self) -> tuple[Tensor | None, ...]:
        return self.a, self.b, self.bias, self.residual, self.out

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.b.shape[0 if self.op == "linear" else -1])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or self.a.dtype

    def view(self, role: str) -> Tensor | None:
        """An operand as [batch, rows, columns], or None if that would take a copy."""
        tensor: Tensor = getattr(self, role).detach()
        if role not in ("a", "b"):
            tensor = tensor.expand(self.result_shape)
        if self.op != "linear":
            return tensor if self.op == "bmm" else tensor[None]
        if role == "b":
            return tensor.T[None]
        try:
            return tensor.view(1, -1, tensor.shape[-1])
        except RuntimeError:
            return None

    def check(self) -> None:
        """Raises ArgumentError, naming the argument."""
        self._check_kinds()
        self._check_shapes()

    def name(self, role: str) -> str:
        return PARAMETER_NAMES.get(self.op, {}).get(role, role)

    def _refuse(self, role: str, complaint: str) -> NoReturn:
        raise ArgumentError(f"{self.op}: `{self.name(role)}` {complaint}")

    def _check_kinds(self) -> None:
        required = ("a", "b", "bias") if self.op == "addmm" else ("a", "b")
        for role in ROLES:
            value = getattr(self, role)
            if not isinstance(value, Tensor) and (value is not None or role in required):
                self._refuse(role, f"must be a tensor, not {type(value).__name__}")
        if self.a.dtype is torch.bool:
            self._refuse("a", "must hold numbers, not torch.bool")
        if self.activation not in (None, *ACTIVATIONS):
            self._refuse("activation", f"must be None or in {ACTIVATIONS}, not {self.activation!r}")
        for role in ("alpha", "beta"):
            if not isinstance(getattr(self, role), Complex if self.a.is_complex() else Real):
                self._refuse(role, f"must be a real number, not {getattr(self, role)!r}")
        converts = self.out_dtype is not None and self.out_dtype is not self.a.dtype
        if converts and not all(d in list(DTYPE_NAMES) for d in (self.out_dtype, self.a.dtype)):
            self._refuse("out_dtype", f"cannot be {self.out_dtype!r} for {self.a.dtype} inputs")
        first = self.name("a")
        for role, tensor in self.tensors.items():
            if tensor.device != self.a.device:
                self._refuse(role, f"is on {tensor.device}, but `{first}` is on {self.a.device}")
            if role == "out" and tensor.dtype != self.result_dtype:
                self._refuse(role, f"has dtype {tensor.dtype}, but the result {self.result_dtype}")
            if role != "out" and tensor.dtype != self.a.dtype:
                self._refuse(role, f"has dtype {tensor.dtype}, but `{first}` has {self.a.dtype}")

    def _check_shapes(self) -> None:
        a, b, linear = self.a, self.b, self.op == "linear"
        rank = 3 if self.op == "bmm" else 2
        if a.dim() < 1 if linear else a.dim() != rank:
            wanted = "at least 1 dimension" if linear else f"{rank} dimensions"
            self._refuse("a", f"must have {wanted}, but has shape {list(a.shape)}")
        if b.dim() != rank:
            self._refuse("b", f"must have {rank} dimensions, but has shape {list(b.shape)}")
        if a.shape[-1] != b.shape[-1 if linear else -2] or (rank == 3 and a.shape[0] != b.shape[0]):
            other = f"`{self.name('a')}` of shape {list(a.shape)}"
            self._refuse("b", f"of shape {list(b.shape)} cannot multiply {other}")
        shape = self.result_shape
        for role, tensor in self.tensors.items():
            if role in ("bias", "residual") and not broadcasts_to(tensor.shape, shape):
                self._refuse(
                    role, f"of shape {list(tensor.shape)} does not broadcast to {[*shape]}"
                )
        if (out := self.out) is not None and out.numel():
            if out.shape != shape:
                self._refuse("out", f"has shape {list(out.shape)}, but the result {list(shape)}")
            if any(n > 1 and step == 0 for n, step in zip(shape, out.stride(), strict=True)):
                self._refuse("out", "has elements that share memory")
        if out is not None and self.needs_gradient:
            self._refuse("out", "cannot be given when an argument requires a gradient")

    @property
    def is_trivial(self) -> bool:
        """There is nothing to multiply."""
        return 0 in self.result_shape or self.a.shape[-1] == 0 or self.alpha == 0

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors.values())
