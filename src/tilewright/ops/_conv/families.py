"""A depthwise convolution has two families of its own. `space.py` and `work.py` shape them."""

from typing import Any

from tilewright.ops._gemm.families import Pointer


class Depthwise(Pointer):
    """A thread makes a strip of outputs, and reads each of their inputs once."""

    name = kernel = "depthwise"

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.depthwise_args())


class Sliding(Pointer):
    """A thread holds one channel's filter, and moves down the image."""

    name = kernel = "sliding"

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.sliding_args())


DEPTHWISE, SLIDING = Depthwise(), Sliding()
