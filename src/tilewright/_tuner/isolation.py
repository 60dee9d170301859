"""Tries a launch in another process, on copies of the arguments, where it may crash or hang.

CUDA IPC would save the copying, but would let a stray write reach the caller's other tensors.
"""

import faulthandler
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._core.trial import HUNG, CandidateError, Status
from tilewright._gpu.capacity import free_bytes
from tilewright._gpu.fence import Fences
from tilewright._gpu.snapshot import digest, is_alive
from tilewright._gpu.workers import start_module

if TYPE_CHECKING:  # which imports Triton, and an op's search must not
    from tilewright._tuner.launch import KernelLaunch

HANG_S = 10
MAX_BYTES = 2**30  # of arguments that are moved unasked; they reach the other process in a file
MAX_FENCED_BYTES = 2**32
COPIES_TO_FENCE = 3  # the one that is kept between launches, the fenced one, and a copy of that
IDLE_S = 20  # for which a shared process outlives a search, in case another follows
# Requests that are no launch. Either has the process drop its copies; the second lets it end.
STAY, MAY_END = b"stay", b"may end"
OUT_OF_BOUNDS = (Status.WRONG, "it writes outside its tensors")
OUT_OF_BOUNDS_STATUS = 3  # of a fork


def can_isolate(launch: "KernelLaunch") -> bool:
    """Whether all that a launch touches can be copied to another process, and quickly."""
    return _storage_bytes(launch) <= MAX_BYTES and not launch.follows_addresses


def obstacle_to_fencing(launch: "KernelLaunch", where: torch.device) -> str | None:
    """Say why a launch cannot be tried on fenced copies of its arguments, if it cannot."""
    if launch.follows_addresses:
        return "it reaches memory through addresses in its arguments"
    if launch.compiled and any(tensor.device != where for _, tensor, _ in launch.tensors):
        return "its tensors are on several devices"
    size = _storage_bytes(launch)
    needed = COPIES_TO_FENCE * size
    if size > MAX_FENCED_BYTES or free_bytes(where, needed) < needed:
        return "its arguments are too large to copy"
    return None


def _storage_bytes(launch: "KernelLaunch") -> int:
    storages = (tensor.untyped_storage() for _, tensor, _ in launch.tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Quarantine:
    """The other process. It starts when it is first needed, and again after each failure."""

    def __init__(self, where: torch.device, is_interpreted: bool) -> None:
        self._where, self._is_interpreted = where, is_interpreted
        self._file: IO[bytes] | None = None
        self._in_file: dict[int, int] = {}  # each storage's digest, by its address
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process or self._is_interpreted:
            return
        self._file = self._file or tempfile.NamedTemporaryFile(prefix="tilewright-")  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = start_module(theirs, __name__, str(self._where.index), self._file.name)

    def try_out(self, launch: "KernelLaunch", is_fenced: bool = False) -> None:
        """Make a launch there. Raises CandidateError if it is fatal, or cannot be made at all.

        If it `is_fenced`, it must also write nothing outside the tensors that it is given.
        """
        if is_fenced and (obstacle := obstacle_to_fencing(launch, self._where)):
            raise CandidateError(Status.LAUNCH_ERROR, f"it cannot be isolated, as {obstacle}")
        if self._is_interpreted:
            _raise_if_fatal(_status_of_fork(launch, is_fenced))
            return
        if launch.compiled is None:
            raise CandidateError(Status.LAUNCH_ERROR, "isolate cannot see through its decorators")
        self.start()
        request, has_begun = self._request(launch, is_fenced), False
        try:
            self._connection.send_bytes(request)
            has_begun = self._connection.recv()
            fault = self._connection.recv()
        except (OSError, EOFError):
            status = self._stop() or 1
            _raise_if_fatal(status if has_begun else 0)
            fault = (Status.LAUNCH_ERROR, f"isolate's process did not start (status {status})")
        if fault:
            if fault[0] is Status.FATAL or not is_fenced:  # which frees its memory too
                self._stop()
            raise CandidateError(*fault)

    def close(self) -> None:
        self._stop()
        if self._file:
            self._file.close()

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        process.kill()
        return process.wait()

    def _request(self, launch: "KernelLaunch", is_fenced: bool) -> bytes:
        """Pickle a launch. Its tensors' storages go into the file, unless they are there."""
        kernel, values, storages = launch.compiled, launch.values, {}
        written = {id(tensor) for _, tensor, access in launch.tensors if access.writes}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if not isinstance(item, Tensor):
                    return None
                storage = item.untyped_storage()
                blank = torch.empty(0, dtype=torch.uint8, device=item.device)
                storages[storage.data_ptr()] = blank.set_(storage)
                layout = (item.storage_offset(), tuple(item.shape), item.stride())
                return storage.data_ptr(), item.dtype, layout, id(item) in written

        signature = {name: _plain(kind, kind) for name, kind in kernel.src.signature.items()}
        arguments = [_plain(kind, values[name], None) for name, kind in signature.items()]
        source = SimpleNamespace(signature=signature, constants=dict.fromkeys(kernel.src.constants))
        buffer = io.BytesIO()
        Packer(buffer).dump((source, kernel.metadata_group, kernel.hash, launch.grid, arguments))
        digests = {address: digest(memory) for address, memory in storages.items()}
        is_new = digests != self._in_file
        if self._file and is_new:
            torch.save(storages, self._file.name)
            self._in_file = digests
        return pickle.dumps((buffer.getvalue(), is_fenced, is_new))


class _SharedQuarantine(Quarantine):
    """Keeps its process from one search to the next, as starting one takes seconds."""

    _may_end = False  # it has been told so

    def keep_or_start(self, waits: bool) -> None:
        if self._may_end:
            self._tell(STAY)
            self._may_end = False
        self.start()
        if waits:
            self._tell(STAY)

    def close(self) -> None:
        self._may_end = True
        self._tell(MAY_END)
        self._in_file = {}
        if self._file:
            self._file.truncate(0)

    def _tell(self, request: bytes) -> None:
        """Send a request and wait for its answer, or find that the process has ended."""
        if self._process is None:
            return
        try:
            self._connection.send_bytes(request)
            # An interrupted search may have left answers unread.
            while self._connection.recv() != request:
                pass
        except (OSError, EOFError):
            self._stop()


_shared = cache(_SharedQuarantine)


def shared_quarantine(where: torch.device, is_interpreted: bool, waits: bool) -> Quarantine:
    """Give the quarantine that the searches on a device take turns with.

    If it `waits`, the process has started by then. Otherwise it does so while the search compiles.
    """
    quarantine = _shared(where, is_interpreted)
    quarantine.keep_or_start(waits)
    return quarantine


def _plain(kind: Any, value: Any, constant: Any = "constexpr") -> Any:
    """Remove named tuples and constants, as the other process might be unable to unpickle them."""
    if isinstance(kind, tuple):
        return tuple(_plain(*pair, constant) for pair in zip(kind, value, strict=True))
    return constant if kind == "constexpr" else value


def _raise_if_fatal(status: int) -> None:
    if status == OUT_OF_BOUNDS_STATUS:
        raise CandidateError(*OUT_OF_BOUNDS)
    if status == -signal.SIGALRM:
        raise CandidateError(Status.FATAL, f"{HUNG} {HANG_S} s")
    if status:
        raise CandidateError(Status.FATAL, f"its process ended with status {status}")


def _status_of_fork(launch: "KernelLaunch", is_fenced: bool) -> int:
    """Launch in a fork, which has its own copy of the interpreter's memory, and give its status."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 0  # an exception is no danger, and the caller's own launch will raise it
    try:
        faulthandler.disable()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(HANG_S)
        if is_fenced:
            fences = Fences(torch.device("cpu"))
            launch.run_on(fences.moved)
            outputs = [fences.moved(tensor) for _, tensor, _ in launch.tensors]
            status = 0 if fences.hold(outputs) else OUT_OF_BOUNDS_STATUS
        else:
            launch.run()
    finally:
        os._exit(status)


def _serve(caller: Connection, device_index: int, memory_file: str) -> None:
    from tilewright._gpu.scratch import allocate_scratch_on  # imports Triton

    where = torch.device("cuda", device_index)
    torch.cuda.set_device(where)
    torch.zeros(1, device="cuda")
    allocate_scratch_on(where)
    storages: dict[int, Tensor] | None = None
    request = STAY
    while request != MAY_END or caller.poll(IDLE_S):
        request = caller.recv_bytes()
        if request in (STAY, MAY_END):
            storages = None
            torch.cuda.empty_cache()
            caller.send(request)
            continue
        caller.send(True)
        packed, is_fenced, is_new = pickle.loads(request)
        try:
            if is_new or storages is None:
                storages = None  # so that there is one copy at a time
                storages = torch.load(memory_file, weights_only=True)
            if is_fenced:
                is_in_bounds = _launch(packed, storages, Fences(where))
            elif _can_copy(storages, where):  # far quicker than reading the file for each config
                is_in_bounds = _launch(packed, {a: s.clone() for a, s in storages.items()}, None)
            else:
                is_in_bounds = _launch(packed, storages, None)
                storages = None  # as it has written to them
        except torch.OutOfMemoryError:
            reason = "isolate has too little memory for its copy of the arguments"
            caller.send((Status.LAUNCH_ERROR, reason))
        except Exception as error:
            status = Status.LAUNCH_ERROR if is_alive(where) else Status.FATAL
            caller.send((status, str(error).strip().partition("\n")[0] or repr(error)))
        else:
            caller.send(None if is_in_bounds else OUT_OF_BOUNDS)


def _can_copy(storages: dict[int, Tensor], where: torch.device) -> bool:
    size = sum(storage.nbytes for storage in storages.values())
    return size <= MAX_BYTES and free_bytes(where, 2 * size) >= 2 * size


def _launch(request: bytes, storages: dict[int, Tensor], fences: Fences | None) -> bool:
    """Make the launch, and say whether the fences, if any, have held."""
    from triton.compiler import CompiledKernel

    outputs = []

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            address, dtype, layout, is_written = reference
            blank = torch.empty(0, dtype=dtype, device=storages[address].device)
            tensor = blank.set_(storages[address].untyped_storage(), *layout)
            if fences and tensor.numel():
                tensor = fences.moved(tensor)
            if is_written:
                outputs.append(tensor)
            return tensor

    source, files, cache_hash, grid, arguments = Unpacker(io.BytesIO(request)).load()
    run = CompiledKernel(source, files, cache_hash)[grid]
    signal.alarm(HANG_S)  # so that it ends a hang even if the caller has died
    run(*arguments)
    torch.cuda.synchronize()
    signal.alarm(0)
    return fences is None or fences.hold(outputs)


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()), int(sys.argv[1]), sys.argv[2])
