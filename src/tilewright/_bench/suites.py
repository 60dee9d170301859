"""A suite is some tables, each with a title and a function that measures its rows."""

from collections.abc import Callable, Iterator
from functools import partial

from tilewright._bench import (
    attention,
    checkpoints,
    convolutions,
    decorator,
    exploring,
    gates,
    generation,
    inference,
    kernels,
    libraries,
    moe,
    ranks,
    serving,
    shipping,
    tuning,
)
from tilewright._bench.whole_models import (
    awq_decode,
    idle_masks,
    inductors_kernels,
    language_models,
    plain_calls,
    real_batches,
    with_convolutions,
)
from tilewright._cases.conv_cases import GRADIENTS
from tilewright._engines.experts import ENGINES

Tables = dict[str, Callable[..., Iterator[kernels.Row]]]


def tables_of(suite: str) -> Tables:
    dense = partial(kernels.products, suite="dense")
    conv = convolutions.convolutions
    fused_conv = partial(conv, bias=True, activation="relu")
    tables: dict[str, Tables] = {
        "dense": {"dense bf16": dense},
        "mid": {"mid-sized bf16": partial(kernels.products, suite="mid")},
        "sustained": {"large bf16, back to back": kernels.sustained},
        "fused": {"linear + bias + GELU bf16": kernels.fused},
        "gated": {"gated_linear with SiLU bf16": gates.gated},
        "inductor": {
            "linear + bias + GELU bf16, with Inductor": partial(kernels.fused, with_inductor=True)
        },
        "unaligned": {"unaligned bf16": partial(kernels.products, suite="unaligned")},
        "layouts": {f"dense bf16 {x}": partial(dense, layout=x) for x in ("nn", "tn", "tt")},
        "dtypes": {f"dense {x}": partial(dense, dtype=x) for x in ("fp16", "tf32")},
        "bmm": {"bmm bf16": partial(kernels.products, suite="bmm", op="bmm")},
        "eight_bit": {
            "fp8, row scales": partial(inference.fp8, fast_accum=False),
            "fp8, row scales, fast accumulation": partial(inference.fp8, fast_accum=True),
            "int8": inference.int8,
        },
        "weight_only": {
            f"{name} against bf16": partial(inference.weight_only, weights=weights)
            for weights, name in (("nt", "int8 nt"), ("nn", "int8 nn"), ("int4", "int4"))
        },
        "grouped": {
            f"grouped {split}, {routing}": partial(
                inference.grouped, along_k=split == "along K", is_skewed=routing == "skewed"
            )
            for split in ("by rows", "along K")
            for routing in ("even", "skewed")
        },
        "block_fp8": {"block fp8": checkpoints.block_fp8},
        "block_fp8_experts": {"block fp8 experts": checkpoints.block_fp8_experts},
        "zero_points": {"int4 with zero points": checkpoints.zero_points},
        "conv": {
            "conv2d bf16, channels-last": conv,
            "conv2d bf16, channels-first": partial(conv, layout="nchw"),
            "conv2d + bias + ReLU bf16": fused_conv,
            "MobileNetV2's depthwise layers bf16": partial(conv, suite="depthwise"),
        },
        "depthwise_wide": {"5x5 and 7x7 depthwise bf16": partial(conv, suite="depthwise_wide")},
        "conv_gradients": {
            f"{name} of {title} bf16": partial(conv, suite=suite, gradient=name)
            for suite, title in (("conv", "conv2d"), ("depthwise_wide", "wide depthwise layers"))
            for name in GRADIENTS
        },
        "conv_other": {"1-D, 3-D, grouped and transposed bf16": partial(conv, suite="conv_other")},
        "conv_models": {
            "a training step with convolutions bf16, compiled": partial(
                with_convolutions, trains=True
            ),
            "video and speech bf16, compiled": partial(with_convolutions, trains=False),
        },
        "conv_inductor": {
            "conv2d + bias + ReLU bf16, with Inductor": partial(fused_conv, with_inductor=True)
        },
        "attention": {"masked attention bf16": attention.masked_attention},
        "real_batches": {
            "padded, packed and windowed models bf16, compiled": real_batches,
            "Llama-3.2-1B with a mask that changes nothing, against none": idle_masks,
        },
        "prefill": {"prefill bf16, compiled": partial(language_models, job="prefill")},
        "training": {"a training step bf16, compiled": partial(language_models, job="training")},
        "decode": {
            f"decode at batch {n} bf16, compiled": partial(language_models, job="decode", batch=n)
            for n in (1, 16)
        },
        "awq_decode": {"decode from an AWQ checkpoint at batch 1, compiled": awq_decode},
        "plain": {"plain torch.compile, bf16": plain_calls},
        "generate": {
            "transformers' compiled generate, bf16": generation.compiled_generate,
            "tilewright.decode, bf16": generation.decode,
        },
        "serving": {"a model served from a bundle, bf16": serving.recipe},
        "timer": {"a kernel against itself": kernels.timer_against_itself},
        "tuning": {
            "time to the first result": tuning.first_calls,
            "host time of a warm call": tuning.host_time,
            "peak memory while tuning": tuning.memory,
        },
        "decorator": {
            "a plain GEMM with 19 configs": decorator.shape_after_shape,
            "host time of a warm launch": decorator.warm_launch,
            "background mode": decorator.background,
        },
        "fla": {"the first step of an fla layer": libraries.first_step},
        "export": {"an exported file at other sizes, against tuning each": shipping.exported},
        "bitwise": {f"fla's {shipping.LAYER} with bitwise": shipping.bitwise},
        "ranks": {"ranks of one host on a cold kernel": ranks.cold_kernel},
        **{
            f"{engine}{ending}": {f"{name}'s experts: {title}": partial(measure, engine=engine)}
            for engine, name in ENGINES.items()
            for ending, title, measure in (
                ("", "the time to tune", moe.tuning_time),
                ("_sweep", "picks against the whole space", moe.against_whole_space),
            )
        },
        "explore": {
            "libraries, explored, against stock Triton": exploring.libraries,
            "from one poor config, against a sweep": exploring.from_one_config,
            "a warm launch with no autotuner": exploring.host_time,
            "Inductor's kernels, explored under the backend": inductors_kernels,
        },
        "libraries": {"results against stock's": libraries.same_results},
    }
    return tables[suite]
