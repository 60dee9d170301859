"""One call of a public function. It is made on a miss only, and no route may hold on to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright.ops import _autocast
from tilewright.ops._calls.gradient import differentiated_as
from tilewright.ops._calls.task import SlotTask
from tilewright.ops._custom_ops import dtype_name, fixed, operator_for, varying_axes
from tilewright.ops._matmul.vendor import Route

SIXTEEN_BIT = (torch.float16, torch.bfloat16)
FLOATS = (*SIXTEEN_BIT, torch.float32)

Values = tuple[Any, ...]
# Makes the other call's values of this one's; and, unless they are the same, this result of that.
Rewriting = tuple[Callable[..., Sequence[Any]], Callable[[Tensor], Tensor] | None]


class Call(ABC):
    """`values` fill a plan's slots. Those that the op has no use for, and `out`, are None."""

    slots: ClassVar[tuple[str, ...]]  # the parameter in each
    option_names: ClassVar[tuple[str, ...]] = ()
    required: ClassVar[tuple[str, ...]] = ("a", "b")
    cast_by_autocast: ClassVar[tuple[str, ...]] = ()
    addends: ClassVar[tuple[str, ...]] = ()  # not cast, and fused only if they have the same type

    def __init__(self, op: str, options: Sequence[Any], values: Sequence[Any]) -> None:
        self.op, self.values = op, values
        self.options = dict(zip(self.option_names, options, strict=True))
        self.tensors: dict[str, Tensor] = {
            name: value
            for name, value in zip(self.slots, values, strict=True)
            if value is not None or name in self.required
        }

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> "Call":
        return cls(op, [*map(arguments.get, cls.option_names)], [*map(arguments.get, cls.slots)])

    @classmethod
    def record(cls, op: str, options: Values, values: Values) -> Tensor:
        """Calls the operator. Dynamo traces this."""
        pairs = zip(cls.slots + cls.option_names, values + fixed(options), strict=True)
        given = {name: value for name, value in pairs if value is not None and name != "switches"}
        return operator_for(op)(**given, **cls.traced(*values[:2]))  # type: ignore[no-any-return]

    @classmethod
    def traced(cls, a: Tensor, b: Tensor) -> dict[str, Any]:
        """The arguments that a trace adds to the operator's."""
        types = {"traced_dtype": dtype_name(a)} if cls.cast_by_autocast else {}
        return {"varying": cls.varying_axes(a, b), **types}

    @staticmethod
    def varying_axes(a: Tensor, b: Tensor) -> str:
        """Those that are symbolic in a trace, of the ones that the op's problem has buckets for."""
        return varying_axes("m.", a.shape)

    @classmethod
    def is_autocast(cls, first: Any) -> bool:
        return bool(cls.cast_by_autocast) and _autocast.dtype_for(first) is not None

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """The options and the values that reach a kernel, under autocast or not."""
        if not cls.cast_by_autocast or (dtype := _autocast.dtype_for(values[0])) is None:
            return options, values
        named = zip(cls.slots, values, strict=True)
        cast = [_autocast.cast(v, dtype) if n in cls.cast_by_autocast else v for n, v in named]
        return options, tuple(cast)

    @classmethod
    def autocast(cls, route: Route, op: str, options: Values, values: Values) -> Tensor:
        """`route` takes the op, and what `cast` gives."""
        return route(op, *cls.cast(options, values))

    def flops(self, result: Tensor) -> int:
        return 2 * result.numel() * self.values[0].shape[-1]  # type: ignore[no-any-return]

    @property
    @abstractmethod
    def result_shape(self) -> tuple[int, ...]: ...

    @property
    def result_dtype(self) -> torch.dtype:
        return self.values[0].dtype  # type: ignore[no-any-return]

    @property
    def result_strides(self) -> tuple[int, ...] | None:
        """None if the result is contiguous."""
        return None

    def empty_result(self) -> Tensor:
        """Its sizes may be symbolic."""
        return self.values[0].new_empty(self.result_shape, dtype=self.result_dtype)  # type: ignore[no-any-return]

    @abstractmethod
    def check_arguments(self) -> None:
        """May take it that the tensors are tensors, and are on one device."""

    @abstractmethod
    def task(self, device: Device) -> SlotTask[Any]: ...

    @abstractmethod
    def plain_route(self) -> Route:
        """In PyTorch's ordinary operations, which work for any tensors on any device."""

    def rewriting(self) -> Rewriting | None:
        """For a call that is served by another one."""
        return None

    def trivial_route(self) -> Route:
        return self.plain_route()

    def differentiable(self, again: Route) -> Route:
        """`again` makes another call of this op, from its options and then its values."""
        return differentiated_as(self.plain_route(), partial(again, (*self.options.values(),)))

    @property
    def in_forward(self) -> "Call":
        """What runs in one piece when a gradient is needed."""
        return self

    @property
    def is_trivial(self) -> bool:
        """There is nothing to multiply."""
        return 0 in self.result_shape or not all(t.numel() for t in self.values[:2])

    @property
    def has_kernels(self) -> bool:
        """For its types."""
        return True

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors.values())

    def check(self) -> None:
        """Raises ArgumentError, naming the argument."""
        for name, tensor in self.tensors.items():
            if not isinstance(tensor, Tensor):
                self.refuse(name, f"must be a tensor, not {type(tensor).__name__}")
            if tensor.device != (where := self.values[0].device):
                self.refuse(name, f"is on {tensor.device}, but `{self.slots[0]}` is on {where}")
        self.check_arguments()

    def refuse(self, name: str, complaint: str) -> NoReturn:
        raise ArgumentError(f"{self.op}: `{name}` {complaint}")

    def check_dtype(self, name: str, dtypes: Collection[torch.dtype]) -> None:
        if name in self.tensors and (dtype := self.tensors[name].dtype) not in dtypes:
            self.refuse(name, f"must have dtype {_either(dtypes, str)}, not {dtype}")

    def check_rank(self, name: str, *ranks: int) -> None:
        if name in self.tensors and (tensor := self.tensors[name]).dim() not in ranks:
            wanted = f"{_either(ranks, str)} dimension{'s' * (ranks != (1,))}"
            self.refuse(name, f"must have {wanted}, but has shape {list(tensor.shape)}")

    def check_shape(self, name: str, *shapes: tuple[int, ...]) -> None:
        if name in self.tensors and (shape := self.tensors[name].shape) not in shapes:
            self.refuse(name, f"must have shape {_either(shapes, list)}, not {list(shape)}")

    def refuse_product(self) -> NoReturn:
        (a, b), (first, second) = self.values[:2], self.slots[:2]
        other = f"`{first}` of shape {list(a.shape)}"
        self.refuse(second, f"of shape {list(b.shape)} cannot multiply {other}")


def _either(choices: Collection[Any], show: Callable[[Any], Any]) -> str:
    *others, last = dict.fromkeys(str(show(choice)) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
