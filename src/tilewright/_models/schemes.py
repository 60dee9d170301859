"""A `Scheme` says how one layer is quantised, and a `Quantisation` which layers have which."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NoReturn

from tilewright._core.errors import ArgumentError

RUNS = "AWQ, GPTQ, fp8, and compressed-tensors' W4A16, W8A16 and W8A8"
REGEX = "re:"  # what a target starts with if it is a regular expression


@dataclass(frozen=True)
class Activations:
    """How a layer's input is quantised, to the type of its weights."""

    span: str  # that shares a scale: "tensor", "token" or "block"
    is_static: bool = False  # its scale is in the checkpoint
    has_power_of_two_scales: bool = False


@dataclass(frozen=True)
class Scheme:
    format: str  # "awq", "gptq", "gptq_v2", "compressed-tensors" or "fp8"
    bits: int
    span: str  # of the weights that share a scale: "tensor", "channel", "group" or "block"
    is_float: bool = False
    group: int | None = None  # weights along K that share a scale; None if all do
    block_rows: int | None = None  # ... and along N, in a block
    is_symmetric: bool = True
    has_activation_order: bool = False
    is_packed: bool = False  # in int32 words
    activations: Activations | None = None
    obstacle: str | None = None  # the name of the scheme, if our layers do not run it

    @property
    def by_block(self) -> bool:
        return self.span == "block"

    def __str__(self) -> str:
        kind = "fp" if self.is_float else "int"
        return f"{self.format} {kind}{self.bits} W{self.bits}A{8 if self.activations else 16}"


@dataclass(frozen=True)
class Quantisation:
    """A target is a layer's name, a regular expression or a class, as compressed-tensors has it.

    A layer has several names, since transformers renames what a checkpoint holds.
    """

    targets: Mapping[str, Scheme]
    excluded: tuple[str, ...] = ()  # targets too
    quantises_head: bool = False
    obstacle: str | None = None  # what else keeps us from running it, such as a quantised KV cache

    def check_that_it_runs(self) -> None:
        for obstacle in (self.obstacle, *(scheme.obstacle for scheme in self.targets.values())):
            if obstacle:
                refuse(obstacle)

    def scheme_for(self, names: Collection[str], classes: Collection[str]) -> Scheme | None:
        """Find the scheme that targets a layer, whether or not the layer is excluded."""
        target = _best_target(self.targets, names, classes)
        return None if target is None else self.targets[target]

    def excludes(self, names: Collection[str], classes: Collection[str]) -> bool:
        return _best_target(self.excluded, names, classes) is not None


def refuse(scheme: str) -> NoReturn:
    raise ArgumentError(f"tilewright does not run {scheme}; it runs {RUNS}")


def _best_target(
    targets: Collection[str], names: Collection[str], classes: Collection[str]
) -> str | None:
    """Names go before regular expressions, and those before classes; each kind alphabetically."""
    matches = sorted(name for name in names if name in targets)
    for target in sorted(target for target in targets if target.startswith(REGEX)):
        if any(re.match(target.removeprefix(REGEX), name) for name in names):
            matches.append(target)
    matches += sorted(name for name in classes if name in targets)
    return matches[0] if matches else None
