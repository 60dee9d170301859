"""These read and add the nodes of a graph whose tensors are fake."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright._torch.kernels import UNSAFE_VIEW
from tilewright._torch.machinery import parameters_of
from tilewright._torch.symbolic import same

aten: Any = torch.ops.aten
CONVERT: Any = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, UNSAFE_VIEW)
VIEWS = (*RESHAPES, aten.permute.default, aten.unsqueeze.default, aten.expand.default)


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def example(node: Any) -> Any:
    """This is `value` for Dynamo's graphs."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Any) -> str:
    """Dynamo shows `a & b`, `a.__and__(b)` and the like as they were written."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target.strip("_") if node.target.startswith("__") else node.target
    module, name = (getattr(node.target, word, "") for word in ("__module__", "__name__"))
    return name.rstrip("_") if module == "_operator" else name if module == "torch" else ""


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def arguments_of(node: Node) -> dict[str, Any]:
    defaults = {parameter.name: parameter.default_value for parameter in parameters_of(node.target)}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_call(node, CONVERT)


def is_reduction(node: Node) -> bool:
    return torch.Tag.reduction in getattr(node.target, "tags", ())


def is_attention(node: Node) -> bool:
    """Tell whether it is a kernel behind `scaled_dot_product_attention`, or our forward pass."""
    return str(node.target).startswith(("aten._scaled_dot_product", "tilewright._attention."))


def recipes(*steps: Any) -> Callable[[Node], Hashable]:
    """Make a function that gives nodes one key if these steps make them of the same sources."""

    @cache
    def recipe(node: Node) -> Any:
        if isinstance(value(node), torch.SymInt):  # each layer may have its own name for a length
            return str(value(node))
        if not is_call(node, *steps):
            return node
        return node.target, repr(map_arg((node.args, node.kwargs), lambda n: recipe(n)))

    return recipe


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def same_strides(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    axes = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
    return all(same([size], [1]) or same([a], [b]) for size, a, b in axes)


def erase_with_inputs(nodes: Iterable[Node]) -> None:
    """This erases those that nothing reads, and then whatever only they have read."""
    unread = set(nodes)
    while unread:
        unread.remove(node := max(unread))
        if node.op == "call_function" and not node.users and not node.is_impure():
            unread.update(node.all_input_nodes)
            node.graph.erase_node(node)


def hoist(nodes: list[Node], results: tuple[Node, ...]) -> bool:
    """This moves what they are made of ahead of `results`, unless that depends on one of those."""
    late, place = set[Node](), min(results)
    for node in (queue := list(nodes)):
        if node >= place and node not in late:
            late.add(node)
            queue += node.all_input_nodes
    if any(node in results or node.is_impure() for node in late):
        return False
    for node in sorted(late):
        place.prepend(node)
    return True


class Builder:
    """A builder adds nodes ahead of `place`, and can take them back."""

    def __init__(self, place: Node, like: Node | None = None) -> None:
        """If `place` is no tensor, `like` is one of its graph."""
        self._place, self._added = place, list[Node]()
        self._mode = value(like or place).fake_mode

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        with self._mode:
            result = target(*fake_args, **fake_kwargs)
        with self._place.graph.inserting_before(self._place):
            node = self._place.graph.call_function(target, args, kwargs)
        # With the values that it was traced on, Inductor keeps an operator's exact strides.
        node.meta |= {"val": result, "eager_input_vals": (fake_args, fake_kwargs)}
        self._added.append(node)
        return node

    def follows(self, node: Node) -> bool:
        return bool(node < self._place)

    def converted(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype is dtype else self(CONVERT, node, dtype)

    def transposed(self, node: Node) -> Node:
        return self(aten.permute.default, node, [1, 0])

    def reshaped(self, node: Node, *shape: Any) -> Node:
        return self(aten.reshape.default, node, list(shape))

    def rows_of(self, node: Node) -> Node:
        return self.reshaped(node, -1, self.size(node, -1))

    def sizes(self, node: Node) -> list[Node | int]:
        return [self.size(node, axis) for axis in range(value(node).dim())]

    def size(self, node: Node, axis: int) -> Node | int:
        size = value(node).shape[axis]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, axis)

    def take_back(self) -> None:
        for node in reversed(self._added):
            node.graph.erase_node(node)
