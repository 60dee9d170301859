"""Lists the products of a transformer, from its config.json."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from tilewright._cases.cases import Case, token_counts
from tilewright._cases.names import parse_dtype
from tilewright._cases.options import Options
from tilewright._cases.posed import Posed
from tilewright._core.errors import ArgumentError
from tilewright._core.problem import Problem
from tilewright._gpu.probe import find_card
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._models import skeleton
from tilewright._models.config_file import fields_of
from tilewright._models.guessed import GuessedModel
from tilewright._models.methods import read_quantisation
from tilewright._models.weights import Loading, Weight, read_weights
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._matmul import SPEC as MATMUL

logger = logging.getLogger("tilewright")

MAX_TOKENS = 2**20


def problems(document: dict[str, Any], options: Options) -> Iterator[Case | Posed]:
    """Yield the problems of each layer and token count, and warn of what is left out."""
    fields = fields_of(document)
    stated = fields.get("dtype") or fields.get("torch_dtype")
    dtype = parse_dtype(options.dtype or str(stated or "bf16"))
    quantisation, doubts = _runnable_quantisation(document, dtype)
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
        from tilewright._serving import traced_model  # imports Inductor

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
    """List token counts that meet every bucket, as none is narrower than a doubling."""
    if options.tokens is not None or options.layout or options.tensor_parallel not in (None, 1):
        raise ArgumentError(
            "--max-tokens follows the model, and takes no --tokens, --layout or --tp"
        )
    most = options.max_tokens or 0
    if not 1 <= most <= MAX_TOKENS:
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
    """Merge the weights that differ only in their labels."""
    labels: dict[Weight, dict[str, None]] = {}
    for weight in weights:
        labels.setdefault(weight._replace(label=""), {})[weight.label] = None
    return [weight._replace(label=", ".join(names)) for weight, names in labels.items()]


def _runnable_quantisation(document: dict[str, Any], dtype: str) -> tuple[Any, list[str]]:
    """Read the quantisation. If `from_pretrained` would refuse it, give None and a remark."""
    try:
        quantisation = read_quantisation(document)
        if quantisation:
            quantisation.check_that_it_runs()
    except ArgumentError as error:
        return None, [
            f"{error}. The model's quantised layers are not tuned, only their {dtype} forms; to "
            "tune them, record the program with `tilewright run --record`"
        ]
    return quantisation, []


def _quantised(weight: Weight, tokens: int, dtype: str) -> Iterator[Posed]:
    from tilewright._serving import quantised  # whose layers define an operator

    return quantised.problems(weight, tokens, TORCH_DTYPES.get(dtype, torch.float32))


def _weights(
    document: dict[str, Any], options: Options, loading: Loading, is_as_built: bool
) -> tuple[list[Weight], list[str]]:
    """List the weights to tune, with what the user should know about them."""
    ranks = 1 if options.tensor_parallel is None else options.tensor_parallel
    if ranks < 1:
        raise ArgumentError(f"--tp must be positive, not {ranks}")
    model, remarks = _model(document)
    weights, gaps = read_weights(model, ranks, options.is_fused and not is_as_built, loading)
    if is_as_built:  # transformers joins only the experts' gate and up projections
        weights = [weight for weight in weights if not weight.experts]
        for weight in read_weights(model, ranks, True, loading)[0]:
            # Weight-only layers are called apart eagerly, and together under the backend.
            adjoins = weight.scheme is not None and weight.scheme.activations is None
            if weight.experts or (adjoins and weight not in weights):
                weights.append(weight)
    return weights, remarks + gaps


def _model(document: dict[str, Any]) -> tuple[Any, list[str]]:
    try:
        return skeleton.build(document)
    except skeleton.NotBuiltError as error:
        cause = str(error)
    try:
        model = GuessedModel(fields_of(document))
    except ArgumentError as fault:
        raise ArgumentError(f"{fault}, and {cause}") from None
    return model, [f"these layers are a guess from the config's fields, as {cause}"]


def _grouped(case: Case, experts: int, chosen: int) -> Posed:
    (tokens, n, k), dense = case.sizes, case.problem()
    a, out = (Operand.dense(dense.a.dtype, (1, tokens * chosen, width)) for width in (k, n))
    b = Operand.dense(dense.a.dtype, (experts, k, n), column_major=case.layout[1] == "t")
    grouped = Grouped(a, b, out, tf32=dense.tf32, batch_invariant=dense.batch_invariant)
    return Posed("grouped", grouped, case.label)
