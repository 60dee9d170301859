"""The calls of tiled products have two inputs, perhaps a bias and a residual, and one output."""

from collections.abc import Callable, Collection
from math import prod
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._core.problem import broadcasts_to
from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import Call, Result, Values
from tilewright.ops._gemm.plan import RESIDUAL
from tilewright.ops._gemm.vendor import apply_epilogue


class ProductCall(Call):
    """Its first five slots are those of `plan.py`."""

    required: ClassVar[tuple[str, ...]] = ("a", "b")

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.values[0].shape[:-1], self.values[1].shape[-1])

    @property
    def result_dtype(self) -> torch.dtype:
        return self.tensors[self.slots[0]].dtype

    @property
    def results(self) -> list[Result]:
        return [Result(self.result_shape, self.result_dtype)]

    @property
    def is_trivial(self) -> bool:
        return 0 in self.result_shape or not all(t.numel() for t in self.values[:2])

    def flops(self) -> int:
        return 2 * prod((*self.result_shape, self.values[0].shape[-1]))

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("m.", values[0].shape)

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """Autocast never casts a residual, so one of another type is added after the kernel."""
        options, cast = super().cast(options, values)
        residual = cast[RESIDUAL] if cls.addends and cls.is_autocast(values) else None
        if isinstance(residual, Tensor) and residual.dtype is not cast[0].dtype:
            return options, (*cast[:RESIDUAL], None, *cast[RESIDUAL + 1 :])
        return options, cast

    @classmethod
    def autocast(cls, route: Route, op: str, options: Values, values: Values) -> Any:
        cast_options, cast = cls.cast(options, values)
        result, residual = route(op, cast_options, cast), values[RESIDUAL]
        if residual is None or cast[RESIDUAL] is not None:
            return result
        if residual.device != result.device or not broadcasts_to(residual.shape, result.shape):
            found = f"of shape {list(residual.shape)} on {residual.device}"
            wanted = f"{list(result.shape)} on {result.device}"
            raise ArgumentError(f"{op}: `residual` {found} does not broadcast to {wanted}")
        # The activation is the first option. `cast` has held it back if it follows the residual.
        return apply_epilogue(result, None if cast_options[0] else options[0], residual)

    def check_activation(self, known: Callable[[], Collection[str]]) -> None:
        """`known` imports Triton, so it is asked only if there is an activation."""
        if (name := self.options.get("activation")) is not None and name not in (*known(),):
            self.refuse("activation", f"must be None or in {(*known(),)}, not {name!r}")

    def check_broadcast(self, name: str) -> None:
        if name in self.tensors and not broadcasts_to(
            shape := self.tensors[name].shape, self.result_shape
        ):
            self.refuse(name, f"of shape {[*shape]} does not broadcast to {[*self.result_shape]}")

    def check_distinct_elements(self, name: str) -> None:
        axes = zip(self.tensors[name].shape, self.tensors[name].stride(), strict=True)
        if self.tensors[name].numel() and any(n > 1 and step == 0 for n, step in axes):
            self.refuse(name, "has elements that share memory")

    def refuse_product(self) -> NoReturn:
        (a, b), (first, second) = self.values[:2], self.slots[:2]
        other = f"`{first}` of shape {list(a.shape)}"
        self.refuse(second, f"of shape {list(b.shape)} cannot multiply {other}")
