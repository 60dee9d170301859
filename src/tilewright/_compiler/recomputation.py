"""Inductor computes a cheap value anew wherever it is read. These are worth computing once."""

from collections.abc import Hashable

from torch.fx import Graph, Node

from tilewright._compiler.fusions.match import readers
from tilewright._compiler.fusions.norms import find_norm
from tilewright._compiler.nodes import (
    CONVERT,
    Builder,
    aten,
    is_attention,
    is_call,
    is_pointwise,
    recipes,
    sole_user,
    value,
)
from tilewright._gpu.probe import probe
from tilewright._torch.inductor import MATERIALISE
from tilewright._torch.symbolic import hint
from tilewright._torch.tensors import is_contiguous

# The copies of a table must take longer to compute than one more launch does.
MIN_REUSE, MIN_ELEMENTS = 4, 2**20
# PyTorch makes a mask of booleans into one that attention can add with these.
TO_ADDEND = (aten.where.self, aten.full.default, aten.scalar_tensor.default, aten.expand.default)


def store_angles(graph: Graph) -> None:
    """A rotary embedding's sines and cosines would else be taken once for each head."""
    for node in [node for node in graph.nodes if is_call(node, aten.sin.default, aten.cos.default)]:
        table = node
        while (user := sole_user(table)) and _only_scales(user, table):
            table = user
        users = [user for user in readers(table, aten.unsqueeze.default) if is_pointwise(user)]
        largest = max((hint(value(user).numel()) for user in users), default=0)
        if largest >= max(MIN_REUSE * hint(value(table).numel()), MIN_ELEMENTS):
            _store(table)


def store_residuals(graph: Graph) -> None:
    """Each layer's norm would else add up the outputs of several layers before it, twice over."""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        total = (find_norm(node) or [None])[0]
        is_stream = is_call(total, aten.add.Tensor) and hint(value(total).numel()) >= MIN_ELEMENTS
        if total and is_stream and any(is_call(user, aten.add.Tensor) for user in total.users):
            _store(total)


def share_masks(graph: Graph) -> None:
    """Each layer's attention converts the same mask."""
    first: dict[Hashable, Node] = {}
    recipe = recipes(*TO_ADDEND)
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        takers = readers(node, aten.expand.default)
        if node.users and all(map(is_attention, takers)) and probe(value(node).device):
            node.replace_all_uses_with(first.setdefault(recipe(node), node))


def _only_scales(user: Node, source: Node) -> bool:
    return is_call(user, CONVERT, aten.mul.Tensor) and user.all_input_nodes == [source]


def _store(node: Node) -> None:
    """Its strides must be numbers, which those of its rows are when its length is not."""
    users, fake = list(node.users), value(node)
    is_plain = fake.dim() > 0 and is_contiguous(fake) and isinstance(fake.shape[-1], int)
    if not probe(fake.device) or not is_plain or any(user.op == "output" for user in users):
        return
    build = Builder(min(users))
    if all(isinstance(stride, int) for stride in fake.stride()):
        stored = build(MATERIALISE, node, [*fake.stride()])
    else:
        rows = build(MATERIALISE, build.rows_of(node), [fake.shape[-1], 1])
        stored = build.reshaped(rows, *build.sizes(node))
    for user in users:
        user.replace_input_with(node, stored)
