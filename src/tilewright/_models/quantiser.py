"""This quantiser of transformers' swaps our layers in, and fills them one at a time.

transformers loads everything else, and decides on which device each layer lies.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._core.errors import ArgumentError, naming
from tilewright._models import formats
from tilewright._models.checkpoint import Checkpoint, Source
from tilewright._models.experts import Projection, QuantisedExperts
from tilewright._models.layers import Quantised, QuantisedLinear, buffers_of
from tilewright._models.schemes import Scheme, scheme_for, schemes_of
from tilewright._models.siblings import join_siblings
from tilewright.ops._framework.call import SIXTEEN_BIT

METHOD = "tilewright"
PROJECTIONS = {"gate_up_proj": ("gate_up", 2), "down_proj": ("down", 1)}  # with their parts
UNUSUAL_EXPERTS = ("has_bias", "is_transposed", "has_post_expert_norm")


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, checkpoint: dict[str, Any], quant_method: str = METHOD) -> None:
        self.quant_method, self.checkpoint = quant_method, checkpoint


@register_quantizer(METHOD)
class Quantiser(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False  # the weights are repacked

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        schemes = schemes_of(self.quantization_config.checkpoint)
        self._checkpoint = Checkpoint(checkpoint_files)
        # By the module that they replace.
        self._sources: dict[str, list[Source]] = defaultdict(list)
        for source in self._checkpoint.sources(model):
            self._sources[source.parameter.rpartition(".")[0]].append(source)
        for path, sources in self._sources.items():
            scheme, *others = {scheme_for(schemes, s.name, path) for s in sources}
            with naming(path), torch.device("meta"):
                if others:
                    raise ArgumentError("its experts have several schemes")
                model.set_submodule(path, self._layer(model.get_submodule(path), scheme, sources))
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        # We read these ourselves.
        paths = {re.sub(r"\d+", r"\\d+", re.escape(path)) for path in self._sources}
        ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *(rf"{p}\." for p in paths)]
        model._keys_to_ignore_on_load_unexpected = set(ignored)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for path, sources in self._sources.items():
            with naming(path):
                if isinstance(layer := model.get_submodule(path), QuantisedLinear):
                    layer.fill(buffers_of(self._read(layer, sources[0], 1), layer.scheme))
                    continue
                for parameter, (name, parts) in PROJECTIONS.items():
                    own = [source for source in sources if source.parameter.endswith(parameter)]
                    self._fill(getattr(layer, name), own, parts)
        join_siblings(model)
        # transformers 5.17 leaves a renamed tensor in its saved type. fp32 may be on purpose.
        for name, parameter in model.named_parameters():
            if parameter.dtype in SIXTEEN_BIT:
                parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        del self._checkpoint, self._sources, self._dtypes
        return model

    def _layer(self, old: Any, scheme: Scheme, sources: list[Source]) -> nn.Module:
        if isinstance(old, nn.Linear):
            has_bias = old.bias is not None or self._checkpoint.has_bias(sources[0].name)
            return QuantisedLinear(scheme, old.out_features, old.in_features, has_bias)
        is_usual = not any(getattr(old, trait, False) for trait in UNUSUAL_EXPERTS)
        if not (is_usual and all(hasattr(old, name) for name in (*PROJECTIONS, "_apply_gate"))):
            raise ArgumentError(f"tilewright has no quantised form of a {type(old).__name__}")
        count, hidden, width = old.down_proj.shape
        if len(sources) != count * sum(parts for _, parts in PROJECTIONS.values()):
            raise ArgumentError("only some of its experts' projections are quantised")
        return QuantisedExperts(scheme, count, hidden, width, old._apply_gate)

    def _fill(self, projection: Projection, sources: list[Source], parts: int) -> None:
        ordered, scheme, experts = sorted(sources, key=lambda s: s[2:]), projection.scheme, []
        for first in range(0, len(ordered), parts):
            weights = [self._read(projection, s, parts) for s in ordered[first : first + parts]]
            experts.append(buffers_of(formats.joined(weights, scheme), scheme))
        projection.fill_with(experts)

    def _read(self, layer: Quantised, source: Source, parts: int) -> formats.Weights:
        if layer.values.is_meta:
            raise ArgumentError("a quantised layer cannot be offloaded")
        saved = self._checkpoint.tensors(source.name, layer.values.device)
        return formats.read(saved, layer.scheme, layer.out_features // parts, layer.in_features)
