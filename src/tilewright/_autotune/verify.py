"""Turns a user's `verify` option into the check of a kernel's or a function's results."""

from collections.abc import Callable, Hashable, Mapping

from tilewright._core.trial import Candidate
from tilewright._tuner.check import Checker
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.options import Options
from tilewright._tuner.references import ByReference
from tilewright._tuner.voting import ByAgreement


def checker_for(
    options: Options,
    memory: Memory,
    runs: Mapping[Candidate, GuardedRun],
    reference: GuardedRun,
    layout_of: Callable[[Candidate], Hashable],
) -> Checker:
    """Make the check that a user has asked for. `reference` runs `options.verify`."""
    if callable(options.verify):
        return ByReference(memory, runs, options.scratch, reference)
    if options.verify:
        return ByAgreement(memory, runs, options.scratch, layout_of)
    return Checker()
