"""A file of sweeps has every config of some spaces, timed on one card.

See docs/performance-model.md.
"""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilewright._core import sheets
from tilewright._core.device import DEVICES, Device, described_by, named
from tilewright._core.errors import ArgumentError
from tilewright._core.files import read_at_most
from tilewright._core.model.work import Work
from tilewright._core.search.search import Trials, working
from tilewright._core.search.space import Table
from tilewright._core.settings import BACKENDS
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import UNREADABLE, cause_of
from tilewright._core.trial import Candidate
from tilewright._sweeps.plain_csv import read_table
from tilewright.ops._conv.problem import Conv
from tilewright.ops._conv.task import ConvTask
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._conv.weight_gradient.task import WeightTask
from tilewright.ops._framework.registry import problem_of
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._matmul.task import MatmulTask

GZIP_MAGIC = b"\x1f\x8b"
MAX_BYTES = 256 * 2**20  # once unpacked


@dataclass(frozen=True)
class Sweep:
    problem: Matmul | Conv
    device: Device
    trials: Trials
    is_plain: bool = False  # of a user's GEMM rather than our kernels

    @cached_property
    def timed(self) -> list[Candidate]:
        return [c for c in working(self.trials, self.trials) if c.backend == "triton"]

    def times_us(self) -> NDArray[np.float64]:
        return np.array([self.trials[candidate].time_us for candidate in self.timed])

    @cached_property
    def task(self) -> MatmulTask | ConvTask | WeightTask:
        if isinstance(self.problem, WeightGradient):
            return WeightTask(self.problem, self.device)
        if isinstance(self.problem, Conv):
            return ConvTask(self.problem, self.device)
        return MatmulTask(self.problem, self.device)

    def work(self) -> Work:
        if isinstance(self.problem, Conv) or not self.is_plain:
            return self.task.work(self.timed)
        configs = Table.of(Config, map(Config.of, self.timed))
        return describe_work(configs.columns, self.problem, self.device, self.is_plain)


def check_appendable(path: Path) -> None:
    """This runs before any GPU time is spent, so that no other kind of file is added to."""
    try:
        with open(path, "ab+") as file:
            file.seek(0)
            start = file.read(2)
    except OSError as error:
        raise ArgumentError(f"cannot write to {path}: {error.strerror}") from None
    if start and (read(path)[0].is_plain or (start == GZIP_MAGIC) != (path.suffix == ".gz")):
        raise ArgumentError(f"{path} was not written by `record`, so it is not added to")


def append(path: Path, entry: Entry) -> None:
    """Each problem has its own line, so a run that is cut short keeps those that it finished."""
    line = json.dumps(entry.to_json(), separators=(",", ":")).encode() + b"\n"
    with open(path, "ab") as file:
        file.write(gzip.compress(line, mtime=0) if path.suffix == ".gz" else line)


def read(path: Path, card: str | None = None) -> list[Sweep]:
    """`card` names the device of a CSV file, if the file's name does not."""
    try:
        with open(path, "rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
            text = sheets.decode(read_at_most(source, MAX_BYTES))
        if text.lstrip().startswith("{"):
            lines = filter(str.strip, text.splitlines())
            sweeps = [from_entry(Entry.from_json(json.loads(line))) for line in lines]
        else:
            sweeps = list(_from_csv(text, path, card)) if text.strip() else []
        for sweep in sweeps:
            _check(sweep)
        sweeps = [sweep for sweep in sweeps if sweep.timed]
    except (*UNREADABLE, EOFError, zlib.error, AttributeError) as error:
        raise ArgumentError(f"{path} cannot be read as sweeps: {cause_of(error)}") from None
    if not sweeps:
        raise ArgumentError(f"{path} holds no timed configs")
    return sweeps


def from_entry(entry: Entry) -> Sweep:
    is_convolution = entry.key.get("op") in (ConvTask.op, WeightTask.op)
    problem = problem_of(entry.key["op"] if is_convolution else "matmul", entry.key["problem"])
    return Sweep(problem, described_by(entry.key["device"]), entry.trials)


def _from_csv(text: str, path: Path, card: str | None) -> Iterator[Sweep]:
    shapes = read_table(text)
    in_name = [name for name in DEVICES if name in re.split(r"[\W_]", path.name.lower())]
    card = card or (in_name[0] if len(in_name) == 1 else None)
    if card is None and shapes:
        raise ArgumentError("it does not name its card; pass one, as in --device h100")
    for (m, n, k), trials in shapes.items():
        a, out = Operand.dense("bf16", (1, m, k)), Operand.dense("bf16", (1, m, n))
        b = Operand.dense("bf16", (1, k, n), column_major=True)
        yield Sweep(Matmul(a, b, out), named(card or ""), trials, is_plain=True)


def _check(sweep: Sweep) -> None:
    problem = sweep.problem.implicit if isinstance(sweep.problem, Conv) else sweep.problem
    known = [family.name for family in sweep.task.config_type.families()]
    for c in sweep.trials:
        if c.backend not in BACKENDS or (c.backend == "triton" and c.family not in known):
            raise ValueError(f"this release has no kernel {c.family!r} of backend {c.backend!r}")
    configs = map(sweep.task.config_type.of, sweep.timed)
    knobs = [value for c in configs for value in (*c[1:6], c.group_m, c.split)]
    sizes = [problem.batch, problem.m, problem.n, problem.k, sweep.device.sm_count, *knobs]
    if not all(type(size) is int and 0 < size < 2**31 for size in sizes):
        raise ValueError(f"a size or a knob of {sweep.problem} is not a positive integer")
    if not all(0 < time_us < math.inf for time_us in sweep.times_us()):
        raise ValueError(f"a time of {sweep.problem} is not a positive number")
    sweep.work()
