"""Accounts for every tensor of a checkpoint, from its headers, before a weight is read.

A tensor is a parameter of the model, or belongs to a quantised layer, or is known to be spare.
Anything else is refused by its name: dropping it might change the logits.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from tilewright._core.errors import ArgumentError, naming
from tilewright._core.patches import LOADER
from tilewright._models import formats
from tilewright._models.checkpoint import Checkpoint
from tilewright._models.classes import target_classes
from tilewright._models.formats import FLOATS, Header
from tilewright._models.internals import Renamer, spare_patterns
from tilewright._models.schemes import Quantisation, Scheme

# Experts' parameters, each with the number of matrices that a checkpoint may have for one expert.
PROJECTIONS = {"gate_up_proj": 2, "down_proj": 1}
STACKED = re.compile(r"(?P<layer>.*\.(gate_up|down)_proj)(_(?P<part>scale_inv|\w+_scale))?")
STACKED_ROLES = {None: "weight", "scale_inv": "weight_scale_inv"}
EXPERT = re.compile(r"experts\.(\d+)\.")
UNUSUAL_EXPERTS = ("has_bias", "is_transposed", "has_post_expert_norm")
# Tables that older models saved, and that today's compute.
COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask)$")


@dataclass(frozen=True)
class Source:
    """A saved matrix: a whole layer, one part of one expert, or a stack of every expert's."""

    name: str
    keys: dict[str, str]  # of its tensors, by the format's name for each
    parameter: str
    expert: int | None = None
    part: int = 0
    is_stack: bool = False
    is_transposed: bool = False


@dataclass
class QuantisedModule:
    scheme: Scheme
    sources: list[Source]


@dataclass
class Account:
    """What a checkpoint holds beside plain parameters. The keys are the paths of modules."""

    modules: dict[str, QuantisedModule] = field(default_factory=dict)
    activation_scales: dict[str, str] = field(default_factory=dict)  # AWQ's, each with its key


def account_for(
    model: Any,
    checkpoint: Checkpoint,
    quantisation: Quantisation | None,
    key_mapping: Mapping[str, str] | None = None,
    may_mismatch: bool = False,
) -> Account:
    """Match the checkpoint's tensors to a model that has no weights yet, or refuse it."""
    return _Accountant(model, checkpoint, quantisation, key_mapping, may_mismatch).run()


def account_for_plain(checkpoint: Checkpoint, quantisation: Quantisation | None) -> Account:
    """Without transformers' tables, refuse every checkpoint that shows a sign of quantisation."""
    odd = [
        key for key, header in checkpoint.headers.items() if header.dtype not in (*FLOATS, "I64")
    ]
    if quantisation or odd:
        raise ArgumentError(f"{min(odd, default='the checkpoint')} is quantised, and {LOADER}")
    return Account()


def matrix_headers(source: Source, headers: Mapping[str, Header]) -> dict[str, Header]:
    """The headers of one matrix of the source, with the shapes that `matrix_of` gives."""
    found = {}
    for role, key in source.keys.items():
        dtype, shape = headers[key]
        shape = shape[1:] if source.is_stack else shape
        found[role] = Header(dtype, shape[::-1] if source.is_transposed else shape)
    return found


def matrix_of(source: Source, tensor: Tensor, expert: int) -> Tensor:
    tensor = tensor[expert] if source.is_stack else tensor
    return tensor.T if source.is_transposed and tensor.dim() == 2 else tensor


class _Accountant:
    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        quantisation: Quantisation | None,
        key_mapping: Mapping[str, str] | None,
        may_mismatch: bool,
    ) -> None:
        self._checkpoint, self._headers = checkpoint, checkpoint.headers
        self._quantisation, self._may_mismatch = quantisation, may_mismatch
        self._parameters = model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self._prefix, self._spare = model.base_model_prefix, spare_patterns(model)
        self._renamer = Renamer(model, key_mapping)
        self._account = Account()
        self._experts: dict[str, set[tuple[int, int]]] = defaultdict(set)  # by parameter

    def run(self) -> Account:
        sources: dict[str, list[Source]] = defaultdict(list)
        for layer, keys in _by_layer(self._headers).items():
            if source := self._quantised_source(layer, keys):
                sources[source.parameter.rpartition(".")[0]].append(source)
                keys = {role: key for role, key in keys.items() if role not in source.keys}
            for key in keys.values():
                self._take_plain(key)
        for path, own in sources.items():
            self._account.modules[path] = self._quantised_module(path, own)
        self._check_expert_numbers()
        self._check_activation_scales()
        return self._account

    def _quantised_source(self, layer: str, keys: dict[str, str]) -> Source | None:
        """A matrix of the model's counts as quantised if it is saved as anything but floats."""
        own = {role: key for role, key in keys.items() if role != "bias"}
        is_plain = own.keys() <= {"weight"} and all(map(self._is_float, own.values()))
        if is_plain or self._quantisation is None:
            return None
        is_stack = not any(key.startswith(f"{layer}.") for key in own.values())
        place = self._renamer.place_of(layer if is_stack else f"{layer}.weight")
        parameter = self._parameters.get(place.parameter)
        if parameter is None or not parameter.is_floating_point() or parameter.dim() < 2:
            return None
        if is_stack and place.operations in ((), ("Transpose",)):
            return Source(layer, own, place.parameter, is_stack=True)
        if (number := EXPERT.search(layer)) and place.stacks_experts:
            self._experts[place.parameter].add((int(number[1]), place.part))
            return Source(layer, own, place.parameter, int(number[1]), place.part)
        if place.operations:
            raise ArgumentError(f"{layer} is quantised, and transformers would rearrange it")
        # A module that has other parameters, such as a router, is quantised only if its weight is.
        has_others = any(self._is_parameter(key) for role, key in own.items() if role != "weight")
        return None if has_others else Source(layer, own, place.parameter)

    def _quantised_module(self, path: str, sources: list[Source]) -> QuantisedModule:
        module = self._modules[path]
        classes = target_classes(module)
        scheme, *others = {self._scheme_of(source, path, classes) for source in sources}
        with naming(sources[0].name):
            if others:
                raise ArgumentError("its experts have several schemes")
            if not isinstance(module, nn.Linear):
                sources = self._whole_experts(module, sources)
        for source in sources:
            *_, n, k = self._parameters[source.parameter].shape
            if source.expert is not None:
                n //= PROJECTIONS[source.parameter.rpartition(".")[2]]
            with naming(source.name):
                formats.check(matrix_headers(source, self._headers), scheme, n, k)
        return QuantisedModule(scheme, sources)

    def _scheme_of(self, source: Source, path: str, classes: set[str]) -> Scheme:
        assert self._quantisation is not None
        if scheme := self._quantisation.scheme_for({source.name, path}, classes):
            return scheme
        only, *others = set(self._quantisation.targets.values())
        if others:
            raise ArgumentError(f"{source.name} is quantised, but by no scheme of its config")
        return only

    def _whole_experts(self, module: Any, sources: list[Source]) -> list[Source]:
        """Check that the sources make up a module of experts, and find which way stacks lie."""
        is_usual = not any(getattr(module, trait, False) for trait in UNUSUAL_EXPERTS)
        if not (is_usual and all(hasattr(module, name) for name in (*PROJECTIONS, "_apply_gate"))):
            found = f"has `{'`, `'.join(sorted(sources[0].keys))}`"
            raise ArgumentError(f"it {found}, and a {type(module).__name__} has no quantised form")
        if {source.parameter.rpartition(".")[2] for source in sources} != PROJECTIONS.keys():
            raise ArgumentError("only some of its experts' projections are quantised")
        stacks = [source for source in sources if source.is_stack]
        if not stacks:
            return sources
        if len(stacks) != len(sources):
            raise ArgumentError("only some of its experts are stacked")
        count, hidden, width = module.down_proj.shape
        for key in (key for source in stacks for key in source.keys.values()):
            if self._headers[key].shape[:1] != (count,):
                raise ArgumentError(f"{key} does not have a row for each of {count} experts")
        # Both lie the same way, and one of them is not square.
        shapes = {self._headers[s.keys["weight"]].shape[1:] for s in stacks if "weight" in s.keys}
        is_transposed = shapes == {(hidden, 2 * width), (width, hidden)}
        return [replace(source, is_transposed=is_transposed) for source in stacks]

    def _take_plain(self, key: str) -> None:
        place, header = self._renamer.place_of(key), self._headers[key]
        if (parameter := self._parameters.get(place.parameter)) is None:
            self._take_extra(key, place.parameter)
            return
        if parameter.is_floating_point() and header.dtype not in FLOATS:
            cause = "no scale" if self._quantisation else "no quantization_config"
            raise ArgumentError(f"{key} is {header.dtype}, and the checkpoint has {cause} for it")
        if (number := EXPERT.search(key)) and place.stacks_experts:
            self._experts[place.parameter].add((int(number[1]), place.part))
        elif not place.operations and header.shape != parameter.shape and not self._may_mismatch:
            found, wanted = list(header.shape), list(parameter.shape)
            raise ArgumentError(f"{key} has the shape {found}, but its config gives {wanted}")

    def _take_extra(self, key: str, name: str) -> None:
        """`name` is the key as transformers would rename it. The model has no such parameter."""
        is_named_spare = self._spare.search(key) or self._spare.search(name) or COMPUTED.search(key)
        path, rest = self._nearest_module(name)
        module, header = self._modules[path], self._headers[key]
        if is_named_spare or f"{path}.{rest}" in self._buffers:
            return
        if isinstance(module, nn.ModuleList) and "expert" not in path:
            return  # a layer past the last, as for multi-token prediction
        if rest == "bias" and isinstance(module, nn.Linear) and self._quantisation:
            if not self._checkpoint.tensor(key).any():  # AutoGPTQ gives every layer one
                return
        elif rest == "scales" and self._is_scaled_activation(path, header):
            self._account.activation_scales[path] = key
            return
        elif "." in rest and header.dtype in (*FLOATS, "I64") and not self._is_in_layer(path):
            return  # a part that this class of model goes without, such as another task's head
        if self._quantisation:
            raise ArgumentError(f"{key} is no tensor of this model, or of its quantisation")
        raise ArgumentError(
            f"{key} is no tensor of this model, and the checkpoint has no quantization_config"
        )

    def _is_scaled_activation(self, path: str, header: Header) -> bool:
        """AWQ divides the activation between two layers by scales, where it cannot fold them in."""
        schemes = self._quantisation.targets.values() if self._quantisation else ()
        parent, _, name = path.rpartition(".")
        siblings = self._modules[parent].children()
        widths = [(layer.out_features,) for layer in siblings if isinstance(layer, nn.Linear)]
        return (
            any(scheme.format == "awq" for scheme in schemes)
            and name in ("act", "gelu_impl")
            and header.dtype in FLOATS
            and widths[:1] == [header.shape]
        )

    def _check_activation_scales(self) -> None:
        """If one layer's activation is scaled, so is that of every other."""
        scaled = self._account.activation_scales
        kinds = {_without_numbers(path) for path in scaled}
        for path in self._modules if kinds else ():
            if _without_numbers(path) in kinds and path not in scaled:
                raise ArgumentError(
                    f"{path}.scales is not in the checkpoint, but other layers' are"
                )

    def _check_expert_numbers(self) -> None:
        for parameter, found in self._experts.items():
            count = len(self._parameters[parameter])
            parts = PROJECTIONS.get(parameter.rpartition(".")[2], 1)
            wanted = {(expert, part) for expert in range(count) for part in range(parts)}
            module = self._account.modules.get(parameter.rpartition(".")[0])
            if module:
                own = (source for source in module.sources if source.parameter == parameter)
                found = {(source.expert or 0, source.part) for source in own}
            if odd := wanted ^ found:
                state = "has no place in" if min(odd) in found else "is missing from"
                state += " the quantised" * bool(module)
                raise ArgumentError(f"expert {min(odd)[0]} {state} {parameter}, which has {count}")

    def _nearest_module(self, name: str) -> tuple[str, str]:
        """Split a name into the path of the deepest module that the model has, and the rest."""
        found = []
        for whole in (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}.")):
            path = whole.rpartition(".")[0]
            while path not in self._modules:
                path = path.rpartition(".")[0]
            found.append((path, whole.removeprefix(path).lstrip(".")))
        return min(found, key=lambda pair: len(pair[1]))

    def _is_in_layer(self, path: str) -> bool:
        is_leaf = next(self._modules[path].children(), None) is None
        return is_leaf or any(word.isdigit() for word in path.split("."))

    def _is_float(self, key: str) -> bool:
        return self._headers[key].dtype in FLOATS

    def _is_parameter(self, key: str) -> bool:
        return self._renamer.place_of(key).parameter in self._parameters


def _by_layer(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Group the keys by layer, and name each as a linear layer's tensor would be named."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        layer, _, role = key.rpartition(".")
        if stacked := STACKED.fullmatch(key):
            layer = stacked["layer"]
            role = STACKED_ROLES.get(stacked["part"], stacked["part"])
        if role in layers[layer]:
            raise ArgumentError(f"{key} and {layers[layer][role]} stand for the same tensor")
        layers[layer][role] = key
    return layers


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)
