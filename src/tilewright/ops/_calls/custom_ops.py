"""A function that goes through `dispatch.run`, as a PyTorch operator."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tilewright.ops import _custom_ops
from tilewright.ops._calls.call import Call
from tilewright.ops._calls.dispatch import run
from tilewright.ops._custom_ops import Arguments


def define(kind: type[Call], op: str, function: Callable[..., Tensor], parameters: str) -> None:
    """`parameters` are the function's, as a schema has them, with a `*` among them."""

    def checked(arguments: Arguments) -> Call:
        call = kind.of(op, arguments)
        with _custom_ops.without_guards(call.values):
            call.check()
        return call

    def differentiable(arguments: Arguments) -> Tensor:
        call = checked(arguments)
        return call.differentiable(partial(run, kind, op))(*call.values)

    _custom_ops.define(
        f"{op}({parameters}, str varying='') -> Tensor",
        function,
        lambda arguments: checked(arguments).empty_result(),
        lambda arguments, result: kind.of(op, arguments).flops(result),
        differentiable,
        (*kind.cast_by_autocast, *kind.addends),
        takes_any_strides=kind.result_strides is Call.result_strides,
    )
