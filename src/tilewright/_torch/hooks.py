"""Changes Dynamo and Inductor when someone else imports them, since importing takes seconds."""

import importlib
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright._core.imports import after_import
from tilewright._core.patches import BACKEND_NAME, RESTORED_WRITES

REGISTRY = "torch._dynamo.backends.registry"
LOWERINGS = "torch._inductor.ir"
# Inductor does not count these methods of a descriptor among a kernel's writes.
UNSEEN_WRITES = re.compile(r"(?<!\btl)\.(atomic_\w+|scatter)\(")


def add_backend(name: str, target: str) -> None:
    """Name a backend. `register_backend` would clash with the entry point, which imports us."""
    after_import(REGISTRY, partial(_enter_backend, name, target))


def restore_writes_of(is_ours: Callable[[Any], bool]) -> None:
    """Tell Inductor what the kernels that tune our way write, under any backend.

    It times a user's kernel on the caller's tensors, and saves only `restore_value`, which such a
    kernel need not give.
    """
    after_import(LOWERINGS, partial(_wrap_lowering, is_ours))


def restores_writes() -> bool:
    """Whether `restore_writes_of` works. This imports Inductor."""
    with RESTORED_WRITES.guard():
        importlib.import_module(LOWERINGS)
    return RESTORED_WRITES.fault is None


def graph_breaks() -> Counter[str]:
    """Count the times that Dynamo has given up, under any backend, by reason and first hint."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    found: Counter[str] = Counter()
    for kind in ("graph_break", "unimplemented"):  # a break may be among both
        of_kind: Counter[str] = Counter()
        for message, count in counters.get(kind, {}).items():
            reason, *lines = (line.strip() for line in str(message).splitlines() or [""])
            hints = [line for line in lines if line.startswith("Hint:")]
            of_kind[". ".join([reason, *hints[:1]])] += count
        found |= of_kind
    return found


def _enter_backend(name: str, target: str) -> None:
    from importlib.metadata import EntryPoint

    with BACKEND_NAME.guard():
        point = EntryPoint(name, target, "torch_dynamo_backends")
        sys.modules[REGISTRY]._BACKENDS.setdefault(name, point)


def _wrap_lowering(is_ours: Callable[[Any], bool]) -> None:
    with RESTORED_WRITES.guard():
        ir = sys.modules[LOWERINGS]
        kind = ir.UserDefinedTritonKernel
        describe = kind.get_kernel_and_metadata
        if "mutable_args" not in kind.__init__.__code__.co_names:
            raise AttributeError("a launch has no `mutable_args`")

        def describe_with_writes(launch: Any) -> tuple[Any, ...]:
            kernel, configs, restored, *others = describe(launch)
            # The first call comes from its constructor, before the writes are known.
            if len(configs) < 2 or not hasattr(launch, "mutable_args") or not is_ours(kernel):
                return kernel, configs, restored, *others
            written = None
            with RESTORED_WRITES.guard():
                written = _written_arguments(ir, launch, kernel)
            if written is None:  # with one config, nothing is timed
                launch.grid = launch.grid[:1]
                return kernel, configs[:1], restored, *others
            return kernel, configs, list(dict.fromkeys([*restored, *written])), *others

        kind.get_kernel_and_metadata = describe_with_writes


def _written_arguments(ir: Any, launch: Any, kernel: Any) -> list[str] | None:
    """The result is None if Inductor cannot save them all: it copies no descriptor's tensor."""
    if UNSEEN_WRITES.search(kernel.src):
        return None
    buffers, names = {tensor.get_name() for tensor in launch.mutable_args}, []
    for name, argument in launch.kwargs.items():
        if isinstance(argument, ir.TMADescriptor):
            if argument.get_tensor().get_name() in buffers:
                return None
        elif isinstance(argument, ir.IRNode) and argument.maybe_get_name() in buffers:
            names.append(name)
    return names
