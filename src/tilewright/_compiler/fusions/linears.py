"""This finds products that share an input, as Q, K and V do."""

from collections.abc import Hashable, Iterable, Iterator

from torch.fx import Node

from tilewright._compiler.epilogue import epilogues
from tilewright._compiler.fusions.match import Linear, Match
from tilewright.ops._fused.fusions import LINEARS
from tilewright.ops._fused.problem import WEIGHTS


def find_linears(nodes: Iterable[Node]) -> Iterator[Match]:
    """A product may come alone. One that can take more of its own epilogue is left to do that."""
    groups: dict[Hashable, list[Linear]] = {}
    for node in nodes:
        if (linear := Linear.of(node)) and epilogues(node)[0].is_bare:
            groups.setdefault(linear.input, []).append(linear)
    for group in groups.values():
        # Narrow ones, such as LoRA's, would limit the tiles of any weight that follows them.
        group.sort(key=lambda linear: -linear.width)
        for start in range(0, len(group), len(WEIGHTS)):
            linears = tuple(group[start : start + len(WEIGHTS)])
            yield Match(LINEARS, linears, tuple(linear.product for linear in linears))
