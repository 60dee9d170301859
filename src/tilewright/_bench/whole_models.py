"""Whole models run under our backend, beside eager PyTorch and Inductor."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tilewright._bench.fresh import ColdTime, lasting_process, require
from tilewright._bench.kernels import INDUCTOR_ENVIRONMENT, Row
from tilewright._bench.language_models import models
from tilewright._bench.model_runner import answer

ROUNDS, PLAIN_ROUNDS = 8, 5
PACKAGES = dict.fromkeys(("resnet50", "resnet50_training", "convnext", "mobilenet"), "torchvision")
PACKAGES |= dict.fromkeys(("sdxl_vae", "unet_training", "wan_vae"), "diffusers")
PACKAGES["convnext_training"] = "torchvision"
OUR_ENVIRONMENTS: dict[str, dict[str, str]] = {
    "tilewright": {},
    "unexplored": {"TILEWRIGHT_EXPLORE": "0"},
}
PLAIN_CALLS = {
    "MobileNetV3, batch 1": "mobilenet 1",
    "MobileNetV3, batch 64": "mobilenet 64",
    "ResNet-50, batch 1": "resnet50 1",
    "ResNet-50, batch 64": "resnet50 64",
    "ViT-B, batch 8": "vit 8",
    "BERT-base, 1x128": "bert 1 128",
    "BERT-base, 8 lengths": "bert 1 37 211 90 384 19 150 301 64",
    "ResNet-50, training": "resnet50_training",
    "Llama-3.2-1B, decoding": "decode Llama-3.2-1B 1",
}
REAL_BATCHES = {
    "Llama-3.2-1B, training, padded": "training Llama-3.2-1B",
    "Llama-3.2-1B, training, packed": "packed_training Llama-3.2-1B",
    "Gemma-3-1B, a prompt of 8,192": "gemma_prompt",
    "ModernBERT-base, padded": "modern_bert",
}
IDLE_MASKS = {
    "prefill, all ones": ("prefill Llama-3.2-1B ones", "prefill Llama-3.2-1B unmasked"),
    "training, all ones": ("training Llama-3.2-1B ones", "training Llama-3.2-1B unmasked"),
    "decoding, 700 of 8,192": tuple(f"decode_with_room Llama-3.2-1B 700 {n}" for n in (8192, 700)),
}
# What each mode is called in the columns, and adds to the name of its kept folder.
COLUMNS = {"default": "default", "max-autotune": "inductor"}
FOLDERS = {"default": "-default", "max-autotune": ""}
# Inductor's workers use this assembler, and its main process Triton's. Left so, the main process
# misses their cache, compiles each template again by itself, and takes several times as long.
TORCHS_ASSEMBLER = Path(torch.__file__).with_name("bin") / "ptxas"

Ask = Callable[..., Future[Any]]  # takes what `answer` does after the compiler


def against_inductor(
    where: torch.device, name: str, keep_peer: Path | None, modes: Sequence[str] = (*COLUMNS,)
) -> Iterator[Row]:
    _require_for(name)
    with TemporaryDirectory() as empty, _runner(name, "tilewright", Path(empty)) as ours:
        card = torch.cuda.get_device_name(where).replace(" ", "-")
        kept = (keep_peer or Path(empty)).absolute() / f"{name}-{card}-{torch.__version__}"
        ours("call_s", "eager").result()  # which starts CUDA's libraries
        row: Row = {"model": name, "tilewright_first_s": ours("call_s", "compiled").result()}
        for mode in modes:
            print(f"Inductor's {mode} mode may take minutes", file=sys.stderr)
            cold_time = ColdTime(caches := kept.with_name(kept.name + FOLDERS[mode]))
            with _runner(name, mode, caches) as theirs:
                theirs("call_s", "eager").result()
                first_s = cold_time.given(theirs("call_s", "compiled").result())
                row |= {f"{COLUMNS[mode]}_first_s": first_s} | _compare(ours, theirs, COLUMNS[mode])
        row["over_faster_speed"] = min(row[f"over_{COLUMNS[mode]}_speed"] for mode in modes)
        row["eager_us"] = mean(ours("replay_us", "eager").result() for _ in range(ROUNDS))
        row["over_eager_speed"] = row["eager_us"] / row["tilewright_us"]
        row |= _errors(ours)
    yield row


def plain_calls(where: torch.device) -> Iterator[Row]:
    """Race `torch.compile` as it is usually called, on models where the host may be the limit.

    Both sides are in one process, as two can run the same Python a quarter apart in speed.
    """
    for title, network in PLAIN_CALLS.items():
        _require_for(network)
        with TemporaryDirectory() as empty, process_for("tilewright", Path(empty)) as process:
            sides = (asking(process, answer, network, side) for side in ("tilewright", "default"))
            yield {"model": title} | race_plain_calls(*sides)


def race_plain_calls(ours: Ask, theirs: Ask) -> Row:
    for ask in (theirs, ours):  # only the first gets a graph for exactly the first of many lengths
        ask("call_s", "compiled").result()
    row = _compare(ours, theirs, "default")
    return {
        name: row[name] for name in ("plain_us", "plain_over_default_speed", "over_default_speed")
    }


def inductors_kernels(where: torch.device) -> Iterator[Row]:
    """Race the backend against itself with nothing explored, and against Inductor."""
    for name in ("sdxl_vae", "resnet50_training"):
        with _sides((name, "tilewright"), (name, "unexplored"), (name, "default")) as sides:
            yield {"model": name} | race_explored(*sides)


def race_explored(ours: Ask, unexplored: Ask, theirs: Ask) -> Row:
    for started in [ask("call_s", "eager") for ask in (ours, unexplored, theirs)]:
        started.result()
    first_s, before_s = (ask("call_s", "compiled").result() for ask in (ours, unexplored))
    row: Row = {"first_s": first_s, "unexplored_first_s": before_s}
    theirs("call_s", "compiled").result()
    row["over_unexplored_speed"] = _compare(ours, unexplored, "unexplored")["over_unexplored_speed"]
    return row | _compare(ours, theirs, "default")


def language_models(where: torch.device, job: str, batch: int | None = None) -> Iterator[Row]:
    """`job` is a function of `language_models.py`, and `batch` is for `decode`."""
    for name in models():
        network = f"{job} {name} {batch or ''}"
        with _sides((network, "tilewright"), (network, "default")) as sides:
            yield {"model": name} | _race(job == "training", *sides)


def real_batches(where: torch.device) -> Iterator[Row]:
    """Race models whose masks hide much, and also the same models with FlexAttention."""
    for title, network in REAL_BATCHES.items():
        flex = (f"{network} flex", "default")
        with _sides((network, "tilewright"), (network, "default"), flex) as sides:
            yield {"model": title} | _race("training" in network, *sides)


def idle_masks(where: torch.device) -> Iterator[Row]:
    """Race our backend against itself, with and without a mask that changes nothing."""
    for title, networks in IDLE_MASKS.items():
        with _sides(*((network, "tilewright") for network in networks)) as sides:
            for ask in sides:
                ask("call_s", "compiled").result()
            yield {"model": title} | _compare(sides[0], sides[1], "bare")


def awq_decode(where: torch.device) -> Iterator[Row]:
    """The peer has the same layers in bf16. So has either side's head, if they have one."""
    for part, traits in (("four layers", "headless"), ("with the head", "")):
        network = f"decode Llama-3-8B 1 {traits}"
        with _sides((f"{network} awq", "tilewright"), (network, "default")) as sides:
            yield {"model": f"Llama-3-8B, {part}"} | _race(False, *sides)


def with_convolutions(where: torch.device, trains: bool) -> Iterator[Row]:
    trained = ("resnet50_training", "convnext_training", "unet_training")
    for name in trained if trains else ("wan_vae", "wav2vec2"):
        with _sides((name, "tilewright"), (name, "default")) as sides:
            yield {"model": name} | _race(trains, *sides)


def _race(trains: bool, ours: Ask, theirs: Ask, *flex: Ask) -> Row:
    for started in [ask("call_s", "eager") for ask in (ours, theirs, *flex)]:
        started.result()
    first_s, peers_first_s = (ask("call_s", "compiled").result() for ask in (ours, theirs))
    row: Row = {"tilewright_first_s": first_s, "default_first_s": peers_first_s}
    row["first_call_speed"] = peers_first_s / first_s
    if trains:
        peak_bytes, peers_peak_bytes = (ask("peak_bytes").result() for ask in (ours, theirs))
        row["memory_percent"] = 100 * peak_bytes / peers_peak_bytes
    row |= _compare(ours, theirs, "default")
    for peer in flex:
        raced = _compare(ours, peer, "flex")
        row |= {name: raced[name] for name in ("over_flex_speed", "plain_over_flex_speed")}
    for ask in (theirs, *flex):  # the fp32 reference needs their memory
        ask("release").result()
    return row | _errors(ours) if trains else row


def _errors(ours: Ask) -> Row:
    errors = ours("errors").result()
    return {"tilewright_error": errors["compiled"], "eager_error": errors["eager"]}


def _require_for(network: str) -> None:
    package = PACKAGES.get(network.split()[0], "transformers")
    require(package, package)


def process_for(compiler: str, caches: Path) -> Executor:
    variables = OUR_ENVIRONMENTS.get(compiler, INDUCTOR_ENVIRONMENT).copy()
    if compiler not in OUR_ENVIRONMENTS and TORCHS_ASSEMBLER.exists():
        variables["TRITON_PTXAS_PATH"] = str(TORCHS_ASSEMBLER)
    return lasting_process(str(caches), **variables)


def asking(process: Executor, function: Callable[..., Any], *first: str) -> Ask:
    """Send each request to a function in that process, after these first arguments."""
    return lambda *request: process.submit(function, *first, *request)


@contextmanager
def _runner(network: str, compiler: str, caches: Path) -> Iterator[Ask]:
    with process_for(compiler, caches) as process:
        yield asking(process, answer, network, compiler)


@contextmanager
def _sides(*sides: tuple[str, str]) -> Iterator[list[Ask]]:
    """Start a process with empty caches for each network and its compiler."""
    _require_for(sides[0][0])
    with TemporaryDirectory() as empty, ExitStack() as stack:
        yield [
            stack.enter_context(_runner(network, compiler, Path(empty, str(place))))
            for place, (network, compiler) in enumerate(sides)
        ]


def _compare(ours: Ask, theirs: Ask, peer: str) -> Row:
    """Race the two as CUDA graphs, and then as plain calls."""
    # The first round warms the card.
    rounds = [_round_us(ours, theirs, "replay_us") for _ in range(1 + ROUNDS)][1:]
    ours_us, peers_us = map(mean, zip(*rounds, strict=True))
    plain = [_round_us(ours, theirs, "plain_us") for _ in range(PLAIN_ROUNDS)]
    plain_us, peers_plain_us = map(median, zip(*plain, strict=True))  # the host's time has outliers
    return {
        f"{peer}_us": peers_us,
        "tilewright_us": ours_us,
        f"over_{peer}_speed": peers_us / ours_us,
        "standard_error": stdev(b / a for a, b in rounds) / ROUNDS**0.5,
        "plain_us": plain_us,
        f"plain_over_{peer}_speed": peers_plain_us / plain_us,
    }


def _round_us(ours: Ask, theirs: Ask, method: str) -> tuple[float, float]:
    """Each follows itself once and the other once, as the clock depends on what has just run."""
    a, b, c, d = (ask(method, "compiled").result() for ask in (ours, theirs, theirs, ours))
    return (a + d) / 2, (b + c) / 2
