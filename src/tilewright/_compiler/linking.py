"""Runs when Python loads the module that Inductor has generated for a graph of our backend."""

from collections.abc import Iterable
from typing import Any

from tilewright._core import ledger
from tilewright._core.patches import GENERATED_KERNELS
from tilewright.ops._framework.sites import Sites


def link(module: dict[str, Any], notes: Iterable[tuple[str, str, int]]) -> Sites:
    """Take over a module's large kernels, given its globals, and give the sites of its ops.

    `notes` are what the rewrites have to tell the summary.
    """
    for note in notes:
        ledger.note(*note)
    with GENERATED_KERNELS.guard():
        from tilewright._compiler.exploring import first_launch  # which may itself be what fails

        first_launch.explore_at_first_launch(module)
    return Sites()
