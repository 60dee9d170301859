"""`tilewright.tune`: checks its arguments, and hands the function to the tuner."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from tilewright._autotune.audits import audit_function
from tilewright._autotune.explore.function import FunctionExploration
from tilewright._autotune.function.result import Result, continued, result_of
from tilewright._autotune.function.tunable import FunctionTunable
from tilewright._autotune.space import Config
from tilewright._core.counts import count_miss
from tilewright._core.errors import ArgumentError
from tilewright._triton.quiet import quiet_assembler
from tilewright._triton.source import describe, digest, edition_of, launched_digest, source_digest
from tilewright._tuner import audit
from tilewright._tuner.options import Options
from tilewright._tuner.policy import resolve
from tilewright._tuner.winners import Definition

ADVICE = "Give the tensors that may differ as scratch=[...], or pass a reference as verify="
PLAIN = (bool, int, float, str, type(None), torch.dtype)


def tune(
    function: Callable[[Any], Any],
    configs: Iterable[Config],
    *,
    key: Mapping[str, Any] | None = None,
    name: str | None = None,
    mutates: Iterable[Tensor] | Tensor = (),
    verify: bool | Callable[[], Any] = True,
    max_trials: int | None = None,
    time_budget_s: float | None = None,
    scratch: Iterable[Tensor] | Tensor = (),
    isolate: bool = False,
    explore: bool = False,
) -> Result:
    """Find the config with which `function(config)` takes the least time on the GPU.

    The function does the work once. All that it returns or writes is compared across configs. It
    is called many times, and a call may be cut short at a kernel that has yet to compile. Memory
    is left as it was found. The result has `best`, `time_us` and `trials`, and prints as a table.

    configs: `triton.Config`s or dicts. The first is always tried.
    key: plain values, such as {"M": 16}. With them the result is stored, and seeds nearby keys.
    name: what the result is stored under; by default the function's own.
    mutates: tensors that are written by neither a Triton launch nor a PyTorch operator.
    verify: False compares nothing. A function of no arguments gives the right tensors.
    max_trials, time_budget_s: the search ends after so many configs, or so long.
    scratch: tensors that it writes, and whose contents may differ from config to config.
    isolate: make each config's first launches in another process, which may crash or hang.
    explore: go on from the winner to configs of our own making. The key must hold every size.
    """
    if not callable(function) or isinstance(function, triton.KernelInterface):
        raise ArgumentError(f"tune needs a Python function that takes a config, not {function!r}")
    if name is not None and not (isinstance(name, str) and name):
        raise ArgumentError(f"name must be a string, not {name!r}")
    options = Options(
        None,
        max_trials,
        time_budget_s,
        verify=verify,
        scratch=_tensors(scratch, "scratch"),
        isolate=isolate,
        explore=explore,
    )
    options.check((), ())
    if audit.is_on():
        options = audit.without_limits(options)
    own = _unwrapped(function)
    # A name of the caller's says which functions are the same.
    sources = [launched_digest(function), *([] if name else [source_digest(own)])]
    # What a partial or a method is bound to may hold other kernels, with no edit at all.
    has_editions = inspect.isfunction(function) and name is None
    edition = edition_of(own) if has_editions and key is not None else None
    definition = Definition(name or own.__name__, key is not None, edition, ADVICE)
    fields = {
        "op": "kernel",
        "kernel": definition.name,
        "source": digest(sources),
        "do_bench": None,
        "verify": "reference" if callable(verify) else verify,
        "arguments": {} if key is None else _arguments(key),
        "dtypes": {},
    }
    tunable = FunctionTunable(
        function, _listed(configs), definition, fields, _tensors(mutates, "mutates"), options
    )
    with quiet_assembler():
        choice = audit_function(tunable) if audit.is_on() else resolve(tunable)
    if choice.is_miss:
        count_miss()
    result = result_of(choice, tunable.space)
    if (
        not options.explore
        or choice.source == "predicted"
        or tunable.must_repeat()
        or tunable.is_bitwise
    ):
        return result
    exploration = FunctionExploration(tunable, result.best)
    with quiet_assembler():
        return continued(result, result_of(resolve(exploration), exploration.space))


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    return function if inspect.isfunction(function) else type(function)


def _listed(configs: Any) -> list[Config]:
    if isinstance(configs, Mapping) or not isinstance(configs, Iterable):
        raise ArgumentError(f"configs must be a list of triton.Config or of dicts, not {configs!r}")
    listed = list(configs)
    if not listed:
        raise ArgumentError("configs is empty")
    for config in listed:
        if not isinstance(config, triton.Config | Mapping):
            raise ArgumentError(f"a config must be a triton.Config or a dict, not {config!r}")
    return listed


def _arguments(key: Any) -> dict[str, Any]:
    if not isinstance(key, Mapping) or not all(isinstance(name, str) for name in key):
        raise ArgumentError(f'key looks like {{"M": 16}}, not {key!r}')
    for name, value in key.items():
        if not _is_plain(value):
            raise ArgumentError(
                f"key[{name!r}] must be a number, a string, a dtype or a tuple of them, "
                f"not a {type(value).__name__}"
            )
    return {name: describe(value) for name, value in key.items()}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    is_numpy_scalar = getattr(value, "shape", None) == () and not isinstance(value, Tensor)
    return isinstance(value, PLAIN) or is_numpy_scalar


def _tensors(given: Any, what: str) -> list[Tensor]:
    is_one = isinstance(given, Tensor | str) or not isinstance(given, Iterable)
    tensors = [given] if is_one else list(given)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{what} must hold tensors, not {tensor!r}")
    return tensors
