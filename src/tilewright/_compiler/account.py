"""Tells the summary what is ours in a graph after the rewrites, and what is not."""

import operator
from collections import Counter
from collections.abc import Iterator

from torch.fx import Graph, Node

from tilewright._compiler.convolutions import is_gradient
from tilewright._compiler.fusions.norms import find_norm
from tilewright._compiler.nodes import (
    VIEWS,
    arguments_of,
    aten,
    is_call,
    is_pointwise,
    is_tensor,
    value,
)
from tilewright._compiler.problems import has_few_rows
from tilewright._core.ledger import LEFT, REWRITTEN, Note
from tilewright._torch.wrapper_code import NOTES

WHY_LEFT = "tilewright_why_left"  # in the meta of a product that no op has replaced
# By the operators' names for them.
FOLDED = {"norm": "norm", "squares": "norm", "bias": "bias", "is_gated": "gate"}
FOLDED |= {"activation": "", "residual": "residual"}
# For the private operators.
NAMES = {
    "_mixed": "mixed_mm",
    "_conv_weight_gradient": "a convolution's weights' gradient",
    "_attention": "attention, skipping what its mask hides",
    "_attention_gradients": "attention's gradients, skipping what its mask hides",
    "_mask_spans": "a mask's analysis",
}
LINEAR = ("mm", "linear", "addmm", "_fused")
MAX_STEPS = 12  # between a product and the step that nearly folded into it


def leave_notes(graph: Graph) -> None:
    """Put the notes where the wrapper takes them from, so that a cached graph has them too."""
    notes = Counter(note for node in graph.nodes for note in _notes_on(node))
    graph.output_node().meta[NOTES] = [(*note, count) for note, count in notes.items()]


def _notes_on(node: Node) -> Iterator[Note]:
    if _op_of(node):
        yield REWRITTEN, _describe(node)
        if _op_of(node) in LINEAR and (reason := _why_norm_stays(node)):
            yield LEFT, f"a norm ahead of a product with few rows, as {reason}"
    elif WHY_LEFT in node.meta:
        name = "a convolution's gradient" if is_gradient(node) else str(node.target).split(".")[1]
        yield LEFT, f"{name}, as {node.meta[WHY_LEFT]}"
    elif _is_gate(node):
        yield LEFT, "a gate of two products, as its formula or its readers fit no fused kernel"


def _op_of(node: Node) -> str:
    namespace, _, rest = str(node.target).partition(".")
    return (
        rest.partition(".")[0] if node.op == "call_function" and namespace == "tilewright" else ""
    )


def _describe(call: Node) -> str:
    given, op = arguments_of(call), _op_of(call)
    name = f"fused products ({given['kind']})" if op == "_fused" else NAMES.get(op, op)
    if op == "_convolution":
        transposed = "_transpose" * (given["output_padding"] is not None)
        name = f"conv{transposed}{value(call).dim() - 2}d"
    folded = [word or given[step] for step, word in FOLDED.items() if given.get(step)]
    return f"{name}, with {', '.join(folded)} folded in" if folded else name


def _why_norm_stays(call: Node) -> str:
    given = arguments_of(call)
    x = given.get("x") or given["a"]
    if given.get("norm") or value(x).dim() != 2 or not has_few_rows(x):
        return ""
    steps = _steps_before(x)
    if not any(is_call(step, aten.rsqrt.default) for step in steps):
        return ""
    if any(map(find_norm, filter(is_tensor, steps))):
        return "something else reads its result, or no fused kernel suits the product"
    return "it is not an RMS norm times a stored weight"


def _is_gate(node: Node) -> bool:
    """Whether it multiplies what comes of two products by pointwise steps alone."""
    if not is_call(node, aten.mul.Tensor) or len(node.all_input_nodes) != 2:
        return False
    first, second = map(_product_behind, node.all_input_nodes)
    return first is not None and second is not None and first is not second


def _product_behind(factor: Node) -> Node | None:
    sources = [step for step in _steps_before(factor) if not _is_step(step)]
    if len(sources) != 1:
        return None
    call = sources[0].all_input_nodes[0] if is_call(sources[0], operator.getitem) else sources[0]
    return sources[0] if _op_of(call) in LINEAR else None


def _steps_before(node: Node) -> list[Node]:
    """List the nearest pointwise steps that lead to a node, and whatever they start from."""
    steps = [node]
    for step in steps:
        if _is_step(step) and len(steps) < MAX_STEPS:
            steps += [source for source in step.all_input_nodes if source not in steps]
    return steps


def _is_step(node: Node) -> bool:
    return is_pointwise(node) or is_call(node, *VIEWS)
