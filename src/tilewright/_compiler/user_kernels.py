"""Each autotuned kernel in a graph is narrowed to its stored winner, which Inductor then takes."""

import copy
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright._compiler.nodes import example, is_call
from tilewright._torch.inductor import KERNEL_LAUNCH, KERNEL_TABLE
from tilewright._torch.symbolic import hint


def hand_over_winners(module: GraphModule) -> None:
    for part in module.modules():  # an autograd function's two halves have graphs of their own
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if is_call(node, KERNEL_LAUNCH):
                _narrow(node)


def _narrow(node: Node) -> None:
    from tilewright._autotune.lookup import known_winner  # imports Triton

    table, launch = KERNEL_TABLE, dict[str, Any](node.kwargs)
    kernel = table.get_kernel(launch["kernel_idx"])
    if len(configs := getattr(kernel, "configs", ())) < 2:
        return
    arguments = {name: _example(argument) for name, argument in launch["kwargs"].items()}
    winner = known_winner(kernel, arguments | table.get_constant_args(launch["constant_args_idx"]))
    # Dynamo copies the configs if it prunes them, and adds what heuristics give.
    wanted = winner.all_kwargs().items() if winner else None
    matches = [i for i, c in enumerate(configs) if wanted and wanted <= c.all_kwargs().items()]
    if not matches:
        return
    narrowed = copy.copy(kernel)
    narrowed.configs = [configs[matches[0]]]
    node.update_kwarg("kernel_idx", table.add_kernel(narrowed))
    if len(launch["grid"]) == len(configs):
        node.update_kwarg("grid", [launch["grid"][matches[0]]])


def _example(argument: Any) -> Any:
    found = example(argument)
    return hint(found) if isinstance(found, torch.SymInt) else found
