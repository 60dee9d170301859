"""A Hugging Face `config.json` gives the products of its transformer."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright._core import sheets
from tilewright._core.errors import ArgumentError, naming
from tilewright._core.problem import Problem
from tilewright._gpu.probe import find_card
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._models.methods import MODELOPT_FILE, from_modelopt_file, read_quantisation
from tilewright._workloads import config_fields, model_layers
from tilewright._workloads.cases import LLAMA_TOKENS, Case
from tilewright._workloads.items import Item, Posed
from tilewright._workloads.names import parse_dtype
from tilewright._workloads.options import Options
from tilewright._workloads.weights import Loading, Weight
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
    if not is_config(document := _json(path)):
        raise ArgumentError(f"{path} is not a model's config.json")
    return completed(document, path)


def completed(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Add the quantisation that NVIDIA's releases keep in a file beside the config."""
    beside = path.with_name(MODELOPT_FILE)
    if fields_of(document).get("quantization_config") or not beside.is_file():
        return document
    return document | {"quantization_config": from_modelopt_file(_json(beside))}


def fields_of(document: dict[str, Any]) -> dict[str, Any]:
    """A model of several kinds of input keeps those of its language model apart."""
    inner = document.get("text_config")
    stated = {k: v for k, v in inner.items() if v is not None} if isinstance(inner, dict) else {}
    return document | stated


def built(document: dict[str, Any]) -> tuple[Any, list[str]]:
    """Build the model as `model_layers.build` does, unless it is over the limits."""
    _check_counts(document)
    return model_layers.build(document)


def _json(path: Path) -> Any:
    with naming(path):
        text = sheets.read_text(path, MAX_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from None


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download

        path = Path(hf_hub_download(name, "config.json"))
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, MODELOPT_FILE)  # which lands beside it
        return path
    except Exception as error:  # the library may be missing too
        cause = " ".join(str(error).split())[:200]
        raise ArgumentError(
            f"{name} is no file or folder, and the Hub did not give its config.json: {cause}"
        ) from None


def problems(document: dict[str, Any], options: Options) -> Iterator[Item]:
    fields = fields_of(document)
    stated = fields.get("dtype") or fields.get("torch_dtype")
    dtype = parse_dtype(options.dtype or str(stated or "bf16"))
    quantisation, doubts = _runnable_quantisation(fields, dtype)
    has_buckets = options.max_tokens is not None
    counts = _counts_up_to(options) if has_buckets else token_counts(options.tokens)
    loading = Loading(quantisation, dtype, find_card(options.card)[0])
    weights, remarks = _weights(document, options, loading, bool(quantisation) or has_buckets)
    remarks += doubts
    items: list[Case | Posed] = []
    for tokens in counts:
        for weight in _distinct(weights):
            if weight.scheme:
                items += _quantised(weight, tokens, dtype)
            else:
                items.append(_plain(weight, tokens, dtype, options.layout))
    # The backend folds nothing into a quantised layer.
    if has_buckets and not (quantisation or doubts):
        from tilewright._workloads import traced_model  # imports Inductor

        fused, gaps = traced_model.problems(document, dtype, counts, _buckets(items))
        items, remarks = [*items, *fused], [*remarks, *sorted(gaps)]
    yield from _buckets(items) if has_buckets else items
    for remark in remarks:
        logger.warning(remark)


def _plain(weight: Weight, tokens: int, dtype: str, layout: str | None) -> Case | Posed:
    op, layout = "linear" if weight.has_bias else "mm", (layout or weight.layout).lower()
    dtype = "fp32" if weight.is_fp32 else dtype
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


def _runnable_quantisation(fields: dict[str, Any], dtype: str) -> tuple[Any, list[str]]:
    """If `from_pretrained` would refuse it, the result is None, and a remark says so."""
    try:
        if quantisation := read_quantisation(fields):
            quantisation.check_that_it_runs()
    except ArgumentError as error:
        return None, [
            f"{error}. The model's quantised layers are not tuned, only their {dtype} forms; to "
            "tune them, record the program with `tilewright run --record`"
        ]
    return quantisation, []


def _quantised(weight: Weight, tokens: int, dtype: str) -> Iterator[Posed]:
    from tilewright._workloads import quantised  # whose layers define an operator

    return quantised.problems(weight, tokens, TORCH_DTYPES.get(dtype, torch.float32))


def _weights(
    document: dict[str, Any], options: Options, loading: Loading, is_as_built: bool
) -> tuple[list[Weight], list[str]]:
    """List the weights to tune, with what the user should know about them."""
    ranks = 1 if options.tensor_parallel is None else options.tensor_parallel
    if ranks < 1:
        raise ArgumentError(f"--tp must be positive, not {ranks}")
    read: Callable[[bool], tuple[list[Weight], list[str]]]
    try:
        model, remarks = built(document)
        read = partial(model_layers.read, model, ranks, loading=loading)
    except model_layers.NotBuiltError as error:
        remarks = [f"these layers are a guess from the config's fields, as {error}"]
        read = partial(_guessed, fields_of(document), ranks, loading, str(error))
    weights, gaps = read(options.is_fused and not is_as_built)
    if is_as_built:  # transformers joins only the experts' gate and up projections
        weights = [weight for weight in weights if not weight.experts]
        for weight in read(True)[0]:
            # Weight-only layers are called apart eagerly, and together under the backend.
            adjoins = weight.scheme is not None and weight.scheme.activations is None
            if weight.experts or (adjoins and weight not in weights):
                weights.append(weight)
    return weights, remarks + gaps


def _guessed(
    fields: dict[str, Any], ranks: int, loading: Loading, cause: str, is_fused: bool
) -> tuple[list[Weight], list[str]]:
    """With no layers' names to go by, all but the head and the router take the general scheme."""
    try:
        weights = list(config_fields.Model(fields, ranks, is_fused).weights())
    except ArgumentError as fault:
        raise ArgumentError(f"{fault}, and {cause}") from None
    scheme = loading.quantisation.scheme_for((), ["Linear"]) if loading.quantisation else None
    return [w if w.label in ("head", "router") else w._replace(scheme=scheme) for w in weights], []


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
