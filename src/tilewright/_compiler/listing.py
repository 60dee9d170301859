"""`tasks_of` lists what the backend would tune for a call, and neither runs it nor writes code."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph

from tilewright._compiler.backend import PASSES, compile_graph
from tilewright._compiler.nodes import arguments_of, value
from tilewright._compiler.problems import task_for
from tilewright._compiler.rewrite import rewrite
from tilewright._gpu.probe import probe
from tilewright._tuner.task import Task

NO_CACHE = {"fx_graph_cache": False}  # a graph that is found there meets no pass


class _ListedError(Exception):
    pass


def tasks_of(function: Callable[..., Any], **inputs: Any) -> list[Task[Any]]:
    """The tensors may be fake. The call must trace as one graph, or Dynamo's error is raised."""
    found: list[list[Task[Any]]] = []

    def rewrite_and_stop(graph: Graph) -> None:
        rewrite(graph)
        found.append([*_tasks(graph)])
        raise _ListedError

    passes = PASSES | {"post_grad_custom_post_pass": rewrite_and_stop}
    backend = partial(compile_graph, options=NO_CACHE, passes=passes)
    try:
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(**inputs)
    except Exception:  # Dynamo wraps ours in its own
        if not found:
            raise
    return found[0]


def _tasks(graph: Graph) -> Iterator[Task[Any]]:
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "tilewright":
            op = node.target.name().partition("::")[2]
            if device := probe(value(node.args[0]).device):
                yield task_for(op, arguments_of(node), device)[0]
