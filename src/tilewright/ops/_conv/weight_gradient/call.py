"""`WeightCall` states the problem that a call for the weights' gradient stands for."""

from functools import partial
from math import prod

from tilewright._core.device import Device
from tilewright._tuner.task import Route
from tilewright.ops._conv.call import ImagesCall
from tilewright.ops._conv.tensors import describe
from tilewright.ops._conv.vendor import Knobs
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._conv.weight_gradient.task import WeightTask, by_pytorch
from tilewright.ops._framework.call import Rewriting


class WeightCall(ImagesCall):
    """Only backward passes make these, so `check_arguments` is brief."""

    slots = ("x", "grad", "", "", "out")
    required = slots[:2]
    option_names = ("kernel_size", "stride", "padding", "dilation", "groups", "channels_last")
    parameters = "Tensor x, Tensor grad, int[] kernel_size, int[] stride, int[] padding, "
    parameters += "int[] dilation, int groups, *, bool channels_last"
    is_optional = True

    @property
    def knobs(self) -> Knobs:
        return Knobs._make(map(self.options.get, Knobs._fields))

    @property
    def channels_last(self) -> bool:
        return bool(self.options["channels_last"])

    @property
    def result_shape(self) -> tuple[int, ...]:
        x, grad = self.values[:2]
        return grad.shape[1], x.shape[1] // self.options["groups"], *self.options["kernel_size"]

    def flops(self) -> int:
        return 2 * prod(self.values[1].shape) * prod(self.result_shape[1:])

    def check_arguments(self) -> None:
        (x, grad), (stride, padding, dilation, groups, _) = self.values[:2], self.knobs
        self.check_rank("x", len(self.result_shape))
        self.check_dtype("grad", (x.dtype,))
        axes = zip(x.shape[2:], self.result_shape[2:], stride, padding, dilation, strict=True)
        sides = ((size + 2 * p - (k - 1) * d - 1) // s + 1 for size, k, s, p, d in axes)
        self.check_shape("grad", (x.shape[0], grad.shape[1], *sides))
        if x.shape[1] % groups or grad.shape[1] % groups:
            self.refuse("groups", f"must divide the channels and the filters, and is {groups}")

    def rewriting(self) -> Rewriting | None:
        grad = self.values[1]
        if not grad.numel() or describe(grad).by_pixel:
            return None
        return lambda x, grad, *rest: (x, grad.contiguous(), *rest), None

    def plain_route(self) -> Route:
        return partial(by_pytorch, self.knobs, self.result_shape, self.channels_last, None)

    def task(self, device: Device) -> WeightTask:
        x, grad = map(describe, self.values[:2])
        problem = WeightGradient(x, self._dense_result(), grad, **self._options_of_problem(device))
        return WeightTask(problem, device)
