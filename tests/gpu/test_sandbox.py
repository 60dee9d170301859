"""A sandbox reports back, and leaves the world as it was."""

import mmap
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tilewright._gpu import sandbox
from tilewright._gpu.sandbox import in_sandbox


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
