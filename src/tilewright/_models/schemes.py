"""A checkpoint's `quantization_config` gives its schemes, or is refused by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright._core.errors import ArgumentError
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
RUNS = "AWQ, GPTQ, fp8, and compressed-tensors' W4A16, W8A16 and W8A8"
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Activations:
    """A layer's input is quantised to the type of its weights."""

    span: str  # that shares a scale: "tensor", "token" or "block"
    is_static: bool = False  # its scale is in the checkpoint
    has_power_of_two_scales: bool = False


@dataclass(frozen=True)
class Scheme:
    format: str  # "awq", "gptq", "gptq_v2", "compressed-tensors" or "fp8"
    bits: int
    is_float: bool = False
    group: int | None = None  # weights along K that share a scale; None if all do
    by_block: bool = False  # ... and 128 columns share it too
    is_symmetric: bool = True
    activations: Activations | None = None
    targets: tuple[str, ...] = ("Linear",)
    has_one_scale: bool = False  # for all the weights


def schemes_of(config: Any) -> list[Scheme]:
    if not isinstance(config, Mapping):
        _refuse(f"the quantization_config {str(config)[:40]!r}")
    method = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else None
    method = method or str(config.get("quant_method")).lower().rpartition(".")[2]
    readers = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed}
    if method not in readers:
        _refuse(f"the quantisation method {method[:40]!r}")
    try:
        return readers[method](config)
    except (KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"its {method} quantization_config is not whole: {error!r}") from None


def scheme_for(schemes: Sequence[Scheme], *names: str) -> Scheme:
    """A scheme that names a layer goes ahead of one for every linear layer."""

    def is_named(target: str) -> bool:
        if target.startswith("re:"):
            return any(re.match(target[3:], name) for name in names)
        return target in names

    named = (scheme for scheme in schemes if any(map(is_named, scheme.targets)))
    general = (scheme for scheme in schemes if "Linear" in scheme.targets or len(schemes) == 1)
    if found := next(named, None) or next(general, None):
        return found
    raise ArgumentError(f"{names[0]} is quantised, but by no scheme of the quantization_config")


def _awq(config: Mapping[str, Any]) -> list[Scheme]:
    packing = str(config.get("version") or config.get("format") or "gemm").lower()
    if packing != "gemm" or config.get("backend") == "llm-awq":
        _refuse(f"AWQ packed for {'llm-awq' if packing == 'gemm' else packing[:40]!r}")
    if (bits := config.get("bits", 4)) != 4:
        _refuse(f"{bits}-bit AWQ")
    return [Scheme("awq", 4, group=_group(config.get("group_size", 128)), is_symmetric=False)]


def _gptq(config: Mapping[str, Any]) -> list[Scheme]:
    packing = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if packing not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        _refuse(f"GPTQ packed for {'marlin' if packing.startswith('gptq') else packing[:40]!r}")
    if (bits := config["bits"]) not in (4, 8):
        _refuse(f"{bits}-bit GPTQ")
    if config.get("pack_dtype", "int32") != "int32":
        _refuse(f"GPTQ packed in {str(config['pack_dtype'])[:40]}")
    if any(not rule.startswith("-:") for rule in config.get("dynamic") or ()):
        _refuse("GPTQ whose settings change from layer to layer (`dynamic`)")
    for extra in ("adapter", "rotation"):
        if config.get(extra):
            _refuse(f"GPTQ with an `{extra}`")
    group = _group(config.get("group_size", 128))
    return [Scheme(packing, bits, group=group, is_symmetric=bool(config.get("sym", True)))]


def _fp8(config: Mapping[str, Any]) -> list[Scheme]:
    block, is_static = config.get("weight_block_size"), config.get("activation_scheme") == "static"
    if block and list(block) != BLOCK:
        _refuse(f"fp8 in blocks of {str(block)[:40]}")
    if config.get("fmt", "e4m3") != "e4m3":
        _refuse(f"fp8 of the format {str(config['fmt'])[:40]!r}")
    span = "tensor" if is_static else "block" if block else "token"
    activations = Activations(span, is_static, config.get("scale_fmt") == "ue8m0")
    group = SCALE_BLOCK if block else None
    return [Scheme("fp8", 8, True, group, bool(block), True, activations, has_one_scale=not block)]


def _compressed(config: Mapping[str, Any]) -> list[Scheme]:
    for extra in ("kv_cache_scheme", "transform_config"):
        if config.get(extra):
            _refuse(f"compressed-tensors with a `{extra}`")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors with the sparse format {str(sparsity)[:40]!r}")
    groups = config["config_groups"].values()
    return [_compressed_group(group, group.get("format") or config["format"]) for group in groups]


def _compressed_group(group: Mapping[str, Any], packing: str) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    kind, strategy = (weights["type"], weights["num_bits"]), weights["strategy"]
    name = f"compressed-tensors' {kind[0]} W{kind[1]}A{inputs['num_bits'] if inputs else 16}"
    if packing not in COMPRESSED_FORMATS:
        _refuse(f"{name} in the format {str(packing)[:40]!r}")
    if kind not in (("int", 4), ("int", 8), ("float", 8)) or group.get("output_activations"):
        _refuse(name + " with quantised outputs" * bool(group.get("output_activations")))
    by_block = strategy == "block"
    if strategy not in ("tensor", "channel", "group", "block") or (
        by_block and list(weights["block_structure"]) != BLOCK
    ):
        _refuse(f"{name} with scales by {strategy} {weights.get('block_structure') or ''}".strip())
    size = _group(weights["group_size"]) if strategy == "group" else None
    scheme = Scheme(
        "compressed-tensors",
        kind[1],
        weights["type"] == "float",
        SCALE_BLOCK if by_block else size,
        by_block,
        bool(weights.get("symmetric", True)),
        inputs and _compressed_inputs(name, kind, inputs),
        tuple(group.get("targets") or ["Linear"]),
        strategy == "tensor",
    )
    if scheme.activations:
        if size or (by_block and not scheme.is_float) or not scheme.is_symmetric:
            _refuse(f"{name} whose weights have groups or zero points")
        if scheme.activations.span == "block" and not by_block:
            _refuse(f"{name} with groups in the activations alone")
    return scheme


def _compressed_inputs(name: str, kind: tuple[str, int], inputs: Mapping[str, Any]) -> Activations:
    if (inputs["type"], inputs["num_bits"]) != kind or kind[1] != 8:
        _refuse(name)
    if not inputs.get("symmetric", True):
        _refuse(f"{name} with zero points in the activations")
    span, is_static = inputs["strategy"], not inputs.get("dynamic")
    span = "block" if span == "group" and inputs.get("group_size") == SCALE_BLOCK else span
    if span not in (("tensor",) if is_static else ("tensor", "token", "block")):
        _refuse(f"{name} with the activations' scales by {span}")
    return Activations(span, is_static)


def _group(size: Any) -> int | None:
    if type(size) is not int or size == 0 or size < -1:
        raise ArgumentError(f"group_size must be a positive integer or -1, not {str(size)[:40]}")
    return None if size == -1 else size


def _refuse(scheme: str) -> NoReturn:
    raise ArgumentError(f"tilewright does not run {scheme}; it runs {RUNS}")
