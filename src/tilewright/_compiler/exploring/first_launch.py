"""Stands in for a graph's large kernels until each has been launched, and chooses its config then.

The wrapper finds a kernel among its globals at every launch. So the stand-in puts the winner in its
own place, and later launches cost nothing more.
"""

import logging
from contextlib import AbstractContextManager
from math import prod
from typing import Any

import torch

from tilewright._compiler.exploring.space import OWN
from tilewright._compiler.exploring.tunable import GeneratedTunable
from tilewright._core import settings
from tilewright._core.patches import GENERATED_KERNELS
from tilewright._gpu.probe import probe
from tilewright._gpu.snapshot import is_alive
from tilewright._torch import generated_kernels
from tilewright._torch.backward import carried
from tilewright._torch.generated_kernels import GeneratedKernel
from tilewright._torch.machinery import unobserved
from tilewright._tuner import policy
from tilewright._tuner.tunable import Urgency

logger = logging.getLogger("tilewright")

MIN_ELEMENTS = 2**22  # a kernel with fewer takes little longer than its launch


def explore_at_first_launch(module: dict[str, Any]) -> None:
    """Put a stand-in for each large kernel among the globals of a graph's module."""
    stand_ins: list[StandIn] = []
    for name, value in list(module.items()):
        kernel = GeneratedKernel.of(value)
        if kernel and prod(kernel.sizes.values()) >= MIN_ELEMENTS:
            module[name] = StandIn(kernel, module, name, stand_ins)
            stand_ins.append(module[name])


class StandIn:
    def __init__(
        self, kernel: GeneratedKernel, module: dict[str, Any], name: str, waiting: list["StandIn"]
    ) -> None:
        """`waiting` lists those of the same graph that have not started compiling."""
        self._kernel, self._module, self._name, self._waiting = kernel, module, name, waiting
        self._tunable: GeneratedTunable | None = None

    def run(self, *args: Any, stream: int, **kwargs: Any) -> Any:
        autotuner, is_final = self._kernel.autotuner, True
        with _callers_settings(), unobserved():
            config = settings.current()
            bits_matter = config.bitwise or config.batch_invariant
            if config.explore is not False and not bits_matter and not GENERATED_KERNELS.fault:
                self._start_whole_graph()
                if (tunable := self._tunable) and not kwargs:
                    autotuner, is_final = _choose(tunable.for_launch(args, stream))
        if is_final:
            self._module[self._name], self._tunable = autotuner, None
        return autotuner.run(*args, stream=stream, **kwargs)

    def _start_whole_graph(self) -> None:
        waiting, self._waiting[:] = list(self._waiting), []
        with GENERATED_KERNELS.guard():
            for stand_in in waiting:
                stand_in.start_compiling()

    def start_compiling(self) -> None:
        """Have Inductor's workers, which are idle by now, compile what the launch will need."""
        index = self._kernel.device_index
        where = torch.device("cpu") if index is None else torch.device("cuda", index)
        device = probe(where)
        if device is None or device.is_amd:
            return
        self._tunable = tunable = GeneratedTunable(self._kernel, device, where)
        stored = policy.lookup(tunable)
        if stored is None:
            tunable.build(policy.first_needed(tunable), Urgency.BACKGROUND)
        elif generated_kernels.workers_are_ready():  # which takes longer than loading one here
            tunable.build([stored.candidate], Urgency.BACKGROUND)


def _choose(tunable: GeneratedTunable) -> tuple[Any, bool]:
    """Give the autotuner to launch, and say whether the choice will hold."""
    try:
        choice = policy.resolve(tunable)
        return tunable.autotuner_of(choice.candidate), not choice.is_provisional
    except Exception as error:  # if the launch is at fault, it will say so itself
        if not is_alive(tunable.where):
            raise
        logger.info("cannot explore %s: %r", tunable, error)
        return tunable.autotuner_of(OWN), True
    finally:
        tunable.drop_arguments()


def _callers_settings() -> AbstractContextManager[None]:
    return settings.overriding(**carried() or {})
