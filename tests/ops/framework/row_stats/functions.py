import torch

from tilewright._core.problem import View
from tilewright.ops._framework.call import Call, Result
from tilewright.ops._framework.dispatch import define, run
from tilewright.ops._framework.tensors import view_of

from .problem import RowStats
from .task import RowStatsTask, in_pytorch


class RowStatsCall(Call):
    slots = ("x", "sums", "peaks")
    required, outputs = slots[:1], slots[1:]
    parameters = "Tensor x, *"

    def check_arguments(self):
        self.check_rank("x", 2)
        if self.tensors["x"].shape[1] == 0:
            self.refuse("x", "must have at least one column")

    @property
    def results(self):
        return [Result((self.tensors["x"].shape[0],), torch.float32)] * 2

    def task(self, device):
        return RowStatsTask(RowStats(view_of(View, self.tensors["x"])), device)

    def plain_route(self):
        return in_pytorch


def row_stats(x):
    """The results are the sum and the largest value of each row, in fp32."""
    return run(RowStatsCall, "row_stats", (), x, None, None)


define(RowStatsCall, row_stats)
