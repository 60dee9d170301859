"""A `Call` is one call of a public function. Only a miss makes one, and no route may hold it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._core.trial import Candidate
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._torch.symbolic import specialised
from tilewright._tuner.task import Route, Task
from tilewright.ops._framework import autocast
from tilewright.ops._framework.gradient import differentiated_as
from tilewright.ops._framework.operators import are_traceable, dtype_name, operator_for

SIXTEEN_BIT = (torch.float16, torch.bfloat16)
FLOATS = (*SIXTEEN_BIT, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Values = tuple[Any, ...]
# Makes the other call's values of this one's; and, unless they are the same, this result of that.
Rewriting = tuple[Callable[..., Sequence[Any]], Callable[[Any], Any] | None]


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None if it is contiguous


class Call(ABC):
    """Its `values` are the tensors of `slots`, then the `scalars`, as a plan's slots take them.

    An absent tensor is None, and so is an output that the caller has not given. `options` are the
    other arguments, which must be hashable.
    """

    slots: ClassVar[tuple[str, ...]]  # the parameter in each; the first is an input
    required: ClassVar[tuple[str, ...]]
    parameters: ClassVar[str]  # the function's, as an operator's schema has them, with a `*`
    outputs: ClassVar[tuple[str, ...]] = ("out",)
    returns_list = False  # for a function whose number of outputs depends on its options
    scalars: ClassVar[Mapping[str, float]] = {}  # that reach a kernel at run time, with defaults
    option_names: ClassVar[tuple[str, ...]] = ()
    cast_by_autocast: ClassVar[tuple[str, ...]] = ()
    addends: ClassVar[tuple[str, ...]] = ()  # not cast, and fused only if they have the same type
    may_overlap: ClassVar[tuple[str, ...]] = ()  # inputs that may share memory with `out`
    follows_strides = False  # the result's layout depends on the inputs'
    may_come_strided = False  # PyTorch's candidate may give a result that is not contiguous
    is_optional = False  # nobody asked for it by name, so even in frozen mode a miss runs PyTorch
    # A memo's key holds the answers of these two.
    uses_tf32 = staticmethod(products_use_tf32)
    must_repeat = staticmethod(is_deterministic)

    def __init__(self, op: str, options: Sequence[Any], values: Sequence[Any]) -> None:
        self.op, self.values = op, tuple(values)
        self.options = dict(zip(self.option_names, options, strict=True))
        self.tensors: dict[str, Tensor] = {
            name: value
            for name, value in zip(self.slots, values, strict=False)
            if value is not None or name in self.required
        }

    @abstractmethod
    def check_arguments(self) -> None:
        """This may assume that the tensors are tensors, and are on one device."""

    @property
    @abstractmethod
    def results(self) -> Sequence[Result]:
        """There is one for each of `outputs`."""

    @abstractmethod
    def task(self, device: Device) -> Task[Any]: ...

    @abstractmethod
    def plain_route(self) -> Route:
        """It uses PyTorch's ordinary operations, none in place, and so works for any tensors."""

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> "Call":
        scalars = (arguments.get(name, default) for name, default in cls.scalars.items())
        values = (*map(arguments.get, cls.slots), *scalars)
        return cls(op, [*map(arguments.get, cls.option_names)], values)

    # Dynamo traces the class methods from here on.

    @classmethod
    def has_operator(cls, options: Values, values: Values) -> bool:
        """The answer is yes if the op's PyTorch operator can stand for this call."""
        named = zip(cls.slots, values, strict=False)
        is_whole = all([value is not None for name, value in named if name in cls.required])  # noqa: C419
        return is_whole and are_traceable(*values[: len(cls.slots)])

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        named = (
            *zip(cls.slots, values, strict=False),
            *zip(cls.option_names, specialised(options), strict=True),
        )
        given = {name: value for name, value in named if value is not None}
        return operator_for(op)(**given, **cls.traced(values))

    @classmethod
    def traced(cls, values: Values) -> dict[str, Any]:
        """A trace adds these arguments to the operator's."""
        types = {"traced_dtype": dtype_name(values[0])} if cls.cast_by_autocast else {}
        return {"varying": cls.varying_axes(values), **types}

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        """The result names the symbolic axes, of those that the problem has buckets for."""
        return ""

    @classmethod
    def is_autocast(cls, values: Values) -> bool:
        return bool(cls.cast_by_autocast) and autocast.dtype_for(values[0]) is not None

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """These options and values reach a kernel, under autocast or not."""
        if not cls.is_autocast(values):
            return options, values
        dtype, named = autocast.dtype_for(values[0]), zip(cls.slots, values, strict=False)
        cast = [autocast.cast(v, dtype) if n in cls.cast_by_autocast else v for n, v in named]
        return options, (*cast, *values[len(cast) :])

    @classmethod
    def autocast(cls, route: Route, op: str, options: Values, values: Values) -> Any:
        """`route` takes the op, and what `cast` gives."""
        return route(op, *cls.cast(options, values))

    def flops(self) -> int:
        """`FlopCounterMode` counts only products."""
        return 0

    def empty_results(self) -> Any:
        """Their sizes may be symbolic."""
        made = [
            self.values[0].new_empty(shape, dtype=dtype)
            if strides is None
            else self.values[0].new_empty_strided(shape, strides, dtype=dtype)
            for shape, dtype, strides in self.results
        ]
        return made[0] if len(made) == 1 else tuple(made)

    def rewriting(self) -> Rewriting | None:
        """The result is None unless another call serves this one."""
        return None

    def route_through_others(self) -> Route | None:
        """Give the route of an op that is made of other ops, and so has no kernel of its own."""
        return None

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        return task.torch_route(candidate, self.values[0].device)

    def trivial_route(self) -> Route:
        return self.plain_route()

    def differentiable(self, again: Route) -> Route:
        """`again` makes another call of this op, from its options and then its values."""
        return differentiated_as(self.plain_route(), partial(again, (*self.options.values(),)))

    @property
    def in_forward(self) -> "Call":
        """This much of the call runs in one piece when a gradient is needed."""
        return self

    @property
    def is_trivial(self) -> bool:
        """A trivial call has nothing for a kernel to do."""
        return any(0 in result.shape for result in self.results)

    @property
    def has_kernels(self) -> bool:
        """The answer is no for a type that goes to PyTorch."""
        return self.values[0].dtype in DTYPE_NAMES

    @property
    def can_be_invariant(self) -> bool:
        """Whether the `batch_invariant` setting covers this call."""
        return False

    @property
    def is_batch_invariant(self) -> bool:
        return self.can_be_invariant and settings.current().batch_invariant

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors.values())

    def check(self) -> None:
        """This raises ArgumentError, which names the argument."""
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


def _either(choices: Collection[Any], show: Callable[[Any], Any]) -> str:
    *others, last = dict.fromkeys(str(show(choice)) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
