"""Tries a launch in another process, on copies of the arguments, where it may crash or hang.

CUDA IPC would save the copying, but would let a stray write reach the caller's other tensors.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._core.trial import CandidateError, Status
from tilewright._gpu.snapshot import digest, is_alive
from tilewright._gpu.workers import start_module

if TYPE_CHECKING:  # which imports Triton, and an op's search must not
    from tilewright._tuner.launch import KernelLaunch

HANG_S = 10
MAX_BYTES = 2**30  # of arguments that are moved unasked; they reach the other process in a file


def can_isolate(launch: "KernelLaunch") -> bool:
    """Whether all that a launch touches can be copied to another process, and quickly."""
    storage_bytes = sum(tensor.untyped_storage().nbytes() for _, tensor, _ in launch.tensors)
    return storage_bytes <= MAX_BYTES and not launch.follows_addresses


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

    def try_out(self, launch: "KernelLaunch") -> None:
        """Make a launch there. Raises CandidateError if it is fatal, or cannot be made at all."""
        if self._is_interpreted:
            _raise_if_fatal(_status_of_fork(launch.run))
            return
        if launch.compiled is None:
            raise CandidateError(Status.LAUNCH_ERROR, "isolate cannot see through its decorators")
        self.start()
        request, has_begun = self._request(launch), False
        try:
            self._connection.send_bytes(request)
            has_begun = self._connection.recv()
            fault = self._connection.recv()
        except (OSError, EOFError):
            status = self._stop() or 1
            _raise_if_fatal(status if has_begun else 0)
            fault = (Status.LAUNCH_ERROR, f"isolate's process did not start (status {status})")
        if fault:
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

    def _request(self, launch: "KernelLaunch") -> bytes:
        """Pickle a launch. Its tensors' storages go into the file, unless they are there."""
        kernel, values, storages = launch.compiled, launch.values, {}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if not isinstance(item, Tensor):
                    return None
                storage = item.untyped_storage()
                blank = torch.empty(0, dtype=torch.uint8, device=item.device)
                storages[storage.data_ptr()] = blank.set_(storage)
                layout = (item.storage_offset(), tuple(item.shape), item.stride())
                return storage.data_ptr(), item.dtype, layout

        signature = {name: _plain(kind, kind) for name, kind in kernel.src.signature.items()}
        arguments = [_plain(kind, values[name], None) for name, kind in signature.items()]
        source = SimpleNamespace(signature=signature, constants=dict.fromkeys(kernel.src.constants))
        buffer = io.BytesIO()
        Packer(buffer).dump((source, kernel.metadata_group, kernel.hash, launch.grid, arguments))
        digests = {address: digest(memory) for address, memory in storages.items()}
        if self._file and digests != self._in_file:
            torch.save(storages, self._file.name)
            self._in_file = digests
        return buffer.getvalue()


def _plain(kind: Any, value: Any, constant: Any = "constexpr") -> Any:
    """Remove named tuples and constants, as the other process might be unable to unpickle them."""
    if isinstance(kind, tuple):
        return tuple(_plain(*pair, constant) for pair in zip(kind, value, strict=True))
    return constant if kind == "constexpr" else value


def _raise_if_fatal(status: int) -> None:
    if status == -signal.SIGALRM:
        raise CandidateError(Status.FATAL, f"still running after {HANG_S} s")
    if status:
        raise CandidateError(Status.FATAL, f"its process ended with status {status}")


def _status_of_fork(launch: Callable[[], Any]) -> int:
    """Launch in a fork, which has its own copy of the interpreter's memory, and give its status."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(HANG_S)
        launch()
    finally:
        os._exit(0)  # an exception is no danger, and the caller's own launch will raise it


def _serve(caller: Connection, device_index: int, memory_file: str) -> None:
    from tilewright._gpu.scratch import allocate_scratch_on  # imports Triton

    where = torch.device("cuda", device_index)
    torch.cuda.set_device(where)
    torch.zeros(1, device="cuda")
    allocate_scratch_on(where)
    while True:
        request = caller.recv_bytes()
        caller.send(True)
        try:
            _launch(request, torch.load(memory_file, weights_only=True))
        except torch.OutOfMemoryError:
            reason = "isolate has too little memory for its copy of the arguments"
            caller.send((Status.LAUNCH_ERROR, reason))
        except Exception as error:
            status = Status.LAUNCH_ERROR if is_alive(where) else Status.FATAL
            caller.send((status, str(error).strip().partition("\n")[0] or repr(error)))
        else:
            caller.send(None)


def _launch(request: bytes, storages: dict[int, Tensor]) -> None:
    from triton.compiler import CompiledKernel

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            address, dtype, layout = reference
            blank = torch.empty(0, dtype=dtype, device=storages[address].device)
            return blank.set_(storages[address].untyped_storage(), *layout)

    source, files, cache_hash, grid, arguments = Unpacker(io.BytesIO(request)).load()
    run = CompiledKernel(source, files, cache_hash)[grid]
    signal.alarm(HANG_S)  # so that it ends a hang even if the caller has died
    run(*arguments)
    torch.cuda.synchronize()
    signal.alarm(0)


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()), int(sys.argv[1]), sys.argv[2])
