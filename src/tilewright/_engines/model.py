"""Works out one rank's experts from a model's config.json, and from what the engine decides."""

from types import SimpleNamespace
from typing import Any

from tilewright._cases.names import parse_dtype
from tilewright._core.errors import ArgumentError
from tilewright._engines import decisions
from tilewright._engines.engines import folder_of
from tilewright._engines.excerpt import MISREAD
from tilewright._engines.experts import DTYPES, Experts
from tilewright._gpu.probe import find_card
from tilewright._models import skeleton
from tilewright._models.config_file import fields_of
from tilewright._models.methods import read_quantisation
from tilewright._models.schemes import Quantisation, Scheme
from tilewright._models.weights import Loading, Weight, read_weights, share

ALIASES = {"fp8_w8a8": "fp8", "block_fp8": "fp8_block"}
USUAL_BLOCK = (128, 128)
AS_IF = "only 16-bit and fp8 experts can be tuned; --dtype tunes the model as if it had those"

Block = tuple[int, int]


def experts_of(
    document: dict[str, Any],
    engine: str,
    tp: int | None = None,
    ep: int = 1,
    dtype: str | None = None,
    fuses_shared: bool | None = None,
) -> Experts:
    """`document` is a model's config.json. `tp` counts all ranks, as the engines' own flags do."""
    tp = ep if tp is None else tp
    slices, asked = _slices(engine, tp, ep), _parsed(dtype)
    fields, model = fields_of(document), _built(document)
    weights = read_weights(model, 1, True, Loading(_quantisation(document, asked)))[0]
    up, down = _projections(weights)
    dtype, block = _precision(fields, down.scheme, asked)
    if down.experts % ep:
        raise ArgumentError(f"--ep {ep} does not divide the number of experts, {down.experts}")
    width = share(down.k, slices, "experts' intermediate size")
    if block and (width % block[0] or width % block[1]):
        block = _block_that_fits(engine, down, block, width, slices)
    shared = 0
    if engine == "sglang" and fuses_shared is not False and _has_shared(fields, weights):
        stand_in = _quantisation_for_sglang(dtype, weights, down)
        shared = 1 if fuses_shared else _fused_by_sglang(document, model, stand_in, tp, ep)
    if fuses_shared and not shared:
        raise ArgumentError("--fuse-shared is for SGLang, and a model with a shared expert")
    count, total = down.experts // ep + shared, down.experts + shared
    chosen, up_width = down.chosen + shared, up.n // slices
    return Experts(engine, count, total, chosen, down.n, up_width, width, dtype, block, shared)


def _slices(engine: str, tp: int, ep: int) -> int:
    """Each expert is cut into this many slices."""
    if min(tp, ep) < 1:
        raise ArgumentError(f"--tp and --ep must be positive, not {min(tp, ep)}")
    if engine == "vllm" and ep > 1:
        if ep % tp:
            raise ArgumentError(
                f"vLLM spreads the experts over every rank, so --tp {tp} must divide --ep {ep}"
            )
        return 1
    if tp % ep:
        raise ArgumentError(f"SGLang needs --ep {ep} to divide --tp {tp}")
    return tp // ep


def _parsed(asked: str | None) -> str:
    name = parse_dtype(asked or "auto")
    if (name := ALIASES.get(name, name)) not in (*DTYPES, "auto"):
        raise ArgumentError(f"--dtype must be one of {', '.join(DTYPES)}, not {asked!r}")
    return name


def _built(document: dict[str, Any]) -> Any:
    """A guess from the config's fields will not do: a wrong size would name a file of no use."""
    try:
        return skeleton.build(document)[0]
    except skeleton.NotBuiltError as error:
        raise ArgumentError(f"the sizes of the model's experts are not known, as {error}") from None


def _quantisation(document: dict[str, Any], asked: str) -> Quantisation | None:
    try:
        return read_quantisation(document)
    except ArgumentError as error:
        if asked == "auto":
            raise ArgumentError(f"{str(error).partition('; it runs')[0]}; {AS_IF}") from None
        return None


def _projections(weights: list[Weight]) -> tuple[Weight, Weight]:
    routed = {weight for weight in weights if weight.experts}
    ups, downs = ([w for w in routed if w.label == f"experts {role}"] for role in ("up", "down"))
    if not routed:
        raise ArgumentError("the model has no mixture of experts")
    if len({weight.scheme for weight in routed}) > 1:
        kinds = sorted({_name_of(weight.scheme) for weight in routed})
        raise ArgumentError(f"the model's experts are of several kinds: {'; '.join(kinds)}")
    if len(ups) != 1 or len(downs) != 1:
        raise ArgumentError("the model's experts are not all one up and one down projection")
    if downs[0].chosen > downs[0].experts:
        raise ArgumentError(
            f"a token cannot choose {downs[0].chosen} of {downs[0].experts} experts"
        )
    return ups[0], downs[0]


def _precision(
    fields: dict[str, Any], scheme: Scheme | None, asked: str
) -> tuple[str, Block | None]:
    """`scheme` is the routed experts' own, which need not be that of the other layers."""
    is_fp8 = scheme and scheme.is_float and scheme.bits == 8 and scheme.activations
    own = scheme and is_fp8 and {"tensor": "fp8"}.get(scheme.span, f"fp8_{scheme.span}")
    block = (scheme.block_rows or 0, scheme.group or 0) if scheme and own == "fp8_block" else None
    if block and any(side < 64 or side & (side - 1) for side in block):
        raise ArgumentError(f"an fp8 block must be two powers of two from 64, not {list(block)}")
    if asked in ("auto", "fp8") and own in DTYPES:
        return str(own), block
    if asked != "auto":
        return asked, (block or USUAL_BLOCK) if asked == "fp8_block" else None
    if scheme:
        found = f"quantised by {scheme.format!r}, as {_name_of(scheme)}"
        raise ArgumentError(f"the model's experts are {found}; {AS_IF}")
    stated = parse_dtype(str(fields.get("dtype") or fields.get("torch_dtype")))
    return "fp16" if stated == "fp16" else "bf16", None


def _name_of(scheme: Scheme | None) -> str:
    return "16-bit" if scheme is None else scheme.obstacle or str(scheme)


def _block_that_fits(engine: str, down: Weight, block: Block, width: int, slices: int) -> Block:
    """A rank's width is no multiple of the fp8 blocks."""
    if engine == "vllm" and (down.scheme is None or down.scheme.format == "fp8"):
        card = find_card(None)[0]
        if refined := decisions.refined_block(
            folder_of(engine), block, width, down.n, slices, card
        ):
            return refined
    if slices > 1:
        raise ArgumentError(
            f"--tp leaves each rank a width of {width}, which splits the fp8 blocks of {block}; "
            "use --ep, as this engine must"
        )
    return block


def _has_shared(fields: dict[str, Any], weights: list[Weight]) -> bool:
    stated = any(value for name, value in fields.items() if "shared_expert" in name)
    return stated or any(weight.label.startswith("shared") for weight in weights)


def _quantisation_for_sglang(dtype: str, weights: list[Weight], down: Weight) -> Any:
    """Stand in for SGLang's object, whose questions are about the config that we have read."""
    if not dtype.startswith("fp8"):
        return None
    is_compressed = down.scheme is not None and down.scheme.format == "compressed-tensors"
    shared = {weight.scheme for weight in weights if weight.label in ("shared up", "shared down")}
    return SimpleNamespace(
        get_name=lambda: "compressed_tensors" if is_compressed else "fp8",
        can_fuse_shared_expert=lambda: not is_compressed or shared <= {down.scheme},
    )


def _fused_by_sglang(
    document: dict[str, Any], model: Any, quantisation: Any, tp: int, ep: int
) -> int:
    defaults = model.config.get_text_config().to_dict()
    config = {**defaults, **document}
    if isinstance(document.get("text_config"), dict):
        config = document | {"text_config": defaults | document["text_config"]}
    config["architectures"] = config.get("architectures") or [type(model).__name__]
    folder, card = folder_of("sglang"), find_card(None)[0]
    try:
        return decisions.fused_shared_experts(folder, card, config, quantisation, tp, ep)
    except (*MISREAD, KeyError) as error:
        raise ArgumentError(
            f"this SGLang cannot be asked whether it fuses the model's shared expert ({error}). "
            "Give --fuse-shared if the file that its log asks for has an E of one more than the "
            "routed experts, and otherwise --no-fuse-shared"
        ) from error
