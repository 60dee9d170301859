"""A site is one call of an op in a compiled graph, which goes straight to its route.

The graph has guarded the tensors' types and devices, and their layouts unless those are symbolic.
So a site looks its route up by little more than the settings, and only a miss reaches the memo.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.settings import fingerprint
from tilewright._gpu.cuda_driver import OtherSMsError
from tilewright._torch.backward import carried
from tilewright._torch.machinery import is_any_autocast_on, parameters_of
from tilewright._tuner.memo import LIMIT
from tilewright._tuner.task import Route
from tilewright.ops._framework.dispatch import CALLS, Indirect, route_of


class Site:
    """Takes its operator's arguments. All but the tensors must be the same in every call."""

    def __init__(self, op: str, symbolic: Sequence[str]) -> None:
        """`symbolic` names the tensors whose sizes or strides may change from call to call."""
        self._op, self._kind, self._symbolic_names = op, CALLS[op], symbolic
        self._operator = getattr(torch.ops.tilewright, op).default
        self._values: list[Any] = []  # the call's, without its tensors
        self._tensors: list[tuple[int, int]] = []  # each one's slot, and place among the arguments
        self._symbolic: list[int] = []  # slots
        self._options: tuple[Any, ...] = ()
        self._varying = ""
        self._is_fp32 = False
        self._routes: dict[Hashable, Route] = {}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if not self._tensors:
            self._read_arguments(args, kwargs)
        given, values, addresses = (*args, *kwargs.values()), self._values.copy(), 0
        for slot, place in self._tensors:
            tensor = values[slot] = given[place]
            addresses |= tensor.data_ptr()
        if is_any_autocast_on():  # as a backward pass may be, whatever it was compiled for
            return self._operator(*args, **kwargs)
        kind, asked = self._kind, carried()
        key: Hashable = (
            fingerprint(),
            asked and tuple(asked.items()),
            self._is_fp32 and kind.uses_tf32(),
            kind.must_repeat(),
        )
        for slot in self._symbolic:
            key = key, values[slot].shape, values[slot].stride()
        if addresses & 15:  # which no guard covers, for a parameter
            key = key, *[values[slot].data_ptr() & 15 for slot, _ in self._tensors]
        route = self._routes.get(key)
        try:
            result = route(*values) if route else self._first_call(key, values)
        except OtherSMsError:
            return self._operator(*args, **kwargs)
        if kind.returns_list:
            return list(result) if type(result) is tuple else [result]
        return result.contiguous() if kind.may_come_strided else result

    def _read_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        defaults = {p.name: p.default_value for p in parameters_of(self._operator)}
        given = dict(zip(defaults, args, strict=False)) | kwargs
        call, slots = self._kind.of(self._op, defaults | given), self._kind.slots
        self._values = [None if isinstance(value, Tensor) else value for value in call.values]
        self._options, self._varying = (*call.options.values(),), given.get("varying", "")
        self._is_fp32 = call.values[0].dtype is torch.float32
        self._symbolic = [slots.index(name) for name in self._symbolic_names]
        # This comes last, as it tells other threads that the rest is there.
        self._tensors = [(slots.index(name), [*given].index(name)) for name in call.tensors]

    def _first_call(self, key: Hashable, values: list[Any]) -> Any:
        asked = (carried() or {}) | {"varying": self._varying}
        with settings.overriding(**asked), torch.no_grad():
            route = route_of(self._kind, self._op, self._options, tuple(values))
            if not isinstance(route, Indirect):
                if len(self._routes) >= LIMIT:
                    self._routes.clear()
                self._routes[key] = route
            return route(*values)


class Sites(dict[tuple[str, str, tuple[str, ...]], Any]):
    """Holds a graph's sites, by their results' names and then the arguments of `Site`."""

    def __missing__(self, key: tuple[str, str, tuple[str, ...]]) -> Any:
        _, op, symbolic = key
        site = Site(op, symbolic).call if op in CALLS else getattr(torch.ops.tilewright, op).default
        return self.setdefault(key, site)
