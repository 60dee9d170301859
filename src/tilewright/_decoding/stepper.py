"""Compiles a decoding step, captures it with its sampler, and keeps the graphs for later requests.

A graph has addresses and constants built in. So each request first asks Dynamo which compiled step
it would now run, and on which tensors. New weights or a switched adapter then get a new graph.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tilewright._compiler.registration import backend
from tilewright._core import settings
from tilewright._decoding.request import NotUnderstoodError, Request, require
from tilewright._decoding.sampler import Sampler
from tilewright._decoding.state import State

MAX_GRAPHS = 8  # of a state: one for each way of sampling
MAX_COMPILATIONS = 64  # for all models and batch sizes together
KEPT_BYTES_FACTOR = 3  # a model's states together, over the largest of them

Replay = Callable[[], None]

_is_asking: ContextVar[bool] = ContextVar("tilewright_asking", default=False)
_serials = count()


class _Answer(Exception):
    """Ends a call of the compiled step before anything has run, with what it would have run on."""


def _answering_backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
    compiled, serial = backend(graph, example_inputs), next(_serials)

    def run(*args: Any) -> Any:
        if _is_asking.get():
            raise _Answer(serial, args)
        return compiled(*args)

    return run


@cache
def _compiled_step() -> Callable[[State, Any], None]:
    return torch.compile(State.step, backend=_answering_backend, fullgraph=True, dynamic=False)


class Stepper:
    """One state, and its graphs. It does not hold the model, which may be freed before it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._step: Hashable = None  # that the graphs have captured
        self._graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph] = OrderedDict()

    def prepare(self, model: Any, sampler: Sampler) -> Replay:
        """Give the function that takes one step. The state must be loaded after this."""

        def run() -> None:
            sampler.pick(self.state)
            _compiled_step()(self.state, model)

        step = self._identity_of_step(model)
        if not self.state.length.is_cuda:  # in the interpreter
            return run
        if step != self._step:
            self._step, self._graphs = step, OrderedDict()
        if sampler.identity not in self._graphs:
            self.state.rewind()
            self._graphs[sampler.identity] = _captured(run, self.state.length.device)
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(sampler.identity)
        return self._graphs[sampler.identity].replay

    def _identity_of_step(self, model: Any) -> Hashable:
        token = _is_asking.set(True)
        try:
            with torch.compiler.config.patch(recompile_limit=MAX_COMPILATIONS):  # type: ignore[attr-defined]
                _compiled_step()(self.state, model)
        except _Answer as answer:
            serial, args = answer.args
        else:
            raise NotUnderstoodError("torch.compile is switched off")
        finally:
            _is_asking.reset(token)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        places = {tensor.device for tensor in tensors}
        require(len(places) == 1, "its tensors are on several devices")
        return serial, settings.fingerprint(), *map(Tensor.data_ptr, tensors)


class Steppers:
    """A model's steppers, by batch size and capacity. Those not used for longest are dropped."""

    def __init__(self) -> None:
        self._steppers: OrderedDict[Hashable, Stepper] = OrderedDict()
        self._batches: set[int] = set()  # that a step has been compiled for

    def take(self, model: Any, request: Request, batch: int, capacity: int) -> Stepper:
        """Lend one out, so that no other request can have it meanwhile."""
        stepper = self._steppers.pop(self._key(model, batch, capacity), None)
        if stepper is None:
            stepper = Stepper(State(model, request, batch, capacity))
            # As Dynamo does, compile for one size until there is a sign of a second.
            if batch in self._batches or request.max_length > capacity:
                stepper.state.let_capacity_vary()
            self._batches.add(batch)
        return stepper

    def give_back(self, model: Any, stepper: Stepper) -> None:
        self._steppers[self._key(model, *stepper.state.tokens.shape)] = stepper
        sizes = [kept.state.nbytes for kept in self._steppers.values()]
        while sum(sizes) > KEPT_BYTES_FACTOR * max(sizes):
            self._steppers.popitem(last=False)
            sizes.pop(0)

    def _key(self, model: Any, batch: int, capacity: int) -> Hashable:
        """Name all that decides a state's tensors."""
        kind, words = model.device.type, model.config.get_text_config(decoder=True).vocab_size
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        return batch, capacity, model.device, model.dtype, autocast, words


@cache
def _capturing_stream(where: torch.device) -> torch.cuda.Stream:
    """There is one for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(where)


def _captured(run: Replay, where: torch.device) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(where)
    stream.wait_stream(torch.cuda.current_stream(where))
    # A seed must give the same tokens whether or not its request has had to capture.
    with torch.random.fork_rng([where]), torch.cuda.stream(stream):
        run()  # which tunes what has not been
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()
    torch.cuda.current_stream(where).wait_stream(stream)
    return graph
