"""Reads a model's `quantization_config`, in the dialect of each quantisation method.

Every field is either read or known to change nothing. Any other is refused by name.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._models.schemes import REGEX, Activations, Quantisation, Scheme, refuse
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

MODELOPT_FILE = "hf_quant_config.json"  # NVIDIA's releases have their scheme here alone
EVERY_LAYER = "Linear"
ROUTED_EXPERTS = REGEX + r".*\.experts(\.|$)"
E4M3 = ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3")
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")

# These say how the weights were calibrated, or which of a library's kernels is to run them.
GPTQ_HISTORY = """
    act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset disable_exllama do_fuse enable_minmax_tuning
    enable_quanted_input exllama_config fuse_max_seq_len gradient_accumulate_steps hyb_act iters
    low_gpu_mem_usage lr max_input_length meta method minmax_lr model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_to_fuse mse nsamples
    pack_impl pad_token_id provider scale_dtype seqlen static_groups to_quant_block_names tokenizer
    true_sequential use_cuda_fp16 use_exllama
"""
COMPRESSED_HISTORY = "global_compression_ratio quantization_status version"
OBSERVER_HISTORY = "observer observer_kwargs scale_dtype zp_dtype"

_REQUIRED: Any = object()


class Fields:
    """The fields of one JSON object, each of which is taken once, with its type checked."""

    def __init__(self, given: Any, place: str) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{place} must be an object, not {_short(given)}")
        self._left, self._place = dict(given), place

    def take(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Remove a field and return it. Null counts as absent."""
        value = self._left.pop(name, None)
        if value is None and default is _REQUIRED:
            raise ArgumentError(f"{self._place} has no `{name}`")
        if value is None:
            return default
        value = list(value) if isinstance(value, tuple) else value
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            wanted = f"must be of type {kind.__name__}, not {_short(value)}"
            raise ArgumentError(f"`{name}` in {self._place} {wanted}")
        return value

    def word(self, *synonyms: str, default: Any = _REQUIRED) -> Any:
        """Take a word in lower case. Where it stands under several names, they must agree."""
        given = (self.take(name, str, None) for name in synonyms)
        words = {word.lower().rpartition(".")[2] for word in given if word is not None}
        if len(words) > 1:
            stated = " and ".join(map(_short, sorted(words)))
            refuse(f"{self._place} whose `{synonyms[0]}` is both {stated}")
        return words.pop() if words else self.take(synonyms[0], str, default)

    def names(self, *synonyms: str) -> list[str]:
        found = [item for name in synonyms for item in self.take(name, list, [])]
        if not all(isinstance(item, str) for item in found):
            raise ArgumentError(f"`{synonyms[0]}` in {self._place} must be a list of names")
        return found

    def is_on(self, name: str) -> bool:
        return not _is_off(self._left.pop(name, None))

    def finish(self, harmless: str = "") -> None:
        """Refuse what has not been taken, unless it is `harmless` or switched off."""
        for name, value in self._left.items():
            if name not in harmless.split() and not _is_off(value):
                refuse(f"{self._place} with `{str(name)[:40]}`: {_short(value)}")


def stated_quantisation(config: Mapping[str, Any]) -> Any:
    """Give a config's `quantization_config` as it is written, or None if it has none."""
    return _field(config, "quantization_config") or _field(config, "compression_config")


def read_quantisation(config: Mapping[str, Any]) -> Quantisation | None:
    """Read the quantisation of a model, given its config.json.

    What is understood but cannot be run is returned, with its obstacle. The rest raises.
    """
    given = stated_quantisation(config)
    if not given:
        return None
    fields = Fields(given, "the quantization_config")
    if fields.is_on("load_in_4bit") or fields.is_on("load_in_8bit"):
        refuse("the quantisation method 'bitsandbytes'")
    method = fields.word("quant_method", default="modelopt" if "quant_algo" in given else _REQUIRED)
    if method not in READERS:
        refuse(f"the quantisation method {_short(method)}")
    found = READERS[method](fields)
    return _with_expert_type(found, _field(config, "expert_dtype"))


def from_modelopt_file(document: Any) -> dict[str, Any]:
    """Turn the contents of MODELOPT_FILE into a `quantization_config`."""
    fields = Fields(document, MODELOPT_FILE)
    return {"quant_method": "modelopt", **fields.take("quantization", dict, document)}


def _field(config: Mapping[str, Any], name: str) -> Any:
    """Read a field of a config, or else of its language model's."""
    inner = config.get("text_config")
    return config.get(name) or (inner.get(name) if isinstance(inner, Mapping) else None)


def _awq(fields: Fields) -> Quantisation:
    packing = fields.word("version", "format", "checkpoint_format", default="gemm")
    if fields.word("backend", default="") == "llm-awq":
        packing = "llm-awq"
    if packing != "gemm":
        refuse(f"AWQ packed for {_short(packing)}")
    fields.take("zero_point", bool, True)  # the tensors hold zero points either way
    scheme = _packed_scheme(fields, "awq", fields.take("bits", int, 4))
    if scheme.bits != 4:
        refuse(f"{scheme.bits}-bit AWQ")
    return _of_packed_layers(fields, "AWQ", replace(scheme, is_symmetric=False))


def _gptq(fields: Fields) -> Quantisation:
    packing = fields.word("checkpoint_format", "format", default="gptq")
    if fields.is_on("is_marlin_format"):
        packing = "marlin"
    if packing not in ("gptq", "gptq_v2"):
        refuse(f"GPTQ packed for {_short(packing)}")
    fields.word("backend", default="")
    scheme = _packed_scheme(fields, packing, fields.take("bits", int))
    if scheme.bits not in (4, 8):
        refuse(f"{scheme.bits}-bit GPTQ")
    return _of_packed_layers(fields, "GPTQ", scheme)


def _packed_scheme(fields: Fields, packing: str, bits: int) -> Scheme:
    group = _group(fields.take("group_size", int, 128))
    return Scheme(
        packing,
        bits,
        "group" if group else "channel",
        group=group,
        is_symmetric=fields.take("sym", bool, True),
        has_activation_order=fields.take("desc_act", bool, False),
        is_packed=True,
    )


def _of_packed_layers(fields: Fields, method: str, scheme: Scheme) -> Quantisation:
    """Read the fields that AWQ and GPTQ share, as GPTQModel writes both."""
    for name, usual in (("pack_dtype", "int32"), ("data_type", "int")):
        if (word := fields.word(name, default=usual)) != usual:
            refuse(f"{method} whose `{name}` is {_short(word)}")
    excluded = _parts_of_names(fields.names("modules_to_not_convert"))
    for rule, changes in fields.take("dynamic", dict, {}).items():
        if rule.startswith("-:"):
            excluded.append(REGEX + rule.removeprefix("-:"))
        elif not _is_off(changes):
            refuse(f"{method} whose settings change from layer to layer (`dynamic`)")
    stages = fields.take("modules_in_block_to_quantize", list, [])
    chosen = [str(name) for stage in stages if isinstance(stage, list) for name in stage]
    targets = dict.fromkeys(_parts_of_names(chosen) or [EVERY_LAYER], scheme)
    quantises_head = fields.take("lm_head", bool, False)
    fields.finish(GPTQ_HISTORY)
    return Quantisation(targets, _checked(excluded), quantises_head)


def _fp8(fields: Fields) -> Quantisation:
    if fields.is_on("weight_scale_semantics"):
        refuse("GPTQModel's fp8, whose scales divide (`weight_scale_semantics`)")
    if (kind := fields.word("fmt", default="e4m3")) not in E4M3:
        refuse(f"fp8 of the format {_short(kind)}")
    if (timing := fields.word("activation_scheme", default="dynamic")) not in ("dynamic", "static"):
        refuse(f"fp8 whose `activation_scheme` is {_short(timing)}")
    if (scale_type := fields.word("scale_fmt", default="float")) not in ("float", "ue8m0"):
        refuse(f"fp8 whose `scale_fmt` is {_short(scale_type)}")
    block = fields.take("weight_block_size", list, None)
    span = "tensor" if timing == "static" else "block" if block else "token"
    activations = Activations(span, timing == "static", scale_type == "ue8m0")
    scheme = Scheme("fp8", 8, "tensor", is_float=True, activations=activations)
    if block:
        scheme = _in_blocks(scheme, block, "fp8")
    found = Quantisation(
        {EVERY_LAYER: scheme},
        tuple(_parts_of_names(fields.names("modules_to_not_convert", "ignored_layers"))),
        obstacle="fp8 with a `kv_cache_scheme`" if fields.is_on("kv_cache_scheme") else None,
    )
    found = _with_expert_type(found, fields.take("expert_dtype", str, None))
    fields.finish("dequantize modules_to_convert")  # the tensors show what is quantised
    return found


def _modelopt(fields: Fields) -> Quantisation:
    def scheme_of(algorithm: str) -> Scheme:
        if algorithm.upper() == "FP8":
            return Scheme("fp8", 8, "tensor", True, activations=Activations("tensor", True))
        return Scheme("modelopt", 0, "tensor", obstacle=f"ModelOpt's {_short(algorithm)}")

    algorithm = fields.take("quant_algo", str)
    targets = {EVERY_LAYER: scheme_of(algorithm)}
    if algorithm == "MIXED_PRECISION":
        layers = fields.take("quantized_layers", dict).items()
        targets = {n: scheme_of(Fields(how, n).take("quant_algo", str)) for n, how in layers}
    has_cache = [fields.is_on(name) for name in ("kv_cache_quant_algo", "kv_cache_scheme")]
    found = Quantisation(
        targets,
        tuple(_parts_of_names(fields.names("exclude_modules", "ignore"))),
        obstacle="ModelOpt's checkpoints with a quantised KV cache" if any(has_cache) else None,
    )
    fields.finish("config_groups group_size producer")  # which restate the algorithm
    return found


def _compressed(fields: Fields) -> Quantisation:
    obstacle = None
    for extra in ("kv_cache_scheme", "transform_config"):
        if fields.is_on(extra):
            obstacle = f"compressed-tensors with a `{extra}`"
    if (sparsity := fields.take("sparsity_config", dict, {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors with the sparse format {_short(sparsity)}")
    usual_packing = fields.word("format", default=None)
    targets: dict[str, Scheme] = {}
    for name, given in fields.take("config_groups", dict).items():
        group = Fields(given, f"the config group {_short(name)}")
        packing = group.word("format", default=usual_packing)
        if packing in ("int-quantized", "float-quantized") and "input_activations" not in given:
            raise ArgumentError(f"the config group {_short(name)} has no `input_activations`")
        scheme = _compressed_group(group, packing)
        if packing not in COMPRESSED_FORMATS:
            scheme = replace(scheme, obstacle=f"{scheme} in the format {_short(packing)}")
        targets |= dict.fromkeys(_checked(group.names("targets") or [EVERY_LAYER]), scheme)
        group.finish()
    if not targets:
        raise ArgumentError("the quantization_config has no `config_groups`")
    excluded = _checked(fields.names("ignore"))
    fields.finish(COMPRESSED_HISTORY)
    return Quantisation(targets, excluded, quantises_head=True, obstacle=obstacle)


def _compressed_group(group: Fields, packing: str | None) -> Scheme:
    weights = Fields(group.take("weights", dict), "the weights' scheme")
    inputs = group.take("input_activations", dict, None)
    has_outputs = group.is_on("output_activations")
    kind, bits = weights.word("type"), weights.take("num_bits", int)
    name = f"compressed-tensors' {kind[:20]} W{bits}A{inputs.get('num_bits') if inputs else 16}"
    span, size = weights.word("strategy"), _group(weights.take("group_size", int, -1))
    scheme = Scheme(
        "compressed-tensors",
        bits,
        span,
        is_float=kind == "float",
        group=size,
        is_symmetric=weights.take("symmetric", bool, True),
        has_activation_order=weights.take("actorder", object, None) in (True, "group", "dynamic"),
        is_packed=packing == "pack-quantized",
    )
    if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        return replace(scheme, obstacle=name)
    if span not in ("tensor", "channel", "group", "block") or (span == "group") != bool(size):
        return replace(scheme, obstacle=f"{name} with scales by {span[:20]}, in groups of {size}")
    if has_outputs:
        return replace(scheme, obstacle=f"{name} with quantised outputs")
    if span == "block":
        scheme = _in_blocks(scheme, weights.take("block_structure", list), name)
    weights.finish(OBSERVER_HISTORY)
    if inputs is None:
        return scheme
    return _with_inputs(scheme, Fields(inputs, "the activations' scheme"), name)


def _with_inputs(scheme: Scheme, inputs: Fields, name: str) -> Scheme:
    kind = (inputs.word("type"), inputs.take("num_bits", int))
    span = inputs.word("strategy", default="no stated strategy")
    is_static = not inputs.take("dynamic", bool, False)
    if span == "group" and inputs.take("group_size", int, None) == SCALE_BLOCK:
        span = "block"
    if kind != ("float" if scheme.is_float else "int", 8) or scheme.bits != 8:
        return replace(scheme, obstacle=name)
    scheme, obstacle = replace(scheme, activations=Activations(span, is_static)), None
    if not inputs.take("symmetric", bool, True):
        obstacle = "with zero points in the activations"
    elif span not in (("tensor",) if is_static else ("tensor", "token", "block")):
        obstacle = f"with the activations' scales by {span[:20]}"
    elif (scheme.group and not (scheme.by_block and scheme.is_float)) or not scheme.is_symmetric:
        obstacle = "whose weights have groups or zero points"
    elif span == "block" and not scheme.by_block:
        obstacle = "with groups in the activations alone"
    if obstacle:
        return replace(scheme, obstacle=f"{name} {obstacle}")
    inputs.finish(OBSERVER_HISTORY)
    return scheme


def _in_blocks(scheme: Scheme, block: list[Any], name: str) -> Scheme:
    if len(block) != 2 or any(type(side) is not int or side < 1 for side in block):
        raise ArgumentError(f"a block's size must be two positive integers, not {_short(block)}")
    obstacle = None if block == [SCALE_BLOCK] * 2 else f"{name} in blocks of {block}"
    return replace(scheme, span="block", block_rows=block[0], group=block[1], obstacle=obstacle)


def _with_expert_type(found: Quantisation, kind: Any) -> Quantisation:
    """DeepSeek-V4 states its routed experts' type apart from the other layers'."""
    if kind in (None, "fp8"):
        return found
    experts = Scheme("fp8", 0, "group", obstacle=f"experts of the type {_short(kind)}")
    return replace(found, targets={**found.targets, ROUTED_EXPERTS: experts})


def _parts_of_names(parts: Iterable[str]) -> list[str]:
    """Make targets of entries that stand for whole words anywhere in a name, with wildcards."""
    patterns = (re.escape(part).replace(r"\.\*", r"\*").replace(r"\*", ".*") for part in parts)
    return [rf"{REGEX}(.*\.)?{pattern}(\.|$)" for pattern in patterns]


def _checked(targets: list[str]) -> tuple[str, ...]:
    for pattern in (target.removeprefix(REGEX) for target in targets if target.startswith(REGEX)):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ArgumentError(f"{_short(pattern)} is no regular expression: {error}") from None
    return tuple(targets)


def _group(size: int) -> int | None:
    if size == 0 or size < -1:
        raise ArgumentError(f"group_size must be a positive integer or -1, not {size}")
    return None if size == -1 else size


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {}, ())


def _short(value: Any) -> str:
    return repr(value)[:60]


READERS: dict[str, Callable[[Fields], Quantisation]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
}
