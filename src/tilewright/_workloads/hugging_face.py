"""A Hugging Face `config.json` gives the products of its transformer."""

import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tilewright._core import sheets
from tilewright._core.errors import ArgumentError, naming
from tilewright._core.problem import Problem
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._models.schemes import Scheme, schemes_of
from tilewright._workloads import config_fields, model_layers
from tilewright._workloads.cases import LLAMA_TOKENS, Case
from tilewright._workloads.items import Item, Posed
from tilewright._workloads.names import parse_dtype
from tilewright._workloads.options import Options
from tilewright._workloads.weights import Weight
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._matmul import SPEC as MATMUL

logger = logging.getLogger("tilewright")

# Each of these becomes a Python object when the model is built.
COUNTED = re.compile(r"(num|n)_\w*(layers?|blocks|experts|labels)|\w+_layers|depth")
MAX_COUNT = 4096
MAX_TOKENS = 2**20
MAX_BYTES = 32 * 2**20
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_config(document: Any) -> bool:
    names = (*config_fields.HIDDEN, "text_config", "model_type", "architectures")
    return isinstance(document, dict) and any(name in document for name in names)


def is_hub_name(model: str) -> bool:
    return not os.path.exists(model) and bool(HUB_NAME.fullmatch(model)) and model[-5:] != ".json"


def path_of(model: str) -> Path:
    """The model is a config.json, its folder, or a name on the Hugging Face Hub."""
    path = _downloaded(model) if is_hub_name(model) else Path(model)
    return path / "config.json" if os.path.isdir(path) else path


def config_of(model: str) -> dict[str, Any]:
    path = path_of(model)
    with naming(path):
        text = sheets.read_text(path, MAX_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from None
    if not is_config(document):
        raise ArgumentError(f"{path} is not a model's config.json")
    return dict(document)


def fields_of(document: dict[str, Any]) -> dict[str, Any]:
    """A model of several kinds of input keeps those of its language model apart."""
    inner = document.get("text_config")
    return document | (inner if isinstance(inner, dict) else {})


def quantisation_of(fields: dict[str, Any]) -> Any:
    return fields.get("quantization_config") or fields.get("compression_config")


def weights_of(document: dict[str, Any]) -> list[Weight]:
    return _weights(document, fields_of(document), Options())[0]


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the library may be missing too
        cause = " ".join(str(error).split())[:200]
        raise ArgumentError(
            f"{name} is no file or folder, and the Hub did not give its config.json: {cause}"
        ) from None


def problems(document: dict[str, Any], options: Options) -> Iterator[Item]:
    fields = fields_of(document)
    stated = fields.get("dtype") or fields.get("torch_dtype")
    dtype = parse_dtype(options.dtype or str(stated or "bf16"))
    scheme = quantisation_of(fields)
    schemes, remarks = _schemes(scheme, dtype) if scheme else ([], [])
    has_buckets = options.max_tokens is not None
    counts = _counts_up_to(options) if has_buckets else token_counts(options.tokens)
    is_as_built = bool(schemes) or has_buckets
    options = replace(options, is_fused=False) if is_as_built else options
    weights, others = _weights(document, fields, options)
    if is_as_built:  # transformers joins only the experts' gate and up projections
        joined, _ = _weights(document, fields, replace(options, is_fused=True))
        # Weight-only layers are called apart eagerly, and together under the backend.
        adjoins = any(each.activations is None for each in schemes)
        weights = [w for w in weights if not w.experts]
        weights += [w for w in joined if w.experts or (adjoins and w not in weights)]
    quantised = [w for w in weights if schemes and w.label not in _left_whole(scheme)]
    plain, items = [w for w in weights if w not in quantised], list[Case | Posed]()
    for tokens in counts:
        for weight in _distinct(quantised):
            items += _quantised(weight, schemes, tokens, dtype)
        items += [_plain(weight, tokens, dtype, options.layout) for weight in _distinct(plain)]
    if has_buckets and not scheme:  # the backend folds nothing into a quantised layer
        from tilewright._workloads import traced_model  # imports Inductor

        fused, gaps = traced_model.problems(document, dtype, counts, _buckets(items))
        items, remarks = [*items, *fused], [*remarks, *sorted(gaps)]
    yield from _buckets(items) if has_buckets else items
    for remark in others + remarks:
        logger.warning(remark)


def _plain(weight: Weight, tokens: int, dtype: str, layout: str | None) -> Case | Posed:
    op, layout = "linear" if weight.has_bias else "mm", (layout or weight.layout).lower()
    case = Case(op, (tokens, weight.n, weight.k), dtype, layout, label=weight.label)
    return _grouped(case, weight.experts, weight.chosen) if weight.experts else case


def _counts_up_to(options: Options) -> list[int]:
    """No bucket is narrower than a doubling, so these meet them all, experts' included."""
    if options.tokens is not None or options.layout or options.tensor_parallel not in (None, 1):
        raise ArgumentError(
            "--max-tokens follows the model, and takes no --tokens, --layout or --tp"
        )
    if not 1 <= (most := options.max_tokens or 0) <= MAX_TOKENS:
        raise ArgumentError(f"--max-tokens must be from 1 to {MAX_TOKENS:,}, not {most}")
    return sorted({most, *(1 << doublings for doublings in range(most.bit_length()))})


def _buckets(items: list[Case | Posed]) -> list[Posed]:
    found: dict[Problem, Posed] = {}
    for item in items:
        bucket = item.problem().bucketed("m").canonical()
        op = item.op if isinstance(item, Posed) else MATMUL.name
        found.setdefault(bucket, Posed(op, bucket, item.label))
    return sorted(found.values(), key=lambda posed: posed.posed.rows or 0)


def _distinct(weights: list[Weight]) -> list[Weight]:
    """Weights that differ only in their labels become one, with all the labels."""
    labels: dict[Weight, dict[str, None]] = {}
    for weight in weights:
        labels.setdefault(weight._replace(label=""), {})[weight.label] = None
    return [weight._replace(label=", ".join(names)) for weight, names in labels.items()]


def _schemes(scheme: Any, dtype: str) -> tuple[list[Scheme], list[str]]:
    """If we run none of them, a remark says so."""
    try:
        return schemes_of(scheme), []
    except ArgumentError as error:
        return [], [
            f"{error}. The model's quantised layers are not tuned, only their {dtype} forms; to "
            "tune them, record the program with `tilewright run --record`"
        ]


def _left_whole(scheme: Any) -> set[str]:
    """These are the labels of the layers that a checkpoint does not quantise."""
    return {"router", "shared_expert_gate", *["head"] * (not scheme.get("lm_head"))}


def _quantised(weight: Weight, schemes: list[Scheme], tokens: int, dtype: str) -> Iterator[Posed]:
    from tilewright._workloads import quantised  # whose layers define an operator

    for scheme in schemes:
        yield from quantised.problems(
            weight, scheme, tokens, TORCH_DTYPES.get(dtype, torch.float32)
        )


def _weights(
    document: dict[str, Any], fields: dict[str, Any], options: Options
) -> tuple[list[Weight], list[str]]:
    """The weights come with what the user should know about them."""
    ranks = 1 if options.tensor_parallel is None else options.tensor_parallel
    if ranks < 1:
        raise ArgumentError(f"--tp must be positive, not {ranks}")
    _check_counts(document)
    try:
        return model_layers.read(document, ranks, options.is_fused)
    except model_layers.NotBuiltError as error:
        try:
            weights = list(config_fields.Model(fields, ranks, options.is_fused).weights())
        except ArgumentError as fault:
            raise ArgumentError(f"{fault}, and {error}") from None
        return weights, [f"these layers are a guess from the config's fields, as {error}"]


def _check_counts(config: dict[str, Any]) -> None:
    for part in (parts := [config]):
        for name, value in part.items():
            if isinstance(value, dict):
                parts.append(value)
            elif type(value) is int and value > MAX_COUNT and COUNTED.fullmatch(name):
                raise ArgumentError(f"{name[:40]} is over the limit of {MAX_COUNT:,}")


def token_counts(text: str | None) -> list[int]:
    words = re.split(r"[,\s]+", text.strip()) if text is not None else map(str, LLAMA_TOKENS)
    counts = [int(word) if re.fullmatch(r"[1-9][0-9]{0,8}", word) else 0 for word in words]
    if not all(counts):
        raise ArgumentError(f"--tokens looks like 1,16,2048, not {text!r}")
    return counts


def _grouped(case: Case, experts: int, chosen: int) -> Posed:
    (tokens, n, k), dense = case.sizes, case.problem()
    a, out = (Operand.dense(dense.a.dtype, (1, tokens * chosen, width)) for width in (k, n))
    b = Operand.dense(dense.a.dtype, (experts, k, n), column_major=case.layout[1] == "t")
    return Posed("grouped", Grouped(a, b, out, tf32=dense.tf32), case.label)
