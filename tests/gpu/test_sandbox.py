"""A sandbox reports back, and leaves the world as it was."""

import mmap
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

from tilewright._gpu import sandbox
from tilewright._gpu.sandbox import in_sandbox

pytestmark = pytest.mark.private_api


def attempt(action):
    def work(send):
        send("before")
        action()
        send("after")

    return list(in_sandbox(work))


def test_it_may_read_and_is_collected_when_it_ends(tmp_path):
    (tmp_path / "file").write_text("text")
    ((pid, text),) = in_sandbox(lambda send: send((os.getpid(), (tmp_path / "file").read_text())))
    assert text == "text" and not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize(
    "action",
    [
        lambda file: file.write_text("other"),
        lambda file: os.open(file, os.O_RDONLY | os.O_TRUNC),
        lambda file: file.with_name("new").touch(),
        lambda file: file.with_name("new").mkdir(),
        lambda file: file.rename(file.with_name("new")),
        lambda file: file.unlink(),
        lambda file: subprocess.run(["rm", file], check=False),
        lambda file: socket.socket(),
    ],
)
def test_it_is_refused_what_would_outlast_it(tmp_path, action):
    (file := tmp_path / "file").write_text("text")
    assert attempt(lambda: action(file)) == ["before"]
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "text"


def test_what_was_open_leads_nowhere(tmp_path):
    (tmp_path / "file").write_text("text")
    with open(tmp_path / "file", "r+b", buffering=0) as file:
        assert attempt(lambda: (file.read(), file.write(b"more"))) == ["before", "after"]
        assert file.read() == b"text"  # a fork shares the position too


def test_shared_memory_is_read_only():
    with mmap.mmap(-1, 16) as shared:
        assert attempt(lambda: shared[0]) == ["before", "after"]
        assert attempt(lambda: shared.write(b"x")) == ["before"]
        assert shared[0] == 0


def test_it_runs_none_of_the_programs_signal_handlers():
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        assert attempt(lambda: signal.raise_signal(signal.SIGUSR1)) == ["before"]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_hang_ends(monkeypatch):
    monkeypatch.setattr(sandbox, "LIMIT_S", 1)
    assert attempt(lambda: time.sleep(20)) == ["before"]


def test_one_that_ignores_signals_ends_too(monkeypatch):
    def hang():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(5)

    monkeypatch.setattr(sandbox, "LIMIT_S", 0.3)
    assert attempt(hang) == ["before"]


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="it cannot be measured")
@pytest.mark.parametrize("writer", ["sandbox", "program"])
def test_it_ends_before_it_has_copied_much(monkeypatch, writer):
    def work(send):
        if writer == "sandbox":
            state[:] += 1
        time.sleep(5)
        send("after")

    monkeypatch.setattr(sandbox, "LIMIT_BYTES", 2**27, raising=False)
    state = np.ones(2**28, np.uint8)
    messages = in_sandbox(work)
    if writer == "program":
        state += 1
    assert list(messages) == []


HOOKED = """
import ctypes, os, sys, time
def hook():
    try:
        open(sys.argv[1], "w")
    except PermissionError:
        pass
    if not (started := ctypes.CDLL(None).fork()):  # as a library's own C code might
        time.sleep(20)
    helpers.append(started)

helpers = []
os.register_at_fork(after_in_child=hook)
from tilewright._gpu import sandbox
sandbox.LIMIT_S = 0.5
(helper,) = sandbox.in_sandbox(lambda send: send(helpers[0]))
time.sleep(0.1)
status = f"/proc/{helper}/status"
print(os.path.exists(status) and "zombie" not in open(status).read())
"""


def test_a_librarys_at_fork_hook_is_confined_and_leaves_nothing_running(tmp_path):
    done = run_python("-c", HOOKED, str(tmp_path / "file"))
    assert done.stdout == "False\n" and not (tmp_path / "file").exists(), done.stderr
