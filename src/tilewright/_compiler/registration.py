"""What `torch.compile` is told on import: our backend's name, and what our users' kernels write."""

import sys
from typing import Any

from tilewright._core.imports import after_import

NAME = "tilewright"
REGISTRY = "torch._dynamo.backends.registry"
LOWERINGS = "torch._inductor.ir"


def backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
    from tilewright._compiler.backend import compile_graph  # imports Inductor

    return compile_graph(graph, example_inputs, **options)


def register() -> None:
    """Importing Dynamo takes seconds, so this waits for someone else to."""
    after_import(REGISTRY, _enter)
    after_import(LOWERINGS, _protect_data)


def _enter() -> None:
    from importlib.metadata import EntryPoint

    # register_backend would clash with the entry point, whose loading imports this package.
    entry = EntryPoint(NAME, f"{__name__}:backend", "torch_dynamo_backends")
    getattr(sys.modules[REGISTRY], "_BACKENDS", {}).setdefault(NAME, entry)


def _protect_data() -> None:
    """Inductor tunes a user's kernel on the caller's tensors, and saves only `restore_value`.

    A kernel that tunes our way need not give that, so it is filled in, under any backend.
    """
    ir = sys.modules[LOWERINGS]
    launch = getattr(ir, "UserDefinedTritonKernel", None)
    if launch is None or (describe := getattr(launch, "get_kernel_and_metadata", None)) is None:
        return

    def describe_with_writes(self: Any) -> tuple[Any, ...]:
        from tilewright._autotune.lookup import is_ours  # imports Triton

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
