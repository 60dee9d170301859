"""Makes the backend known to `torch.compile` without an entry point, as from a bare checkout."""

import sys
from typing import Any

from tilewright._core.imports import after_import

NAME = "tilewright"
REGISTRY = "torch._dynamo.backends.registry"


def backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
    from tilewright._compiler.backend import compile_graph  # imports Inductor

    return compile_graph(graph, example_inputs, **options)


def register() -> None:
    """Importing Dynamo takes seconds, so this waits for someone else to."""
    after_import(REGISTRY, _enter)


def _enter() -> None:
    from importlib.metadata import EntryPoint

    # register_backend would clash with the entry point, whose loading imports this package.
    entry = EntryPoint(NAME, f"{__name__}:backend", "torch_dynamo_backends")
    getattr(sys.modules[REGISTRY], "_BACKENDS", {}).setdefault(NAME, entry)
