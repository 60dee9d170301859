"""A rewrite is optional, so one that raises is undone, and the compilation goes on without it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tilewright._core import ledger

logger = logging.getLogger("tilewright")

Saved = list[tuple[Node, Any, tuple[Any, ...], dict[str, Any]]]

_failed: set[str] = set()


@contextmanager
def undone_on_error(name: str, *graphs: Graph) -> Iterator[None]:
    """If the block raises, the graphs are put back, with one warning for each `name`."""
    saved = [snapshot(graph) for graph in graphs]
    try:
        yield
    except Exception as error:
        for graph, nodes in zip(graphs, saved, strict=True):
            restore(graph, nodes)
        ledger.note(ledger.LEFT, f"a graph without the rewrite {name}, as that has failed")
        if name not in _failed:
            _failed.add(name)
            message = "the backend's rewrite %s failed (%.200r), so the graph goes without it"
            logger.warning(message, name, error)
        logger.debug("the rewrite %s failed", name, exc_info=True)


def snapshot(graph: Graph) -> Saved:
    return [(node, node.target, node.args, node.kwargs) for node in graph.nodes]


def restore(graph: Graph, saved: Saved) -> None:
    """Put a graph back. An erased node cannot return, so all but its inputs and output are new."""
    output = graph.output_node()
    stale = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for node in (*stale, output):
        node.args, node.kwargs = (), {}
    for node in stale:
        graph.erase_node(node)
    new: dict[Node, Node] = {}
    for node, target, args, kwargs in saved:
        args, kwargs = map_arg((args, kwargs), new.__getitem__)
        if node.op == "placeholder":
            new[node] = node
        elif node is output:
            output.args = args
        else:
            with graph.inserting_before(output):
                new[node] = graph.create_node(node.op, target, args, kwargs, node.name)
            new[node].meta = node.meta
