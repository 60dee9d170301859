"""These change Dynamo and Inductor when someone else imports them, since that takes seconds."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright._core.imports import after_import

REGISTRY = "torch._dynamo.backends.registry"
LOWERINGS = "torch._inductor.ir"


def add_backend(name: str, target: str) -> None:
    """`register_backend` would clash with the entry point, whose loading imports this package."""

    def enter() -> None:
        from importlib.metadata import EntryPoint

        point = EntryPoint(name, target, "torch_dynamo_backends")
        getattr(sys.modules[REGISTRY], "_BACKENDS", {}).setdefault(name, point)

    after_import(REGISTRY, enter)


def restore_writes_of(is_ours: Callable[[Any], bool]) -> None:
    """Inductor tunes a user's kernel on the caller's tensors, and saves only `restore_value`.

    A kernel that tunes our way need not give that, so it is filled in, under any backend.
    """
    after_import(LOWERINGS, partial(_wrap_lowering, is_ours))


def _wrap_lowering(is_ours: Callable[[Any], bool]) -> None:
    ir = sys.modules[LOWERINGS]
    launch = getattr(ir, "UserDefinedTritonKernel", None)
    if launch is None or (describe := getattr(launch, "get_kernel_and_metadata", None)) is None:
        return

    def describe_with_writes(self: Any) -> tuple[Any, ...]:
        kernel, configs, restored, *others = describe(self)
        if len(configs) > 1 and is_ours(kernel):
            written = {tensor.get_name() for tensor in getattr(self, "mutable_args", ())}
            restored = restored + [
                name
                for name, argument in self.kwargs.items()
                if isinstance(argument, ir.IRNode)
                and not isinstance(argument, ir.TMADescriptor)  # which Inductor cannot copy
                and argument.maybe_get_name() in written
                and name not in restored
            ]
        return kernel, configs, restored, *others

    launch.get_kernel_and_metadata = describe_with_writes
