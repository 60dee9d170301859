"""`torch.compile` learns our backend's name on import, and what our users' kernels write."""

from typing import Any

from tilewright._torch.hooks import add_backend, restore_writes_of


def backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
    from tilewright._compiler.backend import compile_graph  # imports Inductor

    return compile_graph(graph, example_inputs, **options)


def register() -> None:
    add_backend("tilewright", f"{__name__}:backend")
    restore_writes_of(_is_ours)


def _is_ours(kernel: Any) -> bool:
    from tilewright._autotune.lookup import is_ours  # imports Triton

    return is_ours(kernel)
