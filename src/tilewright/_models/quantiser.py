"""A quantiser of transformers' that swaps our layers in, and fills them one at a time.

transformers loads everything else, and decides on which device each layer lies.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError, naming
from tilewright._gpu.probe import find_card, probe
from tilewright._models import formats, internals
from tilewright._models.accounting import Account, QuantisedModule, Source, matrix_of
from tilewright._models.checkpoint import Checkpoint
from tilewright._models.experts import QuantisedExperts
from tilewright._models.formats import Weights
from tilewright._models.layers import QuantisedLinear, ScaledActivation, buffers_of
from tilewright._models.siblings import join_siblings
from tilewright._models.widening import is_widened
from tilewright.ops._framework.call import SIXTEEN_BIT

METHOD = "tilewright"


class Load(NamedTuple):
    checkpoint: Checkpoint
    account: Account


# transformers makes the quantiser itself, from a config that it copies and prints.
LOAD: ContextVar[Load] = ContextVar("load")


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
        self, model: Any, device_map: Any = None, **kwargs: Any
    ) -> None:
        account, card = LOAD.get().account, _weakest_card(device_map)
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        self._widened = {
            path
            for path, quantised in account.modules.items()
            if is_widened(model, path, quantised.scheme, card)
        }
        for path, quantised in account.modules.items():
            for parameter in _parameters_of(quantised):
                if parameter in internals.tied_sources(model):
                    raise ArgumentError(f"{parameter} is quantised, and others are tied to it")
                self._dtypes[parameter] = model.get_parameter(parameter).dtype
                internals.untie(model, parameter)
            with torch.device("meta"):
                self._make_room(model, path, quantised)
        internals.silence_report_of(model, [*account.modules, *account.activation_scales])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        checkpoint, account = LOAD.get()
        for path, quantised in account.modules.items():
            if path in self._widened:
                self._fill_widened(model, model.get_submodule(path), quantised)
            else:
                _fill(model.get_submodule(path), quantised)
        join_siblings(model)
        for path, key in account.activation_scales.items():
            siblings = model.get_submodule(path.rpartition(".")[0]).state_dict().values()
            scales = checkpoint.tensor(key).to(next(iter(siblings)).device, copy=True)
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), scales))
        # transformers 5.17 leaves a renamed tensor in its saved type. fp32 may be on purpose.
        for name, parameter in model.named_parameters():
            if parameter.dtype in SIXTEEN_BIT:
                parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        del self._dtypes, self._widened
        return model.train(model.training)  # which the new modules have not been told

    def _make_room(self, model: Any, path: str, quantised: QuantisedModule) -> None:
        """Take the module's weights away from transformers, and leave a buffer of their size."""
        module, scheme = model.get_submodule(path), quantised.scheme
        names = [parameter.rpartition(".")[2] for parameter in _parameters_of(quantised)]
        old = {name: getattr(module, name) for name in names}
        if path in self._widened:
            for name in names:
                delattr(module, name)
            room = torch.empty(sum(weight.nbytes for weight in old.values()), dtype=torch.uint8)
            module.register_buffer("values", room, persistent=False)
        elif isinstance(module, nn.Linear):
            n, k = module.weight.shape
            module = QuantisedLinear(scheme, n, k, module.bias is not None)
        else:
            count, hidden, width = module.down_proj.shape
            module = QuantisedExperts(scheme, count, hidden, width, module._apply_gate)
        for name, weight in old.items():
            internals.give_placeholder(module, name, weight.shape)
        model.set_submodule(path, module)

    def _fill_widened(self, model: Any, module: Any, quantised: QuantisedModule) -> None:
        where = _device_of(module.values)
        del module.values
        for parameter in _parameters_of(quantised):
            name, dtype = parameter.rpartition(".")[2], self._dtypes[parameter]
            if internals.stays_in_fp32(model, parameter, dtype):
                dtype = torch.float32
            dense = torch.empty(getattr(module, name).shape, dtype=dtype, device=where)
            matrices = dense.view(-1, *dense.shape[-2:])
            found = _matrices(quantised, parameter, matrices.shape, where)
            for matrix, parts in zip(matrices, found, strict=True):
                matrix.copy_(torch.cat([formats.dequantised(p, quantised.scheme) for p in parts]))
            delattr(module, name)
            setattr(module, name, nn.Parameter(dense, requires_grad=False))


def _fill(module: Any, quantised: QuantisedModule) -> None:
    scheme = quantised.scheme
    for parameter in _parameters_of(quantised):
        name = parameter.rpartition(".")[2]
        shape = getattr(module, name).shape
        delattr(module, name)
        if isinstance(module, QuantisedLinear):
            ((weights,),) = _matrices(quantised, parameter, (1, *shape), _device_of(module.values))
            module.fill(buffers_of(weights, scheme))
            continue
        projection = module.down if name == "down_proj" else module.gate_up
        experts = _matrices(quantised, parameter, shape, _device_of(projection.values))
        with naming(parameter):
            projection.fill_with([buffers_of(formats.joined(p, scheme), scheme) for p in experts])


def _matrices(
    quantised: QuantisedModule, parameter: str, shape: tuple[int, ...], where: torch.device
) -> Iterator[list[Weights]]:
    """Read a parameter of [count, N, K]. Each matrix comes as its parts, such as gate and up."""
    count, n, k = shape
    by_expert: dict[int | None, list[Source]] = {}
    for source in sorted(quantised.sources, key=lambda source: source.part):
        if source.parameter == parameter:
            by_expert.setdefault(source.expert, []).append(source)
    for expert in range(count):
        sources = by_expert.get(None) or by_expert[expert]
        yield [_read(s, expert, quantised, n // len(sources), k, where) for s in sources]


def _read(
    source: Source, expert: int, quantised: QuantisedModule, n: int, k: int, where: torch.device
) -> Weights:
    checkpoint = LOAD.get().checkpoint
    saved = {
        role: matrix_of(source, checkpoint.tensor(key), expert).to(where, copy=True)
        for role, key in source.keys.items()
    }
    with naming(source.name):
        return formats.read(saved, quantised.scheme, n, k)


def _parameters_of(quantised: QuantisedModule) -> list[str]:
    return sorted({source.parameter for source in quantised.sources})


def _device_of(room: Tensor) -> torch.device:
    if room.is_meta:
        raise ArgumentError("a quantised layer cannot be offloaded")
    return room.device


def _weakest_card(device_map: Any) -> Device:
    """Of the GPUs that a map names, or else the current one."""
    named = device_map.values() if isinstance(device_map, dict) else ()
    places = [torch.device(place) for place in named if place != "disk"]
    cards = [card for place in places if place.type == "cuda" and (card := probe(place))]
    return min(cards, key=lambda card: card.has_fp8, default=find_card(None)[0])
