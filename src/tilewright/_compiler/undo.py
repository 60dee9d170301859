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
    saved = [[(n, n.target, n.args, n.kwargs) for n in graph.nodes] for graph in graphs]
    try:
        yield
    except Exception as error:
        for graph, nodes in zip(graphs, saved, strict=True):
            _restore(graph, nodes)
        ledger.note(ledger.LEFT, f"a graph without the rewrite {name}, as that has failed")
        if name not in _failed:
            _failed.add(name)
            message = "the backend's rewrite %s failed (%.200r), so the graph goes without it"
            logger.warning(message, name, error)
        logger.debug("the rewrite %s failed", name, exc_info=True)


def _restore(graph: Graph, saved: Saved) -> None:
    """An erased node cannot come back, so every node between the inputs and the output is new."""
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
