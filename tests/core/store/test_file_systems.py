"""File systems with other locks than a local disk's, and files that are too large."""

import errno
import fcntl
import gzip
import json
import os
import time
from contextlib import closing

import pytest

from tilewright._core import workload_log
from tilewright._core.device import DEVICES
from tilewright._core.model import calibration
from tilewright._core.store.folder import Store
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, Trial

TRIAL = Trial(Candidate("triton", "config", (("BLOCK", 16),)), samples_us=(5.0,))


@pytest.fixture(params=["no locks", "NFS"])
def file_system(request, monkeypatch):
    """Neither can be mounted here, so `flock` answers as flock(2) says that it does on them."""
    real = fcntl.flock

    def flock(file, operation):
        if request.param == "no locks":
            raise OSError(errno.ENOLCK, "No locks available")
        useless = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == useless:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    return request.param


def test_a_dead_processs_journal_is_recovered(file_system, tmp_path):
    with closing(Journal(tmp_path / "key.json")) as journal:
        with journal.launching(TRIAL.candidate):
            pass
        journal.note(TRIAL)
        if file_system == "NFS":
            assert not Journal(tmp_path / "key.json").recover()  # it is still alive
    assert Journal(tmp_path / "key.json").recover() == {TRIAL.candidate: TRIAL}


def test_a_program_is_recorded(file_system, tmp_path, monkeypatch):
    monkeypatch.setenv(workload_log.VARIABLE, str(path := tmp_path / "work.jsonl"))
    workload_log.note({"op": "matmul"})
    assert json.loads(path.read_text())["op"] == "matmul"


def sparse(path, start=b"", size=2**40):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_at_once(command, tmp_path):
    (path := tmp_path / "h100.csv.gz").write_bytes(gzip.compress(b"0" * 2**24) * 256)
    start_s = time.process_time()
    status, _, error = command(f"replay {path}")
    assert (status, error.count("\n")) == (2, 1) and "limit of 256 MiB" in error
    assert time.process_time() - start_s < 5


@pytest.mark.parametrize("size", [2**40, 2**27])
@pytest.mark.parametrize("line", ["cache import", "cache list --store", "report --store"])
def test_a_huge_bundle_or_line_is_refused(command, tmp_path, line, size):
    path = sparse(tmp_path / "huge", b'{"tilewright_bundle":1,"platforms":[]}\n', size)
    status, _, error = command(f"{line} {path}")
    assert status == 2 and "limit" in error


def test_huge_files_in_a_store_are_passed_over(store, caplog):
    key, card, folder = {"n": 1}, DEVICES["h100"], Store(store)
    journal = folder.path(key).with_suffix(".unfinished") / "0.jsonl"
    for path in (folder.path(key), store / ".platforms", calibration.path_for(card), journal):
        sparse(path)
    assert not folder.load(key).trials and not folder.platforms()
    assert not Journal(folder.path(key)).recover()
    assert calibration.constants_for(card) == card.constants
    assert ["limit" in record.message for record in caplog.records] == [True, True]
