"""A config's first launch can be made in another process, on copies of the arguments.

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
from typing import Any

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from tilewright._autotune.call import Call
from tilewright._autotune.configs import Config
from tilewright._core.trial import CandidateError, Status
from tilewright._gpu.scratch import allocate_scratch_on
from tilewright._gpu.snapshot import is_alive
from tilewright._gpu.workers import start_module

HANG_S = 10


class Quarantine:
    def __init__(self, call: Call, hooked: bool) -> None:
        """If `hooked`, memory may differ from one config's start to the next's."""
        self._call, self._hooked = call, hooked
        self._file = tempfile.NamedTemporaryFile(prefix="tilewright-")  # noqa: SIM115
        self._saved: dict[int, Tensor] = {}
        self._process: subprocess.Popen[bytes] | None = None
        if not call.interpreted:
            self._start()  # it takes seconds, which hide behind the compiling

    def try_out(self, config: Config, kernel: Any) -> None:
        """This raises CandidateError if the launch is fatal, or cannot be made at all."""
        if self._call.interpreted:
            _raise_if_fatal(_status_of_fork(lambda: self._call.run(config)))
            return
        if kernel is None:
            raise CandidateError(Status.LAUNCH_ERROR, "isolate cannot see through its decorators")
        if self._process is None:
            self._start()
        request, has_begun = self._request(config, kernel), False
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
        self._file.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = start_module(
                theirs, __name__, str(self._call.where.index), self._file.name
            )

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        process.kill()
        return process.wait()

    def _request(self, config: Config, kernel: Any) -> bytes:
        values, storages = self._call.jit_values(config), {}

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
        launch = (source, kernel.metadata_group, kernel.hash, self._call.grid(config), arguments)
        Packer(buffer := io.BytesIO()).dump(launch)
        if self._hooked or storages.keys() != self._saved.keys():
            torch.save(storages, self._file.name)
            self._saved = storages
        return buffer.getvalue()


def _plain(kind: Any, value: Any, constant: Any = "constexpr") -> Any:
    """Named tuples and constants are removed, as the worker might be unable to unpickle them."""
    if isinstance(kind, tuple):
        return tuple(_plain(*pair, constant) for pair in zip(kind, value, strict=True))
    return constant if kind == "constexpr" else value


def _raise_if_fatal(status: int) -> None:
    if status == -signal.SIGALRM:
        raise CandidateError(Status.FATAL, f"still running after {HANG_S} s")
    if status:
        raise CandidateError(Status.FATAL, f"its process ended with status {status}")


def _status_of_fork(launch: Callable[[], Any]) -> int:
    """The interpreter's memory is the host's, of which a fork has its own copy."""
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
    torch.cuda.set_device(where := torch.device("cuda", device_index))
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
