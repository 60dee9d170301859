"""`tilewright.explain` of a user's kernel: its stored searches on this machine's card."""

from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import Autotuner

from tilewright._autotune.call import device_at
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.kernel import KernelDefinition
from tilewright._core.store.folder import holds_on
from tilewright._explain.search import SHOWN, Search, search_of
from tilewright._gpu.probe import current_gpu
from tilewright._triton.jit import is_interpreted
from tilewright._tuner import policy
from tilewright._tuner.keys import platform_key
from tilewright._tuner.options import Options


@dataclass(frozen=True, repr=False)
class KernelExplanation:
    kernel: str
    searches: tuple[Search, ...]

    def table(self, top: int = SHOWN) -> str:
        nothing = f"{self.kernel} has no results here. Launch it, with several configs or explored."
        return "\n\n".join(search.table(top) for search in self.searches) or nothing

    def __repr__(self) -> str:
        return self.table()


def explain_kernel(kernel: Any) -> KernelExplanation:
    """Read what is stored for a kernel's present code. Nothing is compiled or launched."""
    definition = _definition_of(kernel)
    store = definition.private_store or policy.open_store(definition.name)
    here = platform_key(device_at(current_gpu() or torch.device("cpu"), is_interpreted(kernel)))
    # Under a bundle, a key may come twice, and release 0.1's keys name torch as well.
    entries = {}
    for entry in sorted(store.entries(), key=lambda entry: "torch" not in entry.key):
        if holds_on(entry.key, here | definition.fields):
            entries[str(sorted((entry.key | {"torch": None}).items()))] = entry
    searches = filter(None, map(search_of, entries.values()))
    in_order = sorted(searches, key=lambda search: (len(search.call), search.call))
    return KernelExplanation(definition.name, tuple(in_order))


def _definition_of(kernel: Any) -> KernelDefinition:
    layer = kernel
    while hasattr(layer, "run"):
        if isinstance(layer, Autotuner):
            return current_state(layer).definition(layer)
        layer = layer.fn
    stand_in = Autotuner(kernel, kernel.arg_names, [], [], None, None)  # as exploring gives it
    return KernelDefinition(stand_in, Options(), is_bare=True)
