"""`tilewright explain` prints the model's ranking."""

from dataclasses import asdict
from typing import Annotated

import typer

from tilewright._cli.options import (
    OP_NAMES,
    SIZES,
    Activation,
    AsJson,
    Backends,
    Card,
    Dtype,
    Effort,
    Layout,
    StoreFolder,
)
from tilewright._cli.output import print_json
from tilewright._core.settings import settings


def explain(
    op: Annotated[str, typer.Argument(help=f"{OP_NAMES}.")],
    sizes: Annotated[str, typer.Argument(help=SIZES)],
    dtype: Dtype = "bf16",
    layout: Layout = None,
    activation: Activation = None,
    device: Card = None,
    top: Annotated[int, typer.Option(min=1, help="How many candidates to show.")] = 10,
    measure: Annotated[bool, typer.Option("--measure", help="Tune it first if need be.")] = False,
    backends: Backends = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Show the model's ranking and breakdown, beside any stored times. Needs no GPU."""
    # Imported here so that --help does not wait for torch.
    from tilewright._cases import cases
    from tilewright._explain.explain import explain_task
    from tilewright._gpu.probe import find_card
    from tilewright._gpu.race import require_gpu

    if measure and device:
        raise typer.BadParameter("--measure times this machine's GPU, so it takes no --device")
    case = cases.parse_case(op, sizes, dtype, layout, activation)
    if measure:
        require_gpu("--measure")
    card, where = find_card(device or None)
    mode = "tune" if measure else "predict"
    with settings(mode=mode, backends=backends, effort=effort, store=store):
        explanation = explain_task(case.task(card), where)
    if as_json:
        print_json(asdict(explanation))
    else:
        print(explanation.table(top))
