"""A `Fusion` says what a fused product makes of its sums. Code asks for its traits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright._core.launch import Function
from tilewright.ops._fused.kernels.steps import GateGradient, GateWithSlopes
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.kernels.steps import IDENTITY, Gate

IDENTITY_WITH_SLOPE = Function(f"{__package__}.kernels.gates:identity_with_slope")

# It takes the activation, a function that multiplies by its slope, the sums and what was kept.
TorchForm = Callable[..., tuple[Any, ...]]


class Options(NamedTuple):
    """Vary a fusion. Each is a keyword of the operator, and a field of the problem."""

    activation: str | None = None
    gate_half: int | None = None  # the gate's place, if the last two values share one output
    norm_adds_one: bool = False  # each norm multiplies by `1 + weight`, as Gemma's do
    cap: float | None = None  # the statistics are those of `cap * tanh(logits / cap)`
    unrotated: int = 0  # columns at the end of each head, which the rotary embedding leaves alone
    interleaved: bool = False  # it turns each column with its neighbour, not with the other half


@dataclass(frozen=True, eq=False)
class Fusion:
    """Its values are the `derived` ones, and then the sums themselves if it `keeps_sums`."""

    name: str  # in stored results
    pytorch: TorchForm = lambda *_: ()
    derived: int = 0
    step: Any = None  # the kind that derives them in a kernel
    keeps_sums: bool = False
    is_paired: bool = False  # a tile has the same columns of two weights, and else those of one
    reads_kept: bool = False  # the gate's and the up projection's sums, from a forward pass
    rotates: bool = False  # the first two weights' sums get a rotary embedding
    uses_slope: bool = False
    has_statistics: bool = False  # each row's maximum, and its sum of exponentials, come last

    def steps(self, activation: str | None, keeps_sums: bool) -> list[Any]:
        """List the steps that derive its values."""
        found = activation_named(activation)
        if self.step is None:
            return []
        if not self.uses_slope:
            return [self.step(found.kernel if found else IDENTITY, keeps_sums)]
        slope = found and found.slope
        return [self.step(slope.kernel if slope else IDENTITY_WITH_SLOPE)]


# Each weight has an output of its own, as Q, K and V do.
LINEARS = Fusion("linears", keeps_sums=True)
ROTARY = replace(LINEARS, name="rotary", rotates=True)
# A language model's head, ahead of its cross-entropy loss.
LOGITS = replace(LINEARS, name="logits", has_statistics=True)
GATE = Fusion("gate", lambda act, _, g, u: (act(g) * u,), derived=1, step=Gate, is_paired=True)
# For a backward pass that has been traced already, and reads the two sums.
GATE_WITH_SUMS = replace(GATE, name="gate_with_sums", keeps_sums=True)
# For our own backward pass: the result's derivatives by the two sums.
GATE_WITH_SLOPES = Fusion(
    "gate_with_slopes",
    lambda act, sloped, g, u: (act(g) * u, sloped(u, g), act(g)),
    derived=3,
    step=GateWithSlopes,
    is_paired=True,
    uses_slope=True,
)
# The product is the gradient of a gate's result, and the values are those of its two sums.
GATE_GRADIENT = Fusion(
    "gate_gradient",
    lambda act, sloped, grad, g, u: (sloped(grad * u, g), grad * act(g)),
    derived=2,
    step=GateGradient,
    reads_kept=True,
    uses_slope=True,
)
FUSIONS = {
    fusion.name: fusion
    for fusion in (LINEARS, ROTARY, LOGITS, GATE, GATE_WITH_SUMS, GATE_WITH_SLOPES, GATE_GRADIENT)
}


def places_of(fusion: Fusion, weights: int, gate_half: int | None) -> list[tuple[int, int]]:
    """Each value has an output, and a half of that. With a `gate_half`, the last two share one."""
    count = fusion.derived + fusion.keeps_sums * weights
    if gate_half is None:
        return [(index, 0) for index in range(count)]
    apart = [(index, 0) for index in range(count - 2)]
    return [*apart, (count - 2, gate_half), (count - 2, 1 - gate_half)]
