"""This follows a product's result through the steps that its kernel could take over."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from tilewright._compiler.activations import find_activation
from tilewright._compiler.nodes import (
    CONVERT,
    RESHAPES,
    VIEWS,
    aten,
    is_call,
    is_pointwise,
    is_reduction,
    is_tensor,
    sole_user,
    value,
)
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.symbolic import same

ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul"}
# Marks the copy that gives a convolution's result the strides that the graph expects of it.
RELAID = "tilewright_relaid"


@dataclass(frozen=True)
class Step:
    """A step's operand varies along one axis of the result, or along none."""

    operation: str
    operand: Node
    axis: int | None


@dataclass(frozen=True)
class Epilogue:
    """`last` is `activation(the product, after the steps) + residual`."""

    last: Node
    steps: tuple[Step, ...] = ()
    activation: str | None = None
    residual: Node | None = None

    @property
    def is_bare(self) -> bool:
        return not (self.steps or self.activation or self.residual)


def epilogues(product: Node) -> list[Epilogue]:
    """List the places after a product at which a kernel could stop, the farthest first."""
    found = list(_affine(product))
    is_matrix = value(product).dim() == 2
    reached = found[-1]
    if activation := find_activation(reached.last):
        name, last = activation
        while (user := sole_user(last)) and _converts(user):
            last = user
        reached = replace(reached, activation=name, last=last)
        # Where pointwise work follows, as a gate's does, Inductor's kernel has it for nothing.
        if not _feeds_only_pointwise(reached.last):
            found.append(reached)
    last = _past_reshapes(reached.last) if is_matrix else reached.last
    user = sole_user(last)
    # A norm that follows has the sum for nothing, and reads its rows faster than an epilogue does.
    residual = user and _residual(user, last)
    if (
        user
        and residual
        and not (_feeds_reduction(user) or _sums_gradients_of_norm(user, residual))
    ):
        reached = replace(reached, last=user, residual=residual)
        found.append(reached)
        if reached.activation is None and is_call(relu := sole_user(user), aten.relu.default):
            found.append(replace(reached, last=relu, activation="add_relu"))  # type: ignore[arg-type]
    return found[::-1]


def unrelaid(node: Node) -> Node:
    return node.all_input_nodes[0] if node.meta.get(RELAID) else node


def _affine(product: Node) -> Iterator[Epilogue]:
    yield (reached := Epilogue(product))
    while user := sole_user(reached.last):
        is_reshape = value(product).dim() == 2 and _keeps_columns(user, reached.last)
        if is_reshape or _converts(user):
            reached = replace(reached, last=user)
        elif step := _step(user, reached.last, product):
            reached = replace(reached, last=user, steps=(*reached.steps, step))
        else:
            return
        yield reached


def _converts(node: Node) -> bool:
    return is_call(node, CONVERT) and value(node).dtype in DTYPE_NAMES


def _keeps_columns(user: Node, source: Node) -> bool:
    """`linear` has reshapes of only the leading axes around its product."""
    return is_call(user, *RESHAPES) and same(value(user).shape[-1:], value(source).shape[-1:])


def _past_reshapes(node: Node) -> Node:
    while (user := sole_user(node)) and _keeps_columns(user, node):
        node = user
    return node


def _other_operand(user: Node, source: Node, operations: Collection[str]) -> Node | None:
    """`user` must combine `source` with it, element by element, and keep the shape."""
    operation = ARITHMETIC.get(user.target) if user.op == "call_function" else None
    if operation not in operations or user.kwargs or len(user.args) != 2:
        return None
    first, second = user.args
    other: Any = second if first is source else first if operation != "sub" else None
    if other is source or not is_tensor(other) or value(other).device != value(source).device:
        return None
    is_float = value(other).dtype in DTYPE_NAMES and value(user).dtype in DTYPE_NAMES
    return other if is_float and same(value(user).shape, value(source).shape) else None


def _step(user: Node, source: Node, product: Node) -> Step | None:
    if (operand := _other_operand(user, source, ARITHMETIC.values())) is None:
        return None
    shape = value(operand).shape
    axes = [axis - len(shape) for axis, size in enumerate(shape) if not same([size], [1])]
    is_by_row = axes not in ([], [-1]) and value(product).dim() == 2
    if is_by_row and same(shape, (*value(source).shape[:-1], 1)):
        axes = [-2]
    elif is_by_row or len(axes) > 1:
        return None
    return Step(ARITHMETIC[user.target], operand, axes[0] if axes else None)


def _residual(user: Node, source: Node) -> Node | None:
    """It must be in memory anyway: Inductor computes any other where it is read."""
    addend = _other_operand(user, source, ["add"])
    if addend is None or not same(value(addend).shape, value(source).shape):
        return None
    origin = addend
    while is_call(origin, *VIEWS) and len(origin.users) == 1:
        origin = origin.all_input_nodes[0]
    is_stored = len(origin.users) > 1 or not is_pointwise(unrelaid(origin))
    return addend if is_stored and value(addend).dtype is value(source).dtype else None


def _sums_gradients_of_norm(total: Node, addend: Node) -> bool:
    """Several products have read a norm's result, and the norm's backward pass reads their sum."""
    while is_call(addend, aten.add.Tensor, *RESHAPES) and sole_user(addend):
        addend = addend.all_input_nodes[0]
    is_product = str(addend.target) in ("aten.mm.default", "tilewright.mm.default")
    while is_call(user := sole_user(total), aten.add.Tensor):
        total = user  # type: ignore[assignment]
    scaled = (user for user in total.users if is_call(user, aten.mul.Tensor))
    return is_product and any(map(_feeds_reduction, scaled))


def _feeds_reduction(node: Node) -> bool:
    """It may do so at once, or through steps that read nothing else."""
    steps = (user for user in node.users if is_pointwise(user) or is_call(user, *VIEWS))
    onward = (step for step in steps if step.all_input_nodes == [node])
    return any(map(is_reduction, node.users)) or any(map(_feeds_reduction, onward))


def _feeds_only_pointwise(node: Node) -> bool:
    return all(
        _feeds_only_pointwise(user) if is_call(user, *VIEWS) else is_pointwise(user)
        for user in node.users
    )
