"""A kernel's programs hand over partial sums by these counters.

A kernel leaves them at zero, so launches that never overlap can share: those of one stream, and
those that one stream adds to one graph. A graph gives its counters back when it is destroyed.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tilewright._core.launch import COUNTER_COUNT
from tilewright._gpu.cuda_driver import GraphWatch, capture_id
from tilewright._gpu.probe import capturing

SETS_AT_ONCE = 64

Owner = tuple[int, int, int]  # a device, a stream and a graph

_owned: dict[Owner, Tensor] = {}
_watches: dict[Owner, GraphWatch] = {}
_lending = threading.Lock()
_spare: dict[int, list[Tensor]] = {}  # by device


def new(where: torch.device) -> Tensor:
    return torch.zeros(COUNTER_COUNT, dtype=torch.int32, device=where)


def of(where: torch.device, stream: int) -> Tensor:
    """A graph that finds none spare gets its own, and fills them on every replay."""
    is_captured = stream != 0 and capturing(where)  # the default stream cannot be captured
    if is_captured and torch.version.hip:
        return new(where)
    spare = _spare.setdefault(where.index, [])
    owner = (where.index, stream, capture_id(stream) if is_captured else -1)
    if len(spare) < SETS_AT_ONCE // 2 and not (is_captured and owner in _owned):
        _take_back()
    if len(spare) < SETS_AT_ONCE // 2 and not is_captured:
        with ThreadPoolExecutor(1) as thread:
            spare += thread.submit(_zeroed, torch.cuda.current_stream(where)).result()
    if owner not in _owned:
        try:
            _owned[owner] = spare.pop()
        except IndexError:
            return new(where)
        if is_captured:
            _watches[owner] = GraphWatch(stream)
    return _owned[owner]


def _take_back() -> None:
    with _lending:
        for owner, watch in list(_watches.items()):
            if watch.has_ended():
                del _watches[owner]
                _spare[owner[0]].append(_owned.pop(owner))


def _zeroed(stream: torch.cuda.Stream) -> tuple[Tensor, ...]:
    """This runs in its own thread: the caller's may be allocating from a graph's pool."""
    with torch.cuda.stream(stream):
        sets = torch.zeros(SETS_AT_ONCE, COUNTER_COUNT, dtype=torch.int32, device=stream.device)
    stream.synchronize()  # any stream may take them next
    return sets.unbind()
