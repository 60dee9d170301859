"""Our convolutions race cuDNN, which has its own search on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright._bench.kernels import Row, cells, compare, shapes, task_here
from tilewright._cases.conv_cases import ConvCase
from tilewright._gpu.race import race
from tilewright._tuner.buckets import start_early


def layers(suite: str, **others: Any) -> Iterator[ConvCase]:
    if suite == "conv_other":
        yield from _other_layers(**others)
        return
    for n, c, size, *filters, taps, stride, padding in shapes(suite):
        sizes = (n, c, size, size, filters[0] if filters else c, taps, taps)
        groups = c if suite.startswith("depthwise") else 1
        yield ConvCase(sizes, stride, padding, groups=groups, **others)


def _other_layers(**others: Any) -> Iterator[ConvCase]:
    """One size stands for every side."""
    for op, n, c, size, filters, taps, stride, padding, groups in cells("conv_other"):
        count, sides = int(op[-2]), size.split("x")
        images = "x".join([n, c, *sides * (count // len(sides))])
        words = [images, "x".join([filters, *[taps] * count]), f"s{stride},p{padding},g{groups}"]
        yield ConvCase.parse(op, ",".join(words), **others)


def convolutions(
    where: torch.device, suite: str = "conv", with_inductor: bool = False, **others: Any
) -> Iterator[Row]:
    cases = list(layers(suite, **others))
    for case in cases:
        start_early(task_here(case, where))
    for case in cases:
        row = compare(case, where, with_inductor)
        if with_inductor:
            row["over_inductor_speed"] = row["triton_speed"] / row["inductor_speed"]
        if case.layout == "nchw":
            row["over_channels_last_speed"] = _over_channels_last(case, where)
        yield row


def _over_channels_last(case: ConvCase, where: torch.device) -> float:
    """cuDNN gets tensors that are in its better layout already."""
    theirs = partial(case.eager(), *replace(case, layout="nhwc").arguments(where))
    times = race({"theirs": theirs, "ours": partial(case.ours(), *case.arguments(where))}, where)
    return times["theirs"] / times["ours"]
