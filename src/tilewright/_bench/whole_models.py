"""Whole models run under our backend, beside eager PyTorch and Inductor."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tilewright._bench.fresh import ColdTime, lasting_process, require
from tilewright._bench.kernels import INDUCTOR_ENVIRONMENT, Row
from tilewright._bench.language_models import models
from tilewright._bench.model_runner import answer

ROUNDS = 8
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
    package = "torchvision" if name in ("resnet50", "convnext") else "transformers"
    require(package, package)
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


def language_models(where: torch.device, job: str, batch: int | None = None) -> Iterator[Row]:
    """`job` is a function of `language_models.py`, and `batch` is for `decode`."""
    require("transformers", "transformers")
    arguments = [str(batch)] if batch else []
    sides = [("tilewright", *arguments), ("default", *arguments)]
    if not batch:  # this peer shows how much of a lead is the fusions' alone
        sides.append(("default", "unmasked"))
    with TemporaryDirectory() as empty, ExitStack() as all_runners:
        races: dict[str, tuple[ExitStack, list[Ask]]] = {}
        for name in models():
            stack, asks = races[name] = all_runners.enter_context(ExitStack()), []
            for index, (compiler, *others) in enumerate(sides):
                network, caches = " ".join((job, name, *others)), Path(empty, name, str(index))
                asks.append(stack.enter_context(_runner(network, compiler, caches)))
        # They all import at once, ahead of any measurement.
        wait([ask() for _, asks in races.values() for ask in asks])
        for name, (stack, asks) in races.items():
            with stack:
                row = _race(job == "training", *asks)
            yield {"model": name} | row


def awq_decode(where: torch.device) -> Iterator[Row]:
    """The peer has the same layers in bf16. So has either side's head, if they have one."""
    require("transformers", "transformers")
    for part, traits in (("four layers", "headless"), ("with the head", "")):
        network = f"decode Llama-3-8B 1 {traits}"
        with (
            TemporaryDirectory() as empty,
            _runner(f"{network} awq", "tilewright", Path(empty, "ours")) as ours,
            _runner(network, "default", Path(empty, "theirs")) as theirs,
        ):
            row = _race(False, ours, theirs)
        yield {"model": f"Llama-3-8B, {part}"} | row


def _race(trains: bool, ours: Ask, theirs: Ask, *unmasked: Ask) -> Row:
    for started in [ask("call_s", "eager") for ask in (ours, theirs, *unmasked)]:
        started.result()
    first_s, peers_first_s = (ask("call_s", "compiled").result() for ask in (ours, theirs))
    row: Row = {"tilewright_first_s": first_s, "default_first_s": peers_first_s}
    row["first_call_speed"] = peers_first_s / first_s
    if trains:
        peak_bytes, peers_peak_bytes = (ask("peak_bytes").result() for ask in (ours, theirs))
        row["memory_percent"] = 100 * peak_bytes / peers_peak_bytes
    row |= _compare(ours, theirs, "default")
    for peer in unmasked:
        row["over_unmasked_speed"] = _compare(ours, peer, "unmasked")["over_unmasked_speed"]
    for ask in (theirs, *unmasked):  # the fp32 reference needs their memory
        ask("release").result()
    return row | _errors(ours) if trains else row


def _errors(ours: Ask) -> Row:
    errors = ours("errors").result()
    return {"tilewright_error": errors["compiled"], "eager_error": errors["eager"]}


@contextmanager
def _runner(network: str, compiler: str, caches: Path) -> Iterator[Ask]:
    variables = {} if compiler == "tilewright" else INDUCTOR_ENVIRONMENT.copy()
    if variables and TORCHS_ASSEMBLER.exists():
        variables["TRITON_PTXAS_PATH"] = str(TORCHS_ASSEMBLER)
    with lasting_process(str(caches), **variables) as process:
        yield partial(process.submit, answer, network, compiler)


def _compare(ours: Ask, theirs: Ask, peer: str) -> Row:
    rounds = [_round_us(ours, theirs) for _ in range(1 + ROUNDS)][1:]  # the first warms the card
    ours_us, peers_us = map(mean, zip(*rounds, strict=True))
    return {
        f"{peer}_us": peers_us,
        "tilewright_us": ours_us,
        f"over_{peer}_speed": peers_us / ours_us,
        "standard_error": stdev(b / a for a, b in rounds) / ROUNDS**0.5,
    }


def _round_us(ours: Ask, theirs: Ask) -> tuple[float, float]:
    """Each follows itself once and the other once, as the clock depends on what has just run."""
    a, b, c, d = (ask("replay_us", "compiled").result() for ask in (ours, theirs, theirs, ours))
    return (a + d) / 2, (b + c) / 2
