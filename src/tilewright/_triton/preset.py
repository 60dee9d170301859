"""Gives a kernel launch options that cost its launches nothing.

Triton binds every option of a launch and writes it into a key, at 0.3 us or more for each.
"""

from collections import defaultdict
from typing import Any

from triton.runtime import JITFunction


class Preset(JITFunction):  # type: ignore[misc]
    """The same kernel, which compiles with `options` in the place of its launches' own.

    It shares all the kernel's attributes but the compiled code. Should a Triton not ask
    `_pack_args`, it runs as the launch says, which is only slower.
    """

    __slots__ = ("_options", "device_caches")  # which come before the shared dict

    def __init__(self, kernel: JITFunction, options: dict[str, Any]) -> None:
        self.__dict__ = kernel.__dict__  # type: ignore[misc]
        self._options = options
        self.device_caches: dict[int, Any] = defaultdict(self.create_binder)

    def _pack_args(self, backend: Any, kwargs: dict[str, Any], *others: Any) -> Any:
        return super()._pack_args(backend, kwargs | self._options, *others)
