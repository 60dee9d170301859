"""A route runs a chosen candidate on a call's values, and allocates the outputs if need be."""

from typing import Any

import torch
from torch import Tensor

from tilewright._core.problem import span_of
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._tuner.task import Route, Task
from tilewright.ops._framework.call import Call
from tilewright.ops._framework.tensors import memory_of


def chosen_route(call: Call, task: Task[Any], candidate: Candidate) -> Route:
    where, places = call.values[0].device, [*map(call.slots.index, call.outputs)]
    is_given = call.values[places[0]] is not None
    if candidate.backend == "torch":
        route = call.torch_route(task, candidate)
        return _guarded(route, call, places[0]) if is_given else route
    launch = program.load(task.plan_as_given(candidate), task.device, where)
    allocators = [
        program.allocator(shape, dtype, where, strides) for shape, dtype, strides in call.results
    ]
    place, allocate = places[0], allocators[0]

    def into_given(*values: Any) -> Any:
        launch(values)
        return values[place]

    def into_one(*given: Any) -> Tensor:
        values = [*given]
        out = values[place] = allocate()
        launch(values)
        return out

    def into_several(*given: Any) -> tuple[Tensor, ...]:
        values = [*given]
        for place, allocate in zip(places, allocators, strict=True):
            values[place] = allocate()
        launch(values)
        return tuple([values[place] for place in places])

    return (
        _guarded(into_given, call, place) if is_given else into_several if places[1:] else into_one
    )


def _guarded(route: Route, call: Call, place: int) -> Route:
    """Tiles are written while others are being read, so an input under the output is copied."""
    out_bytes = _span_bytes(call.values[place])
    slots = (call.slots.index(name) for name in call.may_overlap if name in call.tensors)
    spans = [(slot, _span_bytes(call.values[slot])) for slot in slots]

    def run(*values: Any) -> Any:
        out = values[place]
        start = out.data_ptr()
        for slot, span_bytes in spans:
            if -out_bytes < start - values[slot].data_ptr() < span_bytes:
                values = (*values[:slot], _copied(values[slot]), *values[slot + 1 :])
        torch.autograd.graph.increment_version(out)
        return route(*values)

    return run


def _span_bytes(tensor: Tensor) -> int:
    return span_of(tensor.shape, tensor.stride()) * tensor.element_size()


def _copied(tensor: Tensor) -> Tensor:
    """The copy has the same strides and alignment, so that the same kernel can read it."""
    lead = tensor.data_ptr() % 16 // tensor.element_size()
    memory = memory_of(tensor)
    storage = tensor.new_empty(lead + len(memory))
    storage[lead:] = memory
    return storage.as_strided(tensor.shape, tensor.stride(), lead)
