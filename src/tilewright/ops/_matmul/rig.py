"""The data that candidates are tried on."""

from collections.abc import Mapping
from functools import partial
from math import nan

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._gpu.timer import Run
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.config import Config
from tilewright.ops._matmul.plan import make_plan
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.reference import find_fault
from tilewright.ops._matmul.tensors import memory_of, stand_in


class MatmulRig:
    """Random inputs, since the caller's may be zeros: those run faster and hide mistakes.

    Inputs in `borrowed` are read where they are instead, and `problem` must describe them.
    """

    def __init__(
        self, problem: Matmul, device: Device, where: torch.device, borrowed: Mapping[str, Tensor]
    ) -> None:
        self._problem, self._device, self._where = problem, device, where
        generator = torch.Generator(where).manual_seed(0)
        self.tensors = dict(borrowed)
        for name, operand in problem.operands.items():
            if name not in borrowed:
                self.tensors[name] = stand_in(operand, where, None if name == "out" else generator)
        if "b" not in borrowed:
            # Sums near 1 keep fp16 in range, and make a missing bias or activation show.
            memory_of(self.tensors["b"]).mul_(problem.k**-0.5)
        self._alpha = 0.75 if problem.has_alpha else 1
        self._beta = -1.5 if problem.has_beta else 1

    def bind(self, candidate: Candidate) -> Run:
        problem = self._problem
        tensors = {n: t[0] if problem.batch == 1 else t for n, t in self.tensors.items()}
        if problem.bias and problem.bias.strides[1] == 0:
            tensors["bias"] = tensors["bias"][0]  # PyTorch fuses a bias only if it is a vector
        if candidate.backend == "torch":
            call = vendor.route(candidate, problem.activation, tensors["out"].dtype)
        else:
            plan = make_plan(problem, Config.of(candidate), self._device)
            call = program.load(plan, self._device, self._where)
        slots = map(tensors.get, ("a", "b", "bias", "residual", "out"))
        return partial(call, *slots, self._alpha, self._beta)

    def check(self, run: Run) -> str | None:
        self.tensors["out"].fill_(nan)
        run()
        return find_fault(self._problem, self.tensors, self._alpha, self._beta)
