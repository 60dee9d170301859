"""One of our ops replaces each product in a graph, and as much of its epilogue as pays."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright._compiler import products
from tilewright._compiler.account import WHY_LEFT, leave_notes
from tilewright._compiler.channels_last import save_channels_last, store_inputs_once
from tilewright._compiler.convolutions import (
    convolution,
    gradient,
    is_gradient,
    narrow_backward_passes,
)
from tilewright._compiler.counters import step_counters_together
from tilewright._compiler.elementwise import becomes_elementwise
from tilewright._compiler.embedding import sum_by_token
from tilewright._compiler.epilogue import RELAID, Epilogue, epilogues
from tilewright._compiler.fusions.fuse import fuse
from tilewright._compiler.fusions.quantised import fuse_quantised
from tilewright._compiler.group_norm import reduce_by_channel
from tilewright._compiler.masked_attention import share_spans
from tilewright._compiler.nodes import (
    RESHAPES,
    Builder,
    arguments_of,
    aten,
    is_call,
    same_strides,
    value,
)
from tilewright._compiler.problems import outlook_of, pays, task_for
from tilewright._compiler.recomputation import share_masks, store_angles, store_residuals
from tilewright._compiler.undo import undone_on_error
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._core.log import warn_once
from tilewright._gpu.probe import probe
from tilewright._torch.kernels import GROUPED_MM
from tilewright._torch.machinery import parameters_of
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import memory_format_of
from tilewright._tuner.buckets import start_early
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._conv import SPEC as CONVOLUTION
from tilewright.ops._conv.weight_gradient import SPEC as WEIGHT_GRADIENT
from tilewright.ops._framework.dispatch import CALLS
from tilewright.ops._framework.operators import dtype_name

STATEMENTS = products.STATEMENTS | {aten.convolution.default: convolution}
INVARIANT_PRODUCTS = [aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype]
INVARIANT_PRODUCTS += [aten.addmm.default, GROUPED_MM]
NO_KERNEL = "no kernel of ours can run it, or is expected to win"
SIMPLIFICATIONS = (
    sum_by_token,
    store_angles,
    store_residuals,
    share_masks,
    step_counters_together,
    reduce_by_channel,
    narrow_backward_passes,
    save_channels_last,
    store_inputs_once,
)


def rewrite(graph: Graph) -> None:
    """Every problem starts compiling here, beside Inductor's work. None is timed until it runs."""
    with undone_on_error("drop_whole_slices", graph):
        drop_whole_slices(graph)
    # What is fused depends on the rows and on the store, and changes where a result is rounded.
    fusing = () if settings.current().batch_invariant else (fuse_quantised, fuse)
    for replace in (share_spans, *fusing, replace_products):
        with undone_on_error(replace.__name__, graph):
            _start_all(replace(graph))
    for simplify in SIMPLIFICATIONS:
        with undone_on_error(simplify.__name__, graph):
            simplify(graph)
    _erase_unused(list(graph.nodes))
    with undone_on_error("leave_notes"):
        leave_notes(graph)


def rewrite_weight_only(graph: Graph) -> None:
    """This is `rewrite` for the products whose int8 weights the graph widens."""
    with undone_on_error("rewrite_weight_only", graph):
        found = [node for node in graph.nodes if products.is_weight_only(node)]
        if found:
            _start_all(_replace_all([_as_one_matrix(node) for node in found]))
            _erase_unused(list(graph.nodes))


def drop_whole_slices(graph: Graph) -> None:
    """`x[:, -1:]` of one token is `x`, and would keep a decoding step's norm from its head."""
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        whole = node.all_input_nodes[0]
        is_returned = any(user.op == "output" for user in node.users)
        if same(value(node).shape, value(whole).shape) and not is_returned:
            node.replace_all_uses_with(whole)
            graph.erase_node(node)


def replace_products(graph: Graph) -> Iterator[Task[Any]]:
    return _replace_all(
        [node for node in graph.nodes if is_call(node, *STATEMENTS) or is_gradient(node)]
    )


def _as_one_matrix(product: Node) -> Node:
    """PyTorch multiplies an input whose leading axes do not fold by a batch of the same weights."""
    if not is_call(product, aten.bmm.default) or probe(value(product).device) is None:
        return product
    build, (a, b) = Builder(product), product.all_input_nodes
    flat = build(aten.mm.default, build.rows_of(a), products.unexpanded(b))
    product.replace_all_uses_with(build.reshaped(flat, *build.sizes(a)[:-1], -1))
    product.graph.erase_node(product)
    return flat


def _start_all(tasks: Iterable[Task[Any]]) -> None:
    started = set()
    for task in tasks:
        if (key := repr(task.key())) not in started:
            # The model is too rough on convolutions to say that more kernels would gain nothing.
            start_early(task, reuses=task.op not in (CONVOLUTION.name, WEIGHT_GRADIENT.name))
        started.add(key)


def _replace_all(nodes: list[Node]) -> Iterator[Task[Any]]:
    for node in nodes:
        device = probe(value(node).device)
        if device is None or becomes_elementwise(node):
            continue
        is_invariant = settings.current().batch_invariant and is_call(node, *INVARIANT_PRODUCTS)
        found = epilogues(node)[-1:] if is_invariant else epilogues(node)
        for epilogue in found:
            # A graph takes the form that the store was tuned for. A miss folds nothing in.
            task = _replace(node, epilogue, device, may_miss=epilogue is found[-1])
            if task:
                yield task
                break
        else:
            if is_invariant:
                left = f"a graph's {node.target}, as {node.meta[WHY_LEFT]}"
                warn_once(f"batch_invariant does not hold for {left}")


def _replace(product: Node, epilogue: Epilogue, device: Device, may_miss: bool) -> Task[Any] | None:
    """Put our op in a product's place, and return its task. After None, the graph is as it was."""
    last, build = epilogue.last, Builder(epilogue.last)
    reason = "no op of ours has this form"
    try:
        if statement := _statement(build, epilogue, product):
            op, arguments = statement
            task, varying = task_for(op, arguments, device)
            outlook = outlook_of(task, varying)
            is_served = (may_miss and not CALLS[op].is_optional) or outlook is not Outlook.NOTHING
            reason = NO_KERNEL if is_served else "no result is stored for it"
            if is_served and pays(task, outlook, _has_passes(product, epilogue)):
                call = _call(build, op, arguments, varying)
                replaced = _between(product, last)
                if result := _in_place_of(replaced, call, build):
                    last.replace_all_uses_with(result)
                    _erase_unused(replaced)
                    return task.bucket(varying)
    except ArgumentError as error:
        reason = f"our op refuses it ({error})"
    build.take_back()
    product.meta[WHY_LEFT] = reason
    return None


def _statement(build: Builder, epilogue: Epilogue, product: Node) -> products.Statement:
    if is_gradient(product):
        return gradient(build, epilogue, product)
    return STATEMENTS[product.target](build, epilogue, arguments_of(product))


def _has_passes(product: Node, epilogue: Epilogue) -> bool:
    """PyTorch's call takes a pass for each step of an epilogue, where Inductor takes one in all."""
    has_bias = is_call(product, aten.convolution.default) and product.args[2] is not None
    return has_bias or not epilogue.is_bare


def _call(build: Builder, op: str, arguments: products.Arguments, varying: str) -> Node:
    operator = getattr(torch.ops.tilewright, op).default
    parameters = [p for p in parameters_of(operator) if p.name in arguments]
    args = [arguments[p.name] for p in parameters if not p.kwarg_only]
    kwargs = {p.name: arguments[p.name] for p in parameters if p.kwarg_only}
    if any(parameter.name == "traced_dtype" for parameter in parameters_of(operator)):
        kwargs["traced_dtype"] = dtype_name(value(args[0]))
    return build(operator, *args, **kwargs, varying=varying)


def _in_place_of(replaced: list[Node], call: Node, build: Builder) -> Node | None:
    """`call` is given the shape and strides that the graph knows the last of `replaced` by."""
    wanted, result = value(replaced[-1]), call
    if value(call).dtype is not wanted.dtype:
        return None
    for reshape in [node for node in replaced if is_call(node, *RESHAPES)][-1:]:
        result = build(aten.reshape.default, call, reshape.args[1])
    if not same_strides(value(result), wanted):
        # Inductor copies nothing for this unless a reader needs those strides.
        result = build(aten.clone.default, result, memory_format=memory_format_of(wanted))
        result.meta[RELAID] = True
    return result if same_strides(value(result), wanted) else None


def _between(first: Node, last: Node) -> list[Node]:
    found = {first}
    for node in (queue := [first]):
        if node is not last:
            queue += node.users.keys() - found
            found |= node.users.keys()
    return sorted(found)


def _erase_unused(nodes: list[Any]) -> None:
    for node in reversed(nodes):
        if node.op == "call_function" and not node.users and not node.is_impure():
            node.graph.erase_node(node)
