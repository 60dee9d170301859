import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import operands, run_python

import tilewright
from tilewright._core.settings import current


def test_a_block_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "Torch, triton")
    monkeypatch.delenv("TILEWRIGHT_STORE")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    with tilewright.settings(effort="exhaustive"), tilewright.settings(backends=["torch"]):
        assert (current().effort, current().backends) == ("exhaustive", ("torch",))
    assert (current().effort, current().backends) == ("quick", ("triton", "torch"))
    assert (current().mode, current().store) == ("tune", Path("/caches/tilewright"))


def test_paths_follow_the_home_and_the_working_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_BUNDLE", "tuned.jsonl")
    for name in ("TILEWRIGHT_STORE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        assert current().bundle == (folder / "tuned.jsonl",)
        monkeypatch.setenv("HOME", str(folder))
        assert current().store == folder / ".cache" / "tilewright"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert current().store == tmp_path / "tilewright"


def test_a_block_belongs_to_its_thread_or_task():
    async def mode_after_a_switch(mode):
        with tilewright.settings(mode=mode):
            await asyncio.sleep(0)
            return current().mode

    async def both():
        return await asyncio.gather(mode_after_a_switch("predict"), mode_after_a_switch("tune"))

    assert asyncio.run(both()) == ["predict", "tune"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(current).result()
        with tilewright.settings(mode="predict"):
            assert pool.submit(current).result().mode == "tune"


def test_a_warm_call_notices_new_settings(monkeypatch, store):
    a, b = operands(16, 16, 16)
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    tilewright.ops.mm(a, b)
    assert not store.exists()
    monkeypatch.setenv("TILEWRIGHT_MODE", "tune")
    tilewright.ops.mm(a, b)
    assert list(store.glob("*.json"))


@pytest.mark.parametrize(
    "bad",
    [{"mode": "fast"}, {"backends": "cutlass"}, {"backends": []}, {"effort": 3}, {"store": 3}],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(tilewright.ArgumentError, match=next(iter(bad))), tilewright.settings(**bad):
        pass


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "heroic")
    with pytest.raises(tilewright.ArgumentError, match=r"TILEWRIGHT_EFFORT.*heroic"):
        tilewright.ops.mm(*operands(16, 16, 16))


def test_importing_touches_no_gpu_and_starts_nothing():
    script = """
import os, sys, threading, tilewright
assert "torch" not in sys.modules and "triton" not in sys.modules
from tilewright.ops import *
import torch
assert not torch.cuda.is_initialized() and threading.active_count() == 1
try:
    os.wait()
except ChildProcessError:
    print("no children")
"""
    done = run_python("-c", script, PATH="")
    assert done.stdout == "no children\n", done.stderr


def test_the_command_line_starts_without_the_heavy_libraries():
    script = """
import sys, tilewright._cli.app
print(sorted({"numpy", "torch", "triton"} & sys.modules.keys()))
"""
    done = run_python("-c", script)
    assert done.stdout == "[]\n", done.stderr
