"""Whole models under our backend, beside eager and Inductor's max-autotune."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tilewright._bench.fresh import ColdTime, lasting_process, require
from tilewright._bench.kernels import INDUCTOR_ENVIRONMENT, Row
from tilewright._bench.model_runner import answer

ROUNDS = 8
# Inductor's workers use this assembler, and its main process Triton's. Left so, the main process
# misses their cache, compiles each template again by itself, and takes several times as long.
TORCHS_ASSEMBLER = Path(torch.__file__).with_name("bin") / "ptxas"

Ask = Callable[..., Future[Any]]  # takes a method of Runner, and its arguments


def against_inductor(where: torch.device, name: str, keep_peer: Path | None) -> Iterator[Row]:
    package = "torchvision" if name == "resnet50" else "transformers"
    require(package, package)
    variables = INDUCTOR_ENVIRONMENT.copy()
    if TORCHS_ASSEMBLER.exists():
        variables["TRITON_PTXAS_PATH"] = str(TORCHS_ASSEMBLER)
    with TemporaryDirectory() as empty:
        card = torch.cuda.get_device_name(where).replace(" ", "-")
        kept = (keep_peer or Path(empty)).absolute() / f"{name}-{card}-{torch.__version__}"
        peers_cold_time = ColdTime(kept)
        with (
            _runner(name, "tilewright", Path(empty)) as ours,
            _runner(name, "inductor", kept, **variables) as theirs,
        ):
            yield {"model": name, **_compare(ours, theirs, peers_cold_time)}


@contextmanager
def _runner(network: str, compiler: str, caches: Path, **variables: str) -> Iterator[Ask]:
    with lasting_process(str(caches), **variables) as process:
        yield lambda *request: process.submit(answer, network, compiler, *request)


def _compare(ours: Ask, theirs: Ask, peers_cold_time: ColdTime) -> Row:
    for started in [ask("call_s", "eager") for ask in (ours, theirs)]:  # CUDA's libraries too
        started.result()
    first_s = ours("call_s", "compiled").result()
    print(f"ours took {first_s:.1f} s; Inductor may take minutes", file=sys.stderr)
    peers_first_s = peers_cold_time.given(theirs("call_s", "compiled").result())
    rounds = [_round_us(ours, theirs) for _ in range(1 + ROUNDS)][1:]  # the first warms the card
    ours_us, peers_us = map(mean, zip(*rounds, strict=True))
    eager_us = mean(ours("replay_us", "eager").result() for _ in range(ROUNDS))
    errors = ours("errors").result()
    return {
        "inductor_first_s": peers_first_s,
        "tilewright_first_s": first_s,
        "eager_us": eager_us,
        "inductor_us": peers_us,
        "tilewright_us": ours_us,
        "over_inductor_speed": peers_us / ours_us,
        "standard_error": stdev(b / a for a, b in rounds) / ROUNDS**0.5,
        "over_eager_speed": eager_us / ours_us,
        "tilewright_error": errors["compiled"],
        "eager_error": errors["eager"],
    }


def _round_us(ours: Ask, theirs: Ask) -> tuple[float, float]:
    """Each follows itself once and the other once, as the clock depends on what has just run."""
    a, b, c, d = (ask("replay_us", "compiled").result() for ask in (ours, theirs, theirs, ours))
    return (a + d) / 2, (b + c) / 2
