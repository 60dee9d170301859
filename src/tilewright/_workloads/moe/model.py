"""A model's config.json, and how the engine splits the model, give one rank's experts."""

from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._workloads import hugging_face
from tilewright._workloads.moe.experts import DTYPES, Experts
from tilewright._workloads.names import parse_dtype
from tilewright._workloads.weights import Weight, share

ALIASES = {"fp8_w8a8": "fp8", "block_fp8": "fp8_block"}
USUAL_BLOCK = (128, 128)


def experts_of(
    document: dict[str, Any],
    engine: str,
    tp: int | None = None,
    ep: int = 1,
    dtype: str | None = None,
    fuses_shared: bool | None = None,
) -> Experts:
    """`document` is a model's config.json. `tp` counts all ranks, as the engines' own flags do."""
    slices = _slices(engine, ep if tp is None else tp, ep)
    fields = hugging_face.fields_of(document)
    dtype, block = _precision(fields, dtype)
    up, down = _projections(document)
    if down.experts % ep:
        raise ArgumentError(f"--ep {ep} does not divide the number of experts, {down.experts}")
    width = share(down.k, slices, "experts' intermediate size")
    if block and slices > 1 and (width % block[0] or width % block[1]):
        raise ArgumentError(
            f"--tp leaves each rank a width of {width}, which splits the fp8 blocks of {block}; "
            "use --ep, as the engine must"
        )
    may_fuse = engine == "sglang" and ep == 1 and fields.get("n_shared_experts") == 1
    if fuses_shared and not may_fuse:
        raise ArgumentError("--fuse-shared is for SGLang without --ep, and one shared expert")
    if fuses_shared is None:  # as SGLang decides
        fuses_shared = fields.get("model_type") == "deepseek_v3" and down.experts == 256
    shared = int(may_fuse and fuses_shared)
    counts = (count + shared for count in (down.experts // ep, down.experts, down.chosen))
    count, total, chosen = counts
    up_width = up.n // slices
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


def _projections(document: dict[str, Any]) -> tuple[Weight, Weight]:
    weights = {w for w in hugging_face.weights_of(document) if w.experts}
    ups, downs = ([w for w in weights if w.label == f"experts {role}"] for role in ("up", "down"))
    if not weights:
        raise ArgumentError("the model has no mixture of experts")
    if len(ups) != 1 or len(downs) != 1:
        raise ArgumentError("the model's experts are not all one up and one down projection")
    if downs[0].chosen > downs[0].experts:
        raise ArgumentError(
            f"a token cannot choose {downs[0].chosen} of {downs[0].experts} experts"
        )
    return ups[0], downs[0]


def _precision(fields: dict[str, Any], asked: str | None) -> tuple[str, tuple[int, int] | None]:
    scheme = hugging_face.quantisation_of(fields)
    name = parse_dtype(asked or "auto")
    if (name := ALIASES.get(name, name)) not in (*DTYPES, "auto"):
        raise ArgumentError(f"--dtype must be one of {', '.join(DTYPES)}, not {asked!r}")
    own, block = _fp8_of(scheme) if isinstance(scheme, dict) else (None, None)
    if name == "auto" and scheme and not own:
        method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
        raise ArgumentError(
            f"the model is quantised by {str(method)[:40]!r}, and only 16-bit and fp8 experts can "
            "be tuned; --dtype tunes the model as if it were one of those"
        )
    if name in ("auto", "fp8") and own:
        return own, block
    if name == "auto":
        stated = parse_dtype(str(fields.get("dtype") or fields.get("torch_dtype")))
        return "fp16" if stated == "fp16" else "bf16", None
    return name, (block or USUAL_BLOCK) if name == "fp8_block" else None


def _fp8_of(scheme: dict[str, Any]) -> tuple[str | None, tuple[int, int] | None]:
    """This reads the scheme of fp8 checkpoints, and that of compressed-tensors."""
    block, strategy = scheme.get("weight_block_size"), None
    if scheme.get("quant_method") != "fp8":
        try:
            group = next(iter(scheme["config_groups"].values()))
            sides = group["weights"], group["input_activations"]
            if any((side["type"], side["num_bits"]) != ("float", 8) for side in sides):
                return None, None
            block, strategy = sides[0].get("block_structure"), sides[0].get("strategy")
        except (KeyError, TypeError, AttributeError, StopIteration):
            return None, None
    if not block:
        return "fp8_channel" if strategy == "channel" else "fp8", None
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or any(
        type(side) is not int or side < 64 or side & (side - 1) for side in block
    ):
        raise ArgumentError(
            f"an fp8 block must be two powers of two from 64, not {str(block)[:40]}"
        )
    return "fp8_block", (block[0], block[1])
