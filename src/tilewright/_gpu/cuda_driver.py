"""Our compiled kernels are launched straight through the CUDA driver.

Triton's own launcher is built by a C compiler for each signature, which adds a second to a first
call, and it encodes every TMA descriptor on every launch. Here the arguments are laid out once,
and a call only writes the addresses that changed.
"""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from tilewright._core.dtypes import ITEM_BYTES
from tilewright._core.launch import (
    Binary,
    Descriptor,
    Float,
    Int,
    Launch,
    Pointer,
    TensorMapFormat,
    leaves,
)
from tilewright._core.trial import CandidateError, Status

# From cuda.h.
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
TENSOR_MAP_BYTES = 128
TENSOR_MAP_TYPES = {"i16": 1, "i32": 3, "fp16": 6, "fp32": 7, "bf16": 9, "tf32": 11}
TENSOR_MAP_TYPES |= dict.fromkeys(("i8", "fp8e4nv", "fp8e5"), 0)
L2_PROMOTION = 2
MEMORY_TYPE = 2
SM_RESOURCE = 1
NO_SYNC = MOVE_OWNERSHIP = 1  # the flags of a user object, and of a graph's hold on one
SEMAPHORE_BYTES = 64  # more than a sem_t has
RESOURCE_WORDS, SM_COUNT_WORD = 64, 24  # of a CUdevResource, with room to spare


class OtherSMsError(Exception):
    """The stream has other SMs than the launch was planned for. Nothing has been launched."""


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("smem_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _driver_holding_gil() -> ctypes.CDLL:
    """Some calls take less time than releasing the GIL would."""
    return ctypes.PyDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA driver error {status}: {(message.value or b'').decode()}")


@cache
def _context(device_index: int) -> c_void_p:
    """PyTorch uses the primary context, and so do we."""
    device, context = c_int32(), c_void_p()
    _check(_driver().cuDeviceGet(byref(device), device_index))
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@cache
def _driver_version() -> int:
    version = c_int32()
    _check(_driver().cuDriverGetVersion(byref(version)))
    return version.value


def green_sm_count(device_index: int, stream: int) -> int | None:
    """Only a green context's stream has a count. The null stream is the current context's."""
    driver, green = _driver(), c_void_p()
    if not hasattr(driver, "cuStreamGetGreenCtx") or not (stream or _is_current(device_index)):
        return None
    if driver.cuStreamGetGreenCtx(c_void_p(stream), byref(green)) or not green:
        return None
    resource = (c_uint32 * RESOURCE_WORDS)()
    _check(driver.cuGreenCtxGetDevResource(green, resource, SM_RESOURCE))
    return int(resource[SM_COUNT_WORD])


def _is_current(device_index: int) -> bool:
    device = c_int32()
    return not _driver().cuCtxGetDevice(byref(device)) and device.value == device_index


def is_known_memory(address: int) -> bool:
    """Whether CUDA has allocated, mapped or registered memory at the address."""
    status = _driver().cuPointerGetAttribute(byref(c_uint32()), MEMORY_TYPE, c_uint64(address))
    return not status


def capture_id(stream: int) -> int:
    """The id is that of the graph that `stream` is being captured into, and is never reused."""
    return _capture(stream)[0]


def _capture(stream: int) -> tuple[int, c_void_p]:
    status, found, graph = c_int32(), c_uint64(), c_void_p()
    query = _driver().cuStreamGetCaptureInfo_v2
    _check(query(c_void_p(stream), byref(status), byref(found), byref(graph), None, None))
    return found.value, graph


class GraphWatch:
    """Tells when the graph that a stream is being captured into can never run again.

    The graph and its executables hold a user object, whose destructor posts a semaphore. One
    written in Python would need the GIL, in a thread of the driver's, even while Python exits.
    """

    def __init__(self, stream: int) -> None:
        libc, driver, held = _libc(), _driver(), c_void_p()
        self._semaphore = c_void_p(libc.malloc(SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        _check(driver.cuUserObjectCreate(byref(held), self._semaphore, libc.sem_post, 1, NO_SYNC))
        _check(driver.cuGraphRetainUserObject(_capture(stream)[1], held, 1, MOVE_OWNERSHIP))

    def has_ended(self) -> bool:
        """Ask no more once the answer has been yes."""
        if _libc().sem_trywait(self._semaphore):
            return False
        _libc().free(self._semaphore)
        return True


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.PyDLL(None)
    libc.malloc.restype = c_void_p
    return libc


@cache
def _load(binary: Binary, device_index: int) -> c_void_p:
    driver, module, function = _driver(), c_void_p(), c_void_p()
    _check(driver.cuCtxPushCurrent_v2(_context(device_index)))
    try:
        _check(driver.cuModuleLoadData(byref(module), binary.image))
        _check(driver.cuModuleGetFunction(byref(function), module, binary.name.encode()))
        smem_bytes = binary.resources.smem_bytes
        _check(driver.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, smem_bytes))
    finally:
        driver.cuCtxPopCurrent_v2(None)
    return function


class _TensorMap:
    def __init__(self, descriptor: Descriptor, layout: TensorMapFormat) -> None:
        self.slot = descriptor.slot
        self.address = 0
        self._starts_with_address = False
        self._offset_bytes = descriptor.offset * ITEM_BYTES[descriptor.dtype]
        self._storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(self._storage) % TENSOR_MAP_BYTES
        self.words = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(self._storage, padding)
        self._address = c_void_p()
        source = descriptor.im2col or descriptor
        shape, rank = source.shape[::-1], len(source.shape)
        strides = [stride * ITEM_BYTES[descriptor.dtype] for stride in source.strides[::-1]]
        # Axes may overlap, so only the longest is sure to lie within the tensor.
        self._is_small = max((n - 1) * s for n, s in zip(shape, strides, strict=True)) < 2**17
        self._encoder = f"cuTensorMapEncode{'Im2col' if descriptor.im2col else 'Tiled'}"
        self._encoding = (
            self.words,
            TENSOR_MAP_TYPES["tf32" if descriptor.round_to_tf32 else descriptor.dtype],
            rank,
            self._address,
            (c_uint64 * rank)(*shape),
            (c_uint64 * rank)(*strides[1:]),
            *_box_arguments(descriptor, list(layout.box[::-1])),
            0,  # not interleaved
            layout.swizzle,
            L2_PROMOTION,
            0,  # zeros past the edges
        )

    def point_at(self, address: int) -> None:
        if self._starts_with_address:  # as `tensormap.replace` does, in a quarter of a call's time
            self.words[0], self.address = address + self._offset_bytes, address
            return
        self._address.value = address + self._offset_bytes
        if self.address:
            _check(_driver_holding_gil().cuTensorMapReplaceAddress(self.words, self._address))
        else:
            _check(getattr(_driver(), self._encoder)(*self._encoding))
            # Drivers up to CUDA 13.1 set a bit that can fault on tensors under 128 KiB.
            if self._is_small and _driver_version() <= 13010:
                self.words[1] &= ~(1 << 21)
            self._starts_with_address = self.words[0] == self._address.value
        self.address = address


def _box_arguments(descriptor: Descriptor, box: list[int]) -> tuple[Any, ...]:
    """These say what one load covers, and its steps. The innermost axis comes first."""
    if walk := descriptor.im2col:
        corners = ((c_int32 * len(corner))(*corner[::-1]) for corner in (walk.lower, walk.upper))
        return *corners, box[0], box[1], (c_uint32 * len(walk.shape))(1, *walk.steps[::-1], 1)
    box[1] = descriptor.rows or box[1]
    return (c_uint32 * len(box))(*box), (c_uint32 * len(box))(*[1] * len(box))


class Parameters:
    """These are a launch's arguments, as the C values that the binary takes."""

    def __init__(self, launch: Launch, binary: Binary) -> None:
        self.cells: list[Any] = []
        self.pointers: list[tuple[c_uint64, int]] = []
        self.floats: list[tuple[c_float, int]] = []
        self.tensor_maps: list[_TensorMap] = []
        for arg in leaves(tuple(launch.args.values())):
            match arg:
                case Pointer():
                    self.cells.append(c_uint64())
                    self.pointers.append((self.cells[-1], arg.slot))
                case Float():
                    self.cells.append(c_float())
                    self.floats.append((self.cells[-1], arg.slot))
                case Int():
                    self.cells.append(c_int64(arg.value) if arg.wide else c_int32(arg.value))
                case Descriptor():
                    tensor_map = _TensorMap(arg, binary.tensor_maps[len(self.tensor_maps)])
                    self.tensor_maps.append(tensor_map)
                    self.cells += [tensor_map.words, *map(c_int32, arg.shape)]
                    self.cells += map(c_int64, arg.strides)
        self.cells += [c_uint64(), c_uint64()]  # Triton's two scratch pointers, which we never use
        if tuple(map(ctypes.sizeof, self.cells)) != binary.param_bytes:
            raise CandidateError(Status.LAUNCH_ERROR, "this Triton passes arguments in a new way")


class DriverLauncher:
    """Programs that wait for each other must all be resident, so it keeps to one number of SMs."""

    def __init__(
        self, launch: Launch, binary: Binary, device_index: int, green_sms: int | None
    ) -> None:
        self._device_index, self._green_sms = device_index, green_sms
        self._parameters = Parameters(launch, binary)
        cells = self._parameters.cells
        self._config = _LaunchConfig(
            (launch.grid, 1, 1), (binary.threads, 1, 1), binary.resources.smem_bytes
        )
        self._arguments = (
            byref(self._config),
            _load(binary, device_index),
            (c_void_p * len(cells))(*map(ctypes.addressof, cells)),
            None,
        )
        parameters = self._parameters
        self._pointers, self._floats = parameters.pointers, parameters.floats
        self._tensor_maps, self._launch = parameters.tensor_maps, _driver().cuLaunchKernelEx
        self._get_context = _driver_holding_gil().cuCtxGetCurrent
        self._context = _context(device_index)
        self._whole_card = self._context.value if green_sms is None else -1
        self._last_stream = -1
        self._current = c_void_p()
        self._current_ref = byref(self._current)
        self._lock = threading.Lock()  # threads share the cells until the driver has copied them

    def launch(self, values: Sequence[Any], stream: int) -> None:
        with self._lock:
            self._get_context(self._current_ref)
            is_elsewhere = False
            if self._current.value != self._whole_card or stream != self._last_stream:
                is_elsewhere = self._enter(stream)
            try:
                for pointer, slot in self._pointers:
                    pointer.value = values[slot].data_ptr()
                for number, slot in self._floats:
                    number.value = values[slot]
                for tensor_map in self._tensor_maps:
                    address = values[tensor_map.slot].data_ptr()
                    if address != tensor_map.address:
                        tensor_map.point_at(address)
                if status := self._launch(*self._arguments):
                    _check(status)
            finally:
                if is_elsewhere:
                    _driver().cuCtxPopCurrent_v2(None)

    def _enter(self, stream: int) -> bool:
        """This readies a new stream or context, and says whether it has pushed a context."""
        green_sms = green_sm_count(self._device_index, stream)
        if green_sms != self._green_sms:
            raise OtherSMsError
        self._config.stream = self._last_stream = stream
        if self._current.value == self._context.value or (
            green_sms and _is_current(self._device_index)
        ):
            return False
        # Another device is current, or this thread has not used CUDA yet.
        _check(_driver().cuCtxPushCurrent_v2(self._context))
        return True
