"""Attention's problems, as plain data. They know a mask's layout, but not what it hides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tilewright._core.problem import Problem, View
from tilewright._core.search import buckets

FEW_ROWS = 64  # queries times the heads of a group: up to this, the keys' bytes are the limit

CACHE_BUCKET = 2048  # for any number of keys with few rows, so that no later request searches
NEARLY = ("causal", "unmasked")

A = TypeVar("A", bound="Attention")


def dense_strides(shape: Sequence[Any], by_token: bool) -> tuple[Any, ...]:
    """Lay out [batch, heads, tokens, width], with each token's heads together if `by_token`."""
    _, heads, tokens, width = shape
    if by_token:
        return tokens * heads * width, width, heads * width, 1
    return heads * tokens * width, tokens * width, width, 1


def is_by_token(view: View) -> bool:
    return 0 < view.strides[1] < view.strides[2]


def dense_like(view: View, shape: Sequence[int]) -> View:
    return View.of(view.dtype, shape, dense_strides(shape, is_by_token(view)))


def spans_shape(shape: Sequence[Any], strides: Sequence[Any], by_key: bool) -> tuple[Any, ...]:
    """Count the sequences, heads and lines of a mask that differ from each other."""
    batch, heads, rows, columns = (n if step else 1 for n, step in zip(shape, strides, strict=True))
    return batch, heads, columns if by_key else rows


@dataclass(frozen=True)
class MaskSpans(Problem):
    mask: View  # [batch or 1, heads or 1, queries, keys]
    by_key: bool = False

    @property
    def flops(self) -> int:
        return 0

    def __str__(self) -> str:
        lines = "columns" if self.by_key else "rows"
        return f"the spans of the {lines} of a mask of {'x'.join(map(str, self.mask.shape))}"


@dataclass(frozen=True)
class Attention(Problem):
    q: View
    k: View
    v: View
    mask: View
    # One of NEARLY, if most rows of the first call's mask were just that.
    nearly: str = ""

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def key_heads(self) -> int:
        return self.k.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.key_heads

    @property
    def queries(self) -> int:
        return self.q.shape[2]

    @property
    def keys(self) -> int:
        return self.k.shape[2]

    @property
    def has_few_rows(self) -> bool:
        return self.queries * self.group <= FEW_ROWS

    @property
    def out(self) -> View:
        return dense_like(self.q, (*self.q.shape[:3], self.v.shape[3]))

    @property
    def row_axis(self) -> str:
        return "qk"

    @property
    def flops(self) -> int:
        """Count as if nothing were hidden."""
        scores = self.batch * self.q.shape[1] * self.queries * self.keys
        return 2 * scores * (self.q.shape[3] + self.v.shape[3])

    @property
    def precision(self) -> str:
        return "16-bit"

    def canonical(self: A) -> A:
        return self._resized(self.batch, self.queries, self.keys)

    def bucketed(self: A, varying: str) -> A:
        batch, queries, keys = self.batch, self.queries, self.keys
        if "b" in varying:
            batch = buckets.power_of_two(batch)
        if "q" in varying:
            queries = buckets.of_side(queries)
        if "k" in varying:
            keys = CACHE_BUCKET if self.has_few_rows else buckets.of_side(keys)
        return self._resized(batch, queries, keys)

    def _resized(self: A, batch: int, queries: int, keys: int) -> A:
        """Make the problem of these sizes. All layouts of the heads share it."""

        def by_token(view: View, tokens: int) -> View:
            shape = (batch, view.shape[1], tokens, view.shape[3])
            return View.of(view.dtype, shape, dense_strides(shape, by_token=True))

        q, k, v = by_token(self.q, queries), by_token(self.k, keys), by_token(self.v, keys)
        shape = (batch if self.mask.strides[0] else 1, self.mask.shape[1], queries, keys)
        return replace(self, q=q, k=k, v=v, mask=self.mask.resized(shape))

    def __str__(self) -> str:
        heads = f"{self.q.shape[1]}/{self.key_heads} heads of {self.q.shape[3]}"
        sizes = f"{self.batch}x{self.queries}x{self.keys} {self.q.dtype}"
        return f"attention {sizes}, {heads}" + f", nearly {self.nearly}" * bool(self.nearly)


@dataclass(frozen=True)
class Gradients(Attention):
    """The gradients of q, k and v."""

    grad: View | None = None  # the result's gradient; None if it is laid out as the result

    @property
    def flops(self) -> int:
        return 5 * super().flops // 2

    def _resized(self, batch: int, queries: int, keys: int) -> "Gradients":
        return replace(super()._resized(batch, queries, keys), grad=None)

    def __str__(self) -> str:
        return f"the gradients of {super().__str__()}"
