"""Keeps Inductor from writing a whole graph of our backend into a message about one call.

It describes an operand by all the external calls that led to it, once for each path, and stops at a
kernel of its own. Our epilogues leave none between layers, so the text grows exponentially with a
model's depth. Torch 2.11 builds it for each operator with no lowering, though nothing is logged.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch._inductor import exc, ir
from torch.utils._pytree import tree_map_only

from tilewright._core.patches import SHORT_MESSAGES


@cache
def shorten(applies: Callable[[], bool]) -> None:
    """Have Inductor describe an operand by its size alone, where the graph in hand `applies`."""
    with SHORT_MESSAGES.guard():
        kind: Any = exc.OperatorIssue
        stock = kind.operator_str

        def operator_str(target: Any, *operands: Any) -> Any:
            with SHORT_MESSAGES.guard():
                if applies():
                    operands = tree_map_only(ir.TensorBox, _by_size, operands)
            return stock(target, *operands)

        kind.operator_str = staticmethod(operator_str)


def _by_size(tensor: ir.TensorBox) -> str:
    return f"a tensor of size {tensor.maybe_get_size()}"
