"""Puts back what a training step changes besides tensors' contents.

That is each leaf's `.grad`, each optimiser's state, and the state of the random generators.
"""

import gc
import sys
import threading
from collections.abc import Iterable
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tilewright._torch.backward import leaf_being_accumulated
from tilewright._tuner.memory import Memory


class TrainingState:
    """Saves each part as a call first touches it, and restores it whenever the guard resets."""

    def __init__(self, memory: Memory) -> None:
        # `zero_grad` drops a gradient before any operator shows its leaf, so all are noted now.
        self._gradients = _existing_gradients()
        self._leaves: dict[int, Tensor] = {}  # that the calls have touched, by their ids
        self._optimisers: dict[Optimizer, dict[Any, dict[str, Any]]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._thread = threading.get_ident()
        self._note_generator(torch.default_generator)
        if memory.where.type == "cuda":
            self._note_generator(torch.cuda.default_generators[memory.where.index])
        memory.hold(register_optimizer_step_pre_hook(self._before_step))
        memory.on_reset(self._restore)

    def note(self, tensors: Iterable[Tensor], generator: torch.Generator | None = None) -> None:
        """Take in what an operator or a kernel is given."""
        for tensor in (*tensors, leaf_being_accumulated()):
            if tensor is not None and tensor.requires_grad and tensor.is_leaf:
                self._leaves[id(tensor)] = tensor
        if generator is not None:
            self._note_generator(generator)

    def note_cleared_gradients(self) -> None:
        """Take in the leaves that a call has cleared, and not used."""
        self.note(leaf for leaf, _ in self._gradients.values() if leaf.grad is None)

    def new_gradients(self) -> list[Tensor]:
        """List the gradients that the last call has left in place of the caller's."""
        found = ((leaf.grad, self._first_gradient(leaf)) for leaf in self._leaves.values())
        return [now for now, first in found if now is not None and now is not first]

    def _before_step(self, optimiser: Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread and optimiser not in self._optimisers:
            self._optimisers[optimiser] = {p: dict(state) for p, state in optimiser.state.items()}

    def _note_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()

    def _first_gradient(self, leaf: Tensor) -> Tensor | None:
        return self._gradients[id(leaf)][1] if id(leaf) in self._gradients else None

    def _restore(self) -> None:
        for leaf in self._leaves.values():
            leaf.grad = self._first_gradient(leaf)
        for optimiser, states in self._optimisers.items():
            optimiser.state.clear()
            optimiser.state.update({parameter: dict(state) for parameter, state in states.items()})
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)


def _existing_gradients() -> dict[int, tuple[Tensor, Tensor]]:
    """Find every leaf that has a gradient, and give both under the leaf's id."""
    kinds = [Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    tensors = [item for item in _live_objects() if type(item) in wanted]
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    return {id(leaf): (leaf, leaf.grad) for leaf in leaves if leaf.grad is not None}


def _live_objects() -> list[Any]:
    """List the objects that the collector tracks, with those that `gc.freeze` has hidden."""
    # No tensor is older than its class, so none is frozen unless that is.
    if not gc.get_freeze_count() or any(item is Tensor for item in gc.get_objects()):
        return gc.get_objects()
    # Unfreezing cannot be undone, so they are reached through what refers to them.
    frames = [frame for top in sys._current_frames().values() for frame, _ in walk_stack(top)]
    variables = [[*frame.f_locals.values()] for frame in frames if frame.f_globals is not globals()]
    frames.clear()  # this one is among them
    found = gc.get_objects()
    found += [sys.modules, *variables]
    seen = set(map(id, found))
    for item in found:
        for other in gc.get_referents(item):
            if gc.is_tracked(other) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found
