"""These check the dense products' calls, and state the problems that they stand for."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from numbers import Complex, Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.symbolic import specialised, varying
from tilewright._tuner.task import Route, Task
from tilewright.ops._framework.call import FLOATS, Call, Rewriting, Values
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._gemm.activation import early_activations
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.plan import ALPHA, BETA, BIAS, OUT
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._gemm.vendor import epilogue_in_place
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.gradient import differentiable
from tilewright.ops._matmul.task import TENSORS, MatmulTask


class _DenseCall(ProductCall):
    slots: ClassVar[tuple[str, ...]] = TENSORS
    scalars: ClassVar[Mapping[str, float]] = {"alpha": 1, "beta": 1}
    cast_by_autocast: ClassVar[tuple[str, ...]] = ("a", "b")
    may_overlap: ClassVar[tuple[str, ...]] = ("a", "b")
    may_come_strided = True
    rank = 2

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> Call:
        """A call that is only being looked at must not resize an empty `out`."""
        is_empty = isinstance(out := arguments.get("out"), Tensor) and not out.numel()
        return super().of(op, {**arguments, "out": None if is_empty else out})

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("bm.", values[0].shape) + varying("kn", values[1].shape)

    @classmethod
    def is_autocast(cls, values: Values) -> bool:
        return values[OUT] is None and super().is_autocast(values)

    @classmethod
    def has_operator(cls, options: Values, values: Values) -> bool:
        a, b, _, _, out = values[: OUT + 1]
        if not (is_whole := super().has_operator(options, values)) or out is None:
            return is_whole
        dtype = options[0] if cls.option_names == ("out_dtype",) else None
        fits = out.shape == (*a.shape[:-1], b.shape[-1]) and out.dtype == (dtype or a.dtype)
        needs_gradient = any([t is not None and t.requires_grad for t in values[: OUT + 1]])  # noqa: C419
        return fits and not (needs_gradient and torch.is_grad_enabled())

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        result = super().call_operator(op, options, (*values[:OUT], None, *values[OUT + 1 :]))
        return result if values[OUT] is None else values[OUT].copy_(result)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.options.get("out_dtype") or super().result_dtype

    @property
    def is_trivial(self) -> bool:
        return super().is_trivial or bool(self.values[ALPHA] == 0)

    @property
    def can_be_invariant(self) -> bool:
        return True

    @property
    def in_forward(self) -> Call:
        a, b = (tensor.detach() for tensor in self.values[:2])
        options = (
            self.options | {"activation": None} if "activation" in self.options else self.options
        )
        return type(self)(self.op, [*options.values()], (a, b, None, None, None, 1, 1))

    def check_arguments(self) -> None:
        a, first, out_dtype = self.values[0], self.slots[0], self.options.get("out_dtype")
        if a.dtype is torch.bool:
            self.refuse(first, "must hold numbers, not torch.bool")
        self.check_activation(early_activations)
        for name, factor in zip(self.scalars, self.values[ALPHA:], strict=True):
            if not isinstance(factor, Complex if a.is_complex() else Real):
                self.refuse(name, f"must be a real number, not {factor!r}")
        converts = out_dtype is not None and out_dtype is not a.dtype
        if converts and not all(dtype in FLOATS for dtype in (out_dtype, a.dtype)):
            self.refuse("out_dtype", f"cannot be {out_dtype!r} for {a.dtype} inputs")
        for name, tensor in self.tensors.items():
            if name == "out" and tensor.dtype != self.result_dtype:
                self.refuse(name, f"has dtype {tensor.dtype}, but the result {self.result_dtype}")
            if name != "out" and tensor.dtype != a.dtype:
                self.refuse(name, f"has dtype {tensor.dtype}, but `{first}` has {a.dtype}")
        self._check_product()
        for name in self.slots[BIAS:OUT]:
            self.check_broadcast(name)
        if (out := self.values[OUT]) is not None:
            if out.numel() and out.shape != self.result_shape:
                self.refuse(
                    "out", f"has shape {[*out.shape]}, but the result {[*self.result_shape]}"
                )
            self.check_distinct_elements("out")
            if self.needs_gradient:
                self.refuse("out", "cannot be given when an argument requires a gradient")

    def rewriting(self) -> Rewriting | None:
        if (out := self.values[OUT]) is None or out.shape == (shape := self.result_shape):
            return None
        return lambda *v: (*v[:OUT], v[OUT].resize_(shape), *v[OUT + 1 :]), None

    def trivial_route(self) -> Route:
        """As in BLAS, a factor of zero means that its operands are not read."""
        shape, dtype = self.result_shape, self.result_dtype
        finish = epilogue_in_place(self.options.get("activation"))

        def run(
            a: Tensor, _: Tensor, bias: Any, residual: Any, out: Any, __: Any, beta: Any
        ) -> Any:
            result = a.new_zeros(shape, dtype=dtype)
            if bias is not None and beta != 0:
                result.add_(bias, alpha=beta)
            return finish(result, residual) if out is None else out.copy_(result)

        return run

    def differentiable(self, again: Route) -> Route:
        is_linear = isinstance(self, LinearCall)
        return partial(differentiable, is_linear, self.result_dtype, self.options.get("activation"))

    def task(self, device: Device) -> MatmulTask:
        views, (alpha, beta) = self._views, self.values[ALPHA:]
        operands = {name: describe(view) for name, view in views.items()}
        a, b = operands["a"], operands["b"]
        fresh = Operand.dense(DTYPE_NAMES[self.result_dtype], (*a.shape[:2], b.shape[2]))
        problem = Matmul(
            **{"out": fresh} | operands,  # type: ignore[arg-type]
            activation=self.options.get("activation"),
            has_alpha=bool(alpha != 1),
            has_beta=beta not in (0, 1),
            tf32=a.dtype == "fp32" and device.has_tf32 and self.uses_tf32(),
            batch_invariant=self.is_batch_invariant,
        )
        return MatmulTask(problem, device, views)

    @cached_property
    def _views(self) -> dict[str, Tensor]:
        """Each operand is seen as [batch, rows, columns], under the problem's name for it."""
        named = {n: t.detach() for n, t in zip(TENSORS, self.values, strict=False) if t is not None}
        if self.values[BETA] == 0:
            del named["bias"]  # never read, so that its NaNs do not spread
        whole = {n: t if n in ("a", "b") else t.expand(self.result_shape) for n, t in named.items()}
        return {name: self._as_batch(name, tensor) for name, tensor in whole.items()}

    def _as_batch(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if self.rank == 3 else tensor[None]

    def _check_product(self) -> None:
        a, b = self.values[:2]
        for name in ("a", "b"):
            self.check_rank(name, self.rank)
        if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
            self.refuse_product()


class MmCall(_DenseCall):
    option_names = ("out_dtype",)
    parameters = "Tensor a, Tensor b, *, ScalarType? out_dtype=None"

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """PyTorch casts nothing for a product with an `out_dtype`."""
        dtypes = [getattr(value, "dtype", None) for value in values[:2]]
        is_exempt = options[0] is not None and dtypes[0] == dtypes[1]
        return (options, values) if is_exempt else super().cast(options, values)

    def plain_route(self) -> Route:
        return partial(vendor.plain_product, self.result_dtype)

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        if self.values[OUT] is not None or self.options["out_dtype"]:
            return super().torch_route(task, candidate)
        product = getattr(Tensor, self.op)  # the commonest call, at the least host time
        return lambda a, b, *_: product(a, b)


class BmmCall(MmCall):
    rank = 3


def kinds_of_factor(alpha: Any, beta: Any) -> Values:
    """A kernel takes the factors at run time, and is compiled only for whether each is 0 or 1."""
    return type(alpha), alpha == 0, alpha == 1, type(beta), beta == 0, beta == 1


class AddmmCall(_DenseCall):
    slots = ("a", "b", "input", "residual", "out")
    required = cast_by_autocast = may_overlap = slots[:3]
    option_names = ("kinds_of_factor",)
    parameters = "Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1"

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> Call:
        kinds = kinds_of_factor(arguments.get("alpha", 1), arguments.get("beta", 1))
        return super().of(op, {**arguments, "kinds_of_factor": kinds})

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        (a, b, addend, _, out), (alpha, beta) = values[:ALPHA], specialised(values[ALPHA:])
        result = operator_for(op)(addend, a, b, beta=beta, alpha=alpha, **cls.traced(values))
        return result if out is None else out.copy_(result)

    def plain_route(self) -> Route:
        return vendor.plain_addmm


class LinearCall(_DenseCall):
    slots = ("x", "weight", "bias", "residual", "out")
    required, cast_by_autocast, addends = slots[:2], slots[:3], ("residual",)
    option_names = ("activation",)
    parameters = "Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None, "
    parameters += "Tensor? residual=None"

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        x, weight = values[:2]
        return varying("m" * x.dim(), x.shape[:-1])[:1] + varying("nk", weight.shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.values[0].shape[:-1], self.values[1].shape[0])

    def plain_route(self) -> Route:
        return partial(vendor.plain_linear, self.options["activation"])

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        (_, _, bias, residual, *_), activation = self.values, self.options["activation"]
        if activation is None and residual is None and (bias is None or bias.dim() <= 1):
            linear = torch.nn.functional.linear
            return lambda x, weight, bias, *_: linear(x, weight, bias)
        return vendor.linear_route(candidate, activation, self.result_dtype)

    def rewriting(self) -> Rewriting | None:
        """Leading dimensions that no single stride describes are flattened by a copy."""
        if self.is_trivial or self.needs_gradient:
            return None
        with suppress(RuntimeError):
            _ = self._views
            return None
        shape = self.result_shape

        def flattened(x: Tensor, weight: Tensor, *others: Any) -> Values:
            addends = (t if t is None else t.expand(shape).flatten(0, -2) for t in others[:2])
            return x.flatten(0, -2), weight, *addends, *others[2:]

        return flattened, lambda result: result.view(shape)

    def _as_batch(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.T[None] if name == "b" else tensor.view(1, -1, tensor.shape[-1])

    def _check_product(self) -> None:
        x, weight = self.values[:2]
        if x.dim() < 1:
            self.refuse("x", "must have at least 1 dimension, but has shape []")
        self.check_rank("weight", 2)
        if x.shape[-1] != weight.shape[-1]:
            self.refuse_product()
