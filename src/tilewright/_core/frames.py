"""Gives deeply recursive code, such as Triton's compiler, room for its frames.

From 3.11 Python keeps frames in chunks of 16 KB. Some releases map and unmap a chunk each time that
a call crosses into it: on 3.11, about a sixth of the time in which our kernels compile.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# A frame of just over 1 MB gets a chunk of 2 MB, and the frames above it get the rest.
SLOTS = 2**17


def with_room(function: Callable[[], Result]) -> Result:
    """Call the function, with 1 MB at hand for the frames of all that it calls."""
    return function()


with_room.__code__ = with_room.__code__.replace(co_stacksize=SLOTS)
