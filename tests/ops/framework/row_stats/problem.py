from dataclasses import dataclass

from tilewright._core.problem import Problem, View


@dataclass(frozen=True)
class RowStats(Problem):
    x: View

    @property
    def flops(self):
        return 2 * self.x.shape[0] * self.x.shape[1]

    def __str__(self):
        return "row_stats {}x{} {}".format(*self.x.shape, self.x.dtype)
