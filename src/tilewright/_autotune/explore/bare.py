"""Launches a kernel that has no autotuner, with the launch options that exploring has found."""

from collections.abc import Callable
from functools import cache
from typing import Any

import triton
from triton.errors import TritonError
from triton.runtime import Autotuner, JITFunction
from triton.runtime.autotuner import Heuristics
from triton.runtime.interpreter import InterpretedFunction

from tilewright._autotune.binding import launch_with
from tilewright._autotune.explore.explorer import Explorer
from tilewright._autotune.kernel import KernelDefinition
from tilewright._autotune.space import LAUNCH_OPTIONS
from tilewright._torch.machinery import never_trace
from tilewright._torch.switches import is_deterministic
from tilewright._triton import interpreter, jit
from tilewright._tuner.options import Options

DEFAULTS = triton.Config({})  # of the launch options that a call leaves out


def launcher(kernel: Any) -> Callable[..., Any]:
    """Make the function that stands in for `kernel[grid]`, once it is bound to a grid."""
    explorer = explorer_of(kernel)
    forms = explorer.forms if explorer else {}

    def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A settled pick is looked up here, as each call would add a tenth of a microsecond.
        try:
            key_of, known = forms[(len(args), *kwargs) if kwargs else len(args)]
            pick = known[key_of(args, kwargs)].settled
        except (KeyError, TypeError):
            pick = None
        if explorer is not None and not is_deterministic():
            if pick is None:
                pick = explorer.pick(DEFAULTS, grid, args, kwargs)
            else:
                pick.row.calls += 1
            if pick.launch is None:
                pick.launch = launch_with(kernel, len(args), kwargs, pick.changes)
            try:
                return pick.launch(grid, args, kwargs)
            except TritonError as error:
                pick.give_up(error)
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)

    never_trace(launch)
    return launch


def explorer_of(kernel: Any) -> Explorer | None:
    """Make the explorer of a plain kernel, or of heuristics around one. Others have none."""
    inner = kernel
    while type(inner) is Heuristics:
        inner = inner.fn
    if type(inner) not in (JITFunction, InterpretedFunction):
        return None
    if not set(LAUNCH_OPTIONS).isdisjoint(kernel.arg_names):  # its code may count on their values
        return None
    if inner.fn.__module__.startswith("tilewright.ops"):
        return None
    if type(inner) is InterpretedFunction:
        interpreter.install_fixes()
    elif not jit.targets_cuda():  # whose defaults may be others
        return None
    tuner = Autotuner(kernel, kernel.arg_names, [DEFAULTS], [], None, None)
    return Explorer(tuner, cache(lambda: KernelDefinition(tuner, Options(), is_bare=True)))
