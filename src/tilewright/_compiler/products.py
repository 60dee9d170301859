"""A matrix product and an epilogue become one call of ours, where one can stand for them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType

from tilewright._compiler.epilogue import Epilogue, Step
from tilewright._compiler.nodes import CONVERT, RESHAPES, Builder, aten, is_call, value
from tilewright._torch import kernels as torch_kernels
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import is_contiguous
from tilewright.ops._gemm.activation import early_activations

Arguments = dict[str, Any]
# An op's name and its arguments. None is for an epilogue that it cannot take.
Statement = tuple[str, Arguments] | None

ROW, COLUMN = -2, -1
ROLES = {("mul", ROW): "rows", ("mul", COLUMN): "columns", ("add", COLUMN): "bias"}
BY_BLOCK = (ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value)
RECIPES = (BY_BLOCK, *((kind.value,) * 2 for kind in (ScalingType.TensorWise, ScalingType.RowWise)))


def mm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    a, b = given["self"], given["mat2"]
    if value(a).element_size() == 2 and (quantised := _quantised(b)):
        return _weight_only(build, epilogue, a, *quantised)
    return _linear(build, epilogue, a, b)


def addmm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    addend, a, b = given["self"], given["mat1"], given["mat2"]
    factors = {name: given[name] for name in ("alpha", "beta")}
    if set(factors.values()) == {1} and same(value(addend).shape, value(b).shape[1:]):
        steps = (Step("add", addend, COLUMN), *epilogue.steps)
        with_bias = Epilogue(epilogue.last, steps, epilogue.activation, epilogue.residual)
        return mm(build, with_bias, {"self": a, "mat2": b})
    is_fixed = not any(isinstance(factor, Node) for factor in factors.values())
    arguments = {"input": addend, "a": a, "b": b} | factors
    return ("addmm", arguments) if is_fixed and epilogue.is_bare else None


def bmm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    return ("bmm", {"a": given["self"], "b": given["mat2"]}) if epilogue.is_bare else None


def with_dtype(op: str) -> Callable[..., Statement]:
    def state(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
        arguments = {"a": given["self"], "b": given["mat2"], "out_dtype": given["out_dtype"]}
        return (op, arguments) if epilogue.is_bare else None

    return state


def int_mm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    if (found := _by_role(build, epilogue, ROLES.values())) is None:
        return None
    scales = {"scale_a": found.get("rows"), "scale_b": found.get("columns")}
    result = {"bias": found.get("bias"), "out_dtype": value(epilogue.last).dtype}
    return "int8_mm", {"a": given["self"], "b": given["mat2"]} | scales | result


def scaled_mm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    found = _by_role(build, epilogue, [] if given["bias"] else ["bias"])
    if found is None or given["scale_result"] is not None:
        return None
    return "scaled_mm", {
        "a": given["self"],
        "b": given["mat2"],
        "scale_a": given["scale_a"],
        "scale_b": given["scale_b"],
        "bias": found.get("bias", given["bias"]),
        "out_dtype": value(epilogue.last).dtype,
        "fast_accum": given["use_fast_accum"],
    }


def scaled_mm_v2(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    """`torch.nn.functional.scaled_mm` names its kinds of scale and their layout."""
    recipes = (*given["recipe_a"], *given["recipe_b"])
    is_swizzled = any((*given["swizzle_a"], *given["swizzle_b"]))
    if recipes not in RECIPES or is_swizzled or list(given["contraction_dim"]) not in ([], [1, 0]):
        return None
    (scale_a,), (scale_b,) = given["scale_a"], given["scale_b"]
    if recipes == BY_BLOCK:  # cuBLAS has the blocks of K padded to a multiple of four
        scale_b = build(aten.slice.Tensor, scale_b, 0, 0, build.sizes(scale_a)[1])
    scales = {"scale_a": scale_a, "scale_b": scale_b, "scale_result": None}
    return scaled_mm(build, epilogue, given | scales)


def grouped_mm(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    is_plain = given["offs"] is not None and given["bias"] is None and epilogue.is_bare
    arguments = {"a": given["self"], "b": given["mat2"], "offs": given["offs"]}
    return ("grouped_mm", arguments) if is_plain else None


def is_weight_only(node: Node) -> bool:
    if not is_call(node, aten.mm.default, aten.bmm.default):
        return False
    a, b = node.args[0], unexpanded(node.args[1])
    return value(a).element_size() == 2 and value(b).dim() == 2 and _quantised(b) is not None


def unexpanded(node: Any) -> Any:
    """The result is the matrix that a batch repeats, or else the batch."""
    source = node
    while is_call(source, aten.expand.default, *RESHAPES):
        source = source.args[0]
        if not same(value(source).shape[-2:], value(node).shape[-2:]):
            break
        if value(source).dim() == 2:
            return source
    return node


def _linear(build: Builder, epilogue: Epilogue, a: Node, b: Node) -> Statement:
    if epilogue.is_bare:
        return "mm", {"a": a, "b": b}
    steps, residual = epilogue.steps, epilogue.residual
    if [(step.operation, step.axis) for step in steps] not in ([], [("add", COLUMN)]):
        return None
    if epilogue.activation not in (None, *early_activations()) or (
        residual and not is_contiguous(value(residual))
    ):
        return None
    return "linear", {
        "x": a,
        "weight": build.transposed(b),
        "bias": build.reshaped(steps[0].operand, -1) if steps else None,
        "activation": epilogue.activation,
        "residual": residual and build.rows_of(residual),
    }


def _quantised(b: Node) -> tuple[Node, Node | None, bool] | None:
    """The result is the int8 weights that `b` widens, their scale, and whether it transposes."""
    is_transposed = is_call(b, aten.permute.default) and b.args[1] in ([1, 0], (1, 0))
    widened: Any = b.args[0] if is_transposed else b
    scale: Any = None
    if is_call(widened, aten.mul.Tensor):
        widened, scale = widened.args
        columns = value(b).shape[1]
        shapes = [(columns, 1)] if is_transposed else [(columns,), (1, columns)]
        if not any(same(getattr(value(scale), "shape", ()), shape) for shape in shapes):
            return None
    if not is_call(widened, CONVERT) or value(weights := widened.args[0]).dtype is not torch.int8:
        return None
    is_whole = same(value(weights).shape[:: -1 if is_transposed else 1], value(b).shape)
    return (weights, scale, is_transposed) if is_whole else None


def _weight_only(
    build: Builder, epilogue: Epilogue, a: Node, weights: Node, scale: Any, is_transposed: bool
) -> Statement:
    found = _by_role(build, epilogue, ["bias"] if scale else ["columns", "bias"])
    if found is None:
        return None
    return "mixed_mm", {
        "a": a,
        "b": build.transposed(weights) if is_transposed else weights,
        "scale": build.reshaped(scale, -1) if scale else found.get("columns"),
        "bias": found.get("bias"),
    }


def _by_role(build: Builder, epilogue: Epilogue, roles: Iterable[str]) -> dict[str, Node] | None:
    """Each step's operand becomes a vector, if it has a role of its own and the bias is last."""
    found: dict[str, Node] = {}
    for step in epilogue.steps:
        unvarying = ROW if "rows" in roles and "rows" not in found else COLUMN
        role = ROLES.get((step.operation, step.axis or (step.operation == "mul" and unvarying)))
        if role is None or role not in roles or role in found or "bias" in found:
            return None
        found[role] = build.reshaped(step.operand, -1)
    return None if epilogue.activation or epilogue.residual else found


STATEMENTS: dict[Any, Callable[..., Statement]] = {
    aten.mm.default: mm,
    aten.mm.dtype: with_dtype("mm"),
    aten.addmm.default: addmm,
    aten.bmm.default: bmm,
    aten.bmm.dtype: with_dtype("bmm"),
    torch_kernels.INT_MM: int_mm,
    torch_kernels.SCALED_MM: scaled_mm,
    torch_kernels.SCALED_MM_V2: scaled_mm_v2,
    torch_kernels.GROUPED_MM: grouped_mm,
}
