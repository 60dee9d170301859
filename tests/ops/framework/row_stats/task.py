import torch

from tilewright._core.launch import Int, Launch, Plan, Pointer
from tilewright._core.search.ranking import Ranking
from tilewright._core.trial import Candidate
from tilewright._tuner.task import Task
from tilewright.ops._framework.tensors import random_like

from . import SPEC

X, SUMS, PEAKS = range(3)


def in_pytorch(x, *_):
    return x.float().sum(1), x.float().amax(1)


class RowStatsTask(Task):
    op, version = SPEC.name, SPEC.version
    output_slots = (SUMS, PEAKS)

    def kernels(self, effort):
        width = self.problem.x.shape[1]
        return Ranking.of(
            {Candidate("triton", "row", (("block", n),)): 5 + width / n for n in (32, 128)}
        )

    def plan_for(self, problem, candidate):
        x, block = problem.x, dict(candidate.params)["block"]
        args = {
            "x": Pointer(X, x.dtype, x.item_bytes),
            "sums": Pointer(SUMS, "fp32"),
            "peaks": Pointer(PEAKS, "fp32"),
            "width": Int(x.shape[1]),
            "row_stride": Int(x.strides[0], wide=True),
            "col_stride": Int(x.strides[1], wide=True),
            "BLOCK": block,
        }
        return Plan(
            (Launch(f"{__package__}.kernels:row_stats", x.shape[0], args, {"num_warps": 1}),)
        )

    def vendors(self, has_rivals):
        return {Candidate("torch", "reductions"): 20.0}

    def torch_route(self, candidate, where):
        return in_pytorch

    def sample_inputs(self, where, generator):
        x = random_like(self.problem.x, where, generator)
        return [x, *(torch.empty(len(x), dtype=torch.float32, device=where) for _ in range(2))]

    def find_fault(self, values, result):
        x, (sums, peaks) = values[X].double(), result
        is_right = (sums - x.sum(1)).abs() <= 1e-5 * x.abs().sum(1)
        return None if (is_right & (peaks == x.amax(1))).all() else "it differs from fp64"
