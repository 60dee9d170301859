"""A site is one call of an op in a compiled graph, which goes straight to its route.

The graph has guarded the tensors' types and devices, and their layouts unless those are symbolic,
and it reads the settings once for all its sites. So a site looks its route up by little more than
its tensors' alignment, and only a miss reaches the memo.
"""

from collections.abc import Callable, Hashable
from functools import cache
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
from tilewright.ops._framework.call import Call, Values
from tilewright.ops._framework.dispatch import CALLS, Indirect, route_of

MAX_TABLES = 16  # of a graph: one for each set of settings

# A site's warm call. With its parameters written out, Python builds no dict and runs no loop.
# They have the operator's names, so all others begin with an underscore.
TEMPLATE = """
def call({parameters}):
    _key = ({key})
    try:
        _route = _routes.get(_key)
        _result = _route({values}) if _route else _first_call(_key, ({values}))
    except _OtherSMsError:
        return _operator({forwarded})
    return {result}
"""


class Sites:
    """Holds a graph's sites, in one table for each set of settings that it has run under."""

    def __init__(self) -> None:
        self._switches = list({kind.must_repeat for kind in CALLS.values()})
        self._tables: dict[Hashable, Table] = {}

    def now(self) -> "Table":
        """Give the sites for the settings in force."""
        asked = carried()
        is_autocast = is_any_autocast_on()  # as a backward pass may be, whatever it was traced for
        switches = [is_on() for is_on in self._switches]
        key = fingerprint(), asked and tuple(asked.items()), is_autocast, *switches
        table = self._tables.get(key)
        if table is None:
            if len(self._tables) >= MAX_TABLES:
                self._tables.clear()
            table = self._tables[key] = Table(uses_operators=is_autocast)
        return table


class Table(dict[str, Callable[..., Any]]):
    """Holds what to call for each site.

    A site's name has these words: its result, its op, and the tensors whose layouts are symbolic.
    """

    def __init__(self, uses_operators: bool) -> None:
        self._uses_operators = uses_operators

    def __missing__(self, name: str) -> Callable[..., Any]:
        _, op, *symbolic = name.split()
        if self._uses_operators or op not in CALLS:
            return self.setdefault(name, _operator(op))

        def learn(*args: Any, **kwargs: Any) -> Any:
            call = self[name] = Site(op, symbolic, args, kwargs).generate()
            return call(*args, **kwargs)

        return learn


class Site:
    """Is made from its operator's first arguments. All but the tensors are the same in any call."""

    def __init__(self, op: str, symbolic: list[str], args: Values, kwargs: dict[str, Any]) -> None:
        defaults = {p.name: p.default_value for p in parameters_of(_operator(op))}
        self._positional, self._keywords = list(defaults)[: len(args)], list(kwargs)
        call = CALLS[op].of(op, defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        self._op, self._kind, self._symbolic = op, CALLS[op], symbolic
        self._tensors = list(call.tensors)
        self._constants = [None if isinstance(value, Tensor) else value for value in call.values]
        self._options, self._varying = tuple(call.options.values()), kwargs.get("varying", "")
        self._is_fp32 = call.values[0].dtype is torch.float32
        self._routes: dict[Hashable, Route] = {}

    def generate(self) -> Callable[..., Any]:
        """Write the function that takes the operator's arguments, and runs their route."""
        values = [f"_constants[{slot}]" for slot in range(len(self._constants))]
        key = ["_uses_tf32()"] if self._is_fp32 else []
        for name in self._tensors:
            values[self._kind.slots.index(name)] = name
            key.append(f"{name}.data_ptr() & 15")  # which no guard covers, for a parameter
        key += [f"{name}.shape, {name}.stride()" for name in self._symbolic]
        source = TEMPLATE.format(
            parameters=", ".join(self._positional + self._keywords),
            key=", ".join(key),
            values=", ".join(values),
            forwarded=", ".join(self._positional + [f"{n}={n}" for n in self._keywords]),
            result=_as_the_operator_returns(self._kind),
        )
        scope: dict[str, Any] = {
            "_routes": self._routes,
            "_constants": self._constants,
            "_uses_tf32": self._kind.uses_tf32,
            "_first_call": self._first_call,
            "_operator": _operator(self._op),
            "_OtherSMsError": OtherSMsError,
        }
        exec(_compiled(source), scope)
        function: Callable[..., Any] = scope["call"]
        return function

    def _first_call(self, key: Hashable, values: Values) -> Any:
        asked = (carried() or {}) | {"varying": self._varying}
        with settings.overriding(**asked), torch.no_grad():
            route = route_of(self._kind, self._op, self._options, values)
            if not isinstance(route, Indirect):
                if len(self._routes) >= LIMIT:
                    self._routes.clear()
                self._routes[key] = route
            return route(*values)


def _as_the_operator_returns(kind: type[Call]) -> str:
    if kind.returns_list:
        return "list(_result) if type(_result) is tuple else [_result]"
    return "_result.contiguous()" if kind.may_come_strided else "_result"


def _operator(op: str) -> Callable[..., Any]:
    operator: Callable[..., Any] = getattr(torch.ops.tilewright, op).default
    return operator


@cache
def _compiled(source: str) -> Any:
    return compile(source, "<site>", "exec")
