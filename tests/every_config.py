"""Runs a call of one of the ops beside the dense matmul, by whichever config a test names."""

import inspect
import math

import torch
from helpers import DEVICE, WHERE

from tilewright._core.trial import CandidateError, Status
from tilewright._gpu import program
from tilewright.ops._framework.dispatch import CALLS


class Forced:
    def __init__(self, call, device=DEVICE):
        call.check()
        self.call, self.task = call, call.task(device)
        self.configs = self.task.space("default").members

    @classmethod
    def of(cls, function, *args, device=DEVICE, **kwargs):
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        kind = CALLS[function.__name__]
        return cls(kind.of(function.__name__, given.arguments), device)

    @property
    def leaders(self):
        """The model's first pick of each family, the best first."""
        picks = {}
        for candidate, *_ in self.task.rank(("triton",), "default"):
            picks.setdefault(candidate.family, candidate)
        return [self.task.config_type.of(candidate) for candidate in picks.values()]

    def plan(self, config):
        return self.task.make_plan(self.task.as_given, config)

    def start_compiling(self, configs):
        return [program.start_compiling(self.plan(config), self.task.device) for config in configs]

    def run(self, config):
        call, values = self.call, list(self.call.values)
        places = [*map(call.slots.index, call.outputs)]
        for place, (shape, dtype, strides) in zip(places, call.results, strict=True):
            if values[place] is None:
                out = program.allocator(shape, dtype, WHERE, strides)()
                values[place] = out.fill_(math.nan if out.is_floating_point() else -12345)
        self.launch(self.plan(config), values)
        return [values[place] for place in places] if call.returns_list else values[places[0]]

    def launch(self, plan, values):
        program.load(plan, DEVICE, WHERE)(values)


def check_configs(cases, every=False):
    """`cases` pair a Forced with a function that asserts of a result that it is right."""
    jobs = [(f, check, f.configs if every else f.leaders) for f, check in cases]
    for forced, _, configs in jobs:
        assert configs
        forced.start_compiling(configs)
    faults, too_big, count = [], 0, 0
    for forced, check, configs in jobs:
        for config in configs:
            count += 1
            try:
                check(forced.run(config))
            except CandidateError as error:
                too_big += error.status is Status.TOO_BIG
                faults += [f"{forced.task}: {config}: {error}"] * (
                    error.status is not Status.TOO_BIG
                )
            except AssertionError as error:
                faults.append(f"{forced.task}: {config}: {error}")
    print(f"checked {count - too_big} configs; {too_big} did not fit")
    assert not faults, f"{len(faults)} of {count} are wrong:\n" + "\n".join(faults[:12])
    assert too_big <= 0.05 * count


def within(expected, rtol, atol):
    """As assert_close, in a third of its launches."""
    allowed = expected.abs() * rtol + atol

    def check(actual):
        assert actual.shape == expected.shape
        if not (is_close := (actual - expected).abs() <= allowed).all():
            first = (~is_close).nonzero()[0].tolist()
            found, wanted = actual[tuple(first)].item(), expected[tuple(first)].item()
            raise AssertionError(
                f"{int((~is_close).sum())} differ; at {first}, {found} for {wanted}"
            )

    return check


def rounded_once(expected, dtype, atol=1e-4):
    return within(expected, torch.finfo(dtype).eps, atol)
