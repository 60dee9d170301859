"""Runs a Hopper kernel's own source on the CPU, which Triton's interpreter cannot do.

It models what the PTX manual says of barriers, TMA and wgmma. Each role is a thread that runs
until it must wait, and a wgmma reads shared memory as late as it may. So it finds wrong
coordinates, byte counts and phases, and a stage that is refilled too early. It knows nothing of
layouts, swizzles, fences or time, nor of bf16, fp8, clusters or narrowed tiles: those need a GPU.
"""

import builtins
import math
import random
import re
import threading
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from every_config import Forced
from hopper_language import TYPES, Pointer, Tensor, language, run_ptx

from tilewright._core import launch as data
from tilewright._core.device import DEVICES
from tilewright._gpu import program
from tilewright._triton.launcher import interpreted
from tilewright.ops._framework.tensors import memory_of

CARD = replace(DEVICES["h100"], sm_count=4)  # so that small problems have several waves

_role = threading.local()
_gl = language()


class Shared:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, TYPES[array.dtype]

    def index(self, index):
        assert 0 <= int(index) < len(self.array)
        return Shared(self.array[int(index)])

    def slice(self, start, length, dim):
        assert start + length <= self.shape[dim]
        return Shared(self.array[(slice(None),) * dim + (slice(start, start + length),)])

    def permute(self, order):
        return Shared(self.array.transpose(order))

    def load(self, layout):
        return Tensor(self.array.copy())

    def store(self, values):
        self.array[...] = values.data


def allocate_shared_memory(kind, shape, layout):
    return Shared(np.full(shape, math.nan if kind.is_floating() else -1, kind.numpy))


class Barrier:
    def __init__(self):
        self.count = self.pending = None
        self.phase = self.bytes = 0

    def init(self, count):
        self.count = self.pending = count

    def arrive(self, pred=True):
        self.update(arrivals=bool(pred))

    def expect(self, expected):
        self.update(arrivals=1, owed=expected)

    def update(self, arrivals=0, owed=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + owed
        assert self.pending >= 0 and self.bytes >= 0, "more has come to a barrier than it expects"
        if not self.pending and not self.bytes:
            self.phase, self.pending = self.phase ^ 1, self.count

    def wait(self, phase):
        _role.wait_until(lambda: self.phase != int(phase))


class Barriers(list):
    def index(self, index):
        return self[int(index)]


class TensorMap:
    layout = None

    def __init__(self, described, memory):
        self.described, self.block_shape = described, described.block
        self.pointer, self.dtype = Pointer(memory, described.offset), TYPES[memory.dtype]
        self.block_type = SimpleNamespace(nbytes=math.prod(described.block) * memory.itemsize)
        source = described.im2col or described
        assert all(s * memory.itemsize % 16 == 0 for s in source.strides[:-1]), "TMA refuses it"

    def box(self, place, marked):
        """Gives the addresses of what one instruction moves, and says which lie in the tensor."""
        described, (_, rows, cols) = self.described, self.block_shape
        assert (marked is None) == (described.im2col is None)
        if marked:
            coordinates = self._walk(*_im2col_operands(marked, place), rows, cols)
        else:
            steps = np.ogrid[:1, : described.rows or rows, :cols]
            coordinates = [int(start) + step for start, step in zip(place, steps, strict=True)]
        assert coordinates[-1].min() * self.dtype.numpy.itemsize % 16 == 0, "a box is misaligned"
        source, pointer, inside = described.im2col or described, self.pointer, True
        for at, size, stride in zip(coordinates, source.shape, source.strides, strict=True):
            pointer, inside = pointer + at * stride, inside & (at >= 0) & (at < size)
        return pointer, inside

    def _walk(self, start, offsets, rows, cols):
        walk, (channel, *corner, image) = self.described.im2col, start
        corner, pixels = corner[::-1], []
        limit = {4: 2**7, 5: 2**4}[len(walk.shape)]
        assert all(-limit <= edge < limit for edge in (*walk.lower, *walk.upper))
        assert all(0 <= offset < 2 * limit for offset in offsets) and max(walk.steps) <= 8
        last = [size - 1 + edge for size, edge in zip(walk.shape[1:-1], walk.upper, strict=True)]
        assert all(low <= c <= high for low, c, high in zip(walk.lower, corner, last, strict=True))
        for _ in range(rows):
            pixels.append((image, *np.add(corner, offsets[::-1])))
            for axis in reversed(range(len(corner))):
                corner[axis] += walk.steps[axis]
                if corner[axis] <= last[axis]:
                    break
                corner[axis] = walk.lower[axis]
            else:
                image += 1
        return [*np.array(pixels).T[:, None, :, None], channel + np.arange(cols)]


def _im2col_operands(marked, place):
    """Runs the PTX that takes the place of a marked load."""
    load = "cp.async.bulk.tensor.3d.shared::cta.global [tile], [map, {%x,%y,%z}], [barrier];"
    ptx = _module("tilewright._triton.im2col").rewrite(
        f"/* {marked} begins */{load}/* {marked} ends */"
    )
    before, instruction = re.sub(r"/\*.*?\*/", "", ptx).split("cp.async.bulk.tensor")
    given = zip(("%z", "%y", "%x"), place, strict=True)
    registers = run_ptx(before, {n: np.array([int(v)], np.int32).view(np.uint32) for n, v in given})
    start, offsets = (names.split(", ") for names in re.findall(r"\{([\w, ]+)\}", instruction))
    assert instruction.startswith(f".{len(start)}d.")
    return ([registers[n].view(np.int32).item() for n in names] for names in (start, offsets))


def tma_load(source, place, barrier, tile):
    values = _gl.load(*source.box(place, _role.marked)).data
    tile.array[:, : values.shape[1]] = values
    barrier.update(owed=-values.nbytes)


def tma_store(target, place, tile):
    pointer, inside = target.box(place, None)
    _gl.store(pointer, Tensor(tile.array[:, : inside.shape[1]]), inside)


def warpgroup_mma(a, b, acc, is_async):
    result = Tensor(np.zeros_like(acc.data))

    def finish():
        x, y = (o.array if isinstance(o, Shared) else o.data for o in (a, b))
        result.data = acc.data + x.astype(acc.data.dtype) @ y.astype(acc.data.dtype)

    _role.in_flight.append(finish)
    return result


def warpgroup_mma_wait(count, deps):
    while len(_role.in_flight) > count:
        _role.in_flight.pop(0)()
    return deps if len(deps) > 1 else deps[0]


def start_roles(consumer, producer, groups):
    """The producer goes first whenever it can."""
    roles = [partial(*producer), *(partial(consumer[0], g, *consumer[1:]) for g in range(groups))]
    waiting, faults = dict.fromkeys(range(len(roles)), lambda: True), []
    turns, paused = [threading.Semaphore(0) for _ in roles], threading.Semaphore(0)

    def play(index):
        def wait_until(condition):
            waiting[index] = condition
            paused.release()
            turns[index].acquire()
            assert not faults

        turns[index].acquire()
        _role.wait_until, _role.in_flight, _role.marked = wait_until, [], None
        try:
            with np.errstate(all="ignore"):
                roles[index]()
        except Exception as error:
            faults.append(error)
        del waiting[index]
        paused.release()

    for index in range(len(roles)):
        threading.Thread(target=play, args=(index,), daemon=True).start()
    while waiting:
        ready = [index for index, condition in waiting.items() if faults or condition()]
        if ready:
            turns[ready[0]].release()
            paused.acquire()
        else:
            faults.append(AssertionError("the kernel hangs"))
    if faults:
        raise faults[0]


def emit(text):
    name, edge = re.fullmatch(r"/\* (\w+) (begins|ends) \*/", text).groups()
    _role.marked = name if edge == "begins" else None


def _nothing(*_):
    return None


def _unlisted(*_, **__):
    return lambda function: function


_gl.allocate_shared_memory = allocate_shared_memory
_JIT = SimpleNamespace(jit=lambda f: f, constexpr_function=lambda f: f, language=_gl)
_HOPPER = SimpleNamespace(
    mbarrier=Barrier,
    tma=SimpleNamespace(tensor_descriptor=None, store_wait=_nothing),
    async_copy=None,
    fence_async_shared=_nothing,
    warpgroup_mma=warpgroup_mma,
    warpgroup_mma_wait=warpgroup_mma_wait,
)
_STAND_INS = {
    "triton": _JIT,
    "triton.language": _gl,
    "triton.experimental": SimpleNamespace(gluon=_JIT),
    "triton.experimental.gluon": _JIT,
    "triton.experimental.gluon.language.nvidia": SimpleNamespace(hopper=_HOPPER),
    "triton.experimental.gluon.language.nvidia.hopper": _HOPPER,
    "tilewright.ops._gemm.activation": SimpleNamespace(activation=_unlisted, slope_of=_unlisted),
    "tilewright._triton.gluon": SimpleNamespace(
        **{function.__name__: function for function in (tma_load, tma_store, start_roles)},
        **dict.fromkeys(("keep_constants", "prefetch_descriptor"), _nothing),
        async_load=None,
        as_matrix=lambda tile, transpose: Shared(tile.array[0].T if transpose else tile.array[0]),
        as_vectors=lambda tile: tile.index(0),
        reshaped_tiles=lambda tiles, n, *shape: Shared(tiles.array.reshape(n, 1, *shape)),
    ),
}
# What replaces some definitions of our own modules.
_OVERRIDES = {"emit": emit, "allocate_barriers": lambda n: Barriers(Barrier() for _ in range(n))}


def _import(name, _globals=None, _locals=None, names=(), level=0):
    if name in _STAND_INS:
        return _STAND_INS[name if names else name.partition(".")[0]]
    is_kernel = name.startswith("tilewright._triton.") or ".kernels." in name
    return _module(name) if is_kernel else __import__(name, fromlist=names)


@cache
def _module(name):
    """Loads one of our modules a second time, on the stand-ins."""
    module, file = ModuleType(name), find_spec(name).origin
    loops = {"range": lambda *bounds: map(Tensor, range(*bounds))} if ".kernels." in name else {}
    module.__builtins__ = vars(builtins) | {"__import__": _import} | loops
    module.__package__ = name.rpartition(".")[0]
    exec(compile(Path(file).read_text(), file, "exec"), vars(module))
    vars(module).update({key: _OVERRIDES[key] for key in _OVERRIDES.keys() & vars(module)})
    return module


def _function(name):
    module, _, function = name.partition(":")
    return getattr(_STAND_INS.get(module) or _module(module), function)


def _argument(values, arg):
    match arg:
        case data.Pointer():
            return Pointer(memory_of(values[arg.slot].detach()).numpy())
        case data.Descriptor():
            memory = memory_of(values[arg.slot].detach()).view(program.ELEMENT_TYPES[arg.dtype])
            return TensorMap(arg, memory.numpy())
        case data.Int():
            assert arg.value % arg.divisor == 0
            return Tensor((np.int64 if arg.wide else np.int32)(arg.value))
        case data.Float():
            return Tensor(float(values[arg.slot]))
        case data.Function():
            return _function(arg.name)
    return arg


def simulate(launch, values):
    arguments = data.map_leaves(partial(_argument, values), tuple(launch.args.values()))
    _gl.num_programs, _role.marked = lambda _: Tensor(launch.grid), None
    for index in range(launch.grid):
        _gl.program_id = lambda _, index=index: Tensor(index)
        _function(launch.kernel)(*arguments)


class Simulated(Forced):
    """Runs a plan's Hopper kernel here, and its other kernels in Triton's interpreter."""

    def launch(self, plan, values):
        scratch = [torch.full((n,), 999).to(program.ELEMENT_TYPES[t]) for t, n in plan.scratch]
        counters = torch.zeros(data.COUNTER_COUNT, dtype=torch.int32)
        values = [*values, *scratch, counters]
        for launch in plan.launches:
            if launch.kernel.endswith("hopper"):
                simulate(launch, values)
            else:
                interpreted(launch)(values, 0)
        assert not counters.any()


def simulated(call, *args, **kwargs):
    """Takes a `Call`, or a public function with its arguments."""
    if torch.cuda.is_available():
        pytest.skip("a GPU runs the kernels themselves")
    return Simulated.of(call, *args, device=CARD, **kwargs) if args else Simulated(call, CARD)


def check_sample(forced, check, each=2):
    """Runs a few configs of every Hopper family that the problem has, and names those families."""
    counts = Counter()
    for config in random.Random(0).sample(forced.configs, len(forced.configs)):
        if config.family.kernel == "hopper" and counts[config.family.name] < each:
            (tiling,) = (
                x.args["tiling"] for x in forced.plan(config).launches if "tiling" in x.args
            )
            if tiling.cluster == 1 and not tiling.narrowed:
                counts[config.family.name] += 1
                check(forced.run(config))
    return set(+counts)
