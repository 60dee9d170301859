"""Quantised products take what a model holds, and restate it as matrices."""

from abc import abstractmethod
from math import prod

from torch import Tensor

from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import Rewriting, Values
from tilewright.ops._gemm.call import ProductCall


class QuantisedCall(ProductCall):
    """`a` may have leading dimensions, and the scales may be as a checkpoint has them."""

    @staticmethod
    @abstractmethod
    def as_matrices(*values: Tensor) -> Values:
        """A value that needs no change, or fits no known form, comes back as it is."""

    @abstractmethod
    def check_matrices(self) -> None: ...

    @abstractmethod
    def route_for_matrices(self) -> Route: ...

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("m" * values[0].dim(), values[0].shape[:-1])[:1]

    def check_arguments(self) -> None:
        if not self.values[0].dim():
            self.refuse("a", "must have at least 1 dimension, but has shape []")
        self.check_rank("b", 2)
        (self._restated() or self).check_matrices()

    def rewriting(self) -> Rewriting | None:
        if self._restated() is None:
            return None
        shape = self.result_shape
        return self.as_matrices, lambda result: result.view(shape)

    def plain_route(self) -> Route:
        if (restated := self._restated()) is None:
            return self.route_for_matrices()
        route, as_matrices = restated.route_for_matrices(), self.as_matrices
        return lambda a, b, *rest: route(*as_matrices(a, b, *rest)).view(*a.shape[:-1], b.shape[1])

    def _restated(self) -> "QuantisedCall | None":
        values = self.as_matrices(*self.values)
        if all(new is old for new, old in zip(values, self.values, strict=True)):
            return None
        return type(self)(self.op, [*self.options.values()], values)


def as_rows(a: Tensor) -> Tensor:
    return a if a.dim() == 2 else a.reshape(prod(a.shape[:-1]), a.shape[-1])


def as_row(scale: Tensor | None, n: int) -> Tensor | None:
    """A checkpoint has a column of scales beside weights of [N, K]."""
    return scale.T if scale is not None and n > 1 and scale.shape == (n, 1) else scale
