"""Each way of calling a kernel gets generated code, so that a warm launch builds no dicts."""

from collections.abc import Callable, Hashable, Iterable
from itertools import takewhile
from keyword import iskeyword
from typing import Any

from triton.runtime import JITFunction

from tilewright._autotune.space import LAUNCH_OPTIONS
from tilewright._triton.jit import compiler_options, constexprs_of, innermost
from tilewright._triton.preset import Preset

IN_EVERY_CONFIG = ("num_warps", "num_stages")
RUN_TAKES = "config, grid, warmup, args, kwargs"
AS_GIVEN = "*args, grid=grid, warmup=warmup, **kwargs, **config.all_kwargs()"


class Binding:
    """A binding serves the calls with this many positional arguments, and these keywords."""

    def __init__(self, tuner: Any, positions: int, keywords: Iterable[str]) -> None:
        self._kernel, self._names = tuner.fn, tuner.arg_names
        # From an argument's name to the expression that reads it.
        self._positional = {name: f"args[{i}]" for i, name in enumerate(self._names[:positions])}
        self._keywords = {name: f"kwargs[{name!r}]" for name in keywords}
        self._has_extra_positions = positions > len(self._names)
        self.has_launch_options = not self._keywords.keys().isdisjoint(LAUNCH_OPTIONS)
        # Every config has these too, which Triton's own autotuner takes for an error.
        self.overrules_config = not self._keywords.keys().isdisjoint(IN_EVERY_CONFIG)
        self.quick_key = self._quick_key(tuner)
        self.run: Callable[..., Any] = self._learn  # for a plain config of a plain kernel

    def _quick_key(self, tuner: Any) -> Callable[..., tuple[Hashable, ...]]:
        """The key has the values and dtypes that decide the config, always in one order."""
        given = self._positional | self._keywords
        constant = constexprs_of(innermost(tuner))
        keys = [name for name in tuner.keys if name in self._names]
        # A key's value implies its dtype, and each part costs every launch about 0.1 us.
        typed = [name for name in self._names if name not in constant and name not in keys]
        parts = [given.get(name, "...") for name in keys]
        parts += [f"getattr({given.get(name)}, 'dtype', None)" for name in typed]
        return _function("args, kwargs", f"({''.join(part + ', ' for part in parts)})")

    def _learn(self, config: Any, *rest: Any) -> Any:
        """`run` will test for this config's names first: a look-up by them would cost 1 us."""
        tuned = [*config.kwargs]
        tests = [f"len(config.kwargs) == {len(tuned)}", *(f"{n!r} in config.kwargs" for n in tuned)]
        launch = f"kernel.run({self._arguments(tuned)})"
        result = f"{launch} if {' and '.join(tests)} else otherwise({RUN_TAKES})"
        self.run = _function(RUN_TAKES, result, kernel=self._kernel, otherwise=self.run)
        return self.run(config, *rest)

    def _arguments(self, tuned: list[str]) -> str:
        """Arguments go by position where that means the same, which Triton binds faster."""
        chosen = {name: f"config.kwargs[{name!r}]" for name in tuned}
        chosen |= {name: f"config.{name}" for name in ("num_warps", "num_stages")}
        # Else Triton's default, 1, is quicker left unsaid.
        if "num_ctas" in (*self._names, *self._keywords, *tuned):
            chosen["num_ctas"] = "config.num_ctas"
        named = self._keywords | chosen | {"grid": "grid", "warmup": "warmup"}
        every = [*self._positional, *self._keywords, *chosen, "grid", "warmup"]
        if self._has_extra_positions or len(set(every)) < len(every) or not _are_names(named):
            return AS_GIVEN  # for Python or Triton to refuse
        return _by_position(self._names, len(self._positional), named)


def _are_names(keywords: Iterable[str]) -> bool:
    """Whether these can be written as keywords in Python's source."""
    return all(name.isidentifier() and not iskeyword(name) for name in keywords)


def _by_position(names: list[str], positions: int, named: dict[str, str]) -> str:
    """Write out a call's arguments. Those that are `named` go by position where they can."""
    # An argument named like a compiler option sets that option too, but only as a keyword.
    movable = named.keys() - compiler_options()
    moved = takewhile(movable.__contains__, names[positions:])
    arguments = [*(f"args[{i}]" for i in range(positions)), *map(named.pop, moved)]
    return ", ".join(arguments + [f"{name}={value}" for name, value in named.items()])


def launch_with(
    kernel: Any, positions: int, keywords: Iterable[str], options: dict[str, Any]
) -> Callable[..., Any]:
    """Generate `(grid, args, kwargs)`, which launches with other launch options than the call's."""
    named = {name: f"kwargs[{name!r}]" for name in keywords}
    arguments = "*args, **kwargs | options"
    # A heuristic or a hook may look for an argument among the keywords.
    if type(kernel) is JITFunction and not kernel.pre_run_hooks and _are_names(named):
        arguments = _by_position(kernel.arg_names, positions, named)
        kernel = Preset(kernel, options) if options else kernel
    launch = f"kernel.run({arguments}, grid=grid, warmup=False)"
    return _function("grid, args, kwargs", launch, kernel=kernel, options=options)


def wide_key(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Hashable]:
    """Generate the key of an explored kernel, for calls of this form.

    It has the author's key, the constants, the launch options, the tensors' types, and the size
    of the first tensor to within a factor of four.
    """
    values = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    given = {name: f"args[{i}]" for i, name in enumerate(tuner.arg_names[: len(args)])}
    given |= {name: f"kwargs[{name!r}]" for name in kwargs}
    exact = {*tuner.keys, *constexprs_of(innermost(tuner)), *kwargs.keys() - tuner.arg_names}
    parts = []
    for name, read in given.items():
        if hasattr(values[name], "dtype") or (values[name] is None and name not in exact):
            parts.append(f"getattr({read}, 'dtype', None)")
            if name in tuner.keys:
                parts.append(f"getattr({read}, 'shape', None)")
        elif name in exact:
            parts.append(read)
    for name in [name for name in tuner.arg_names if hasattr(values.get(name), "nbytes")][:1]:
        parts.append(f"getattr({given[name]}, 'nbytes', 0).bit_length() // 2")
    return _function("args, kwargs", f"({''.join(part + ', ' for part in parts)})")


def _function(parameters: str, result: str, **scope: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = eval(f"lambda {parameters}: {result}", scope)
    return function
