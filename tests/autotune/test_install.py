"""install, uninstall and `tilewright run`."""

import functools
import json
import os

import pytest
import triton
from helpers import run_python
from triton.runtime import Autotuner
from user_kernels import Judge, add_one, blocks, double, winner, zeros

import tilewright

pytestmark = pytest.mark.private_api


@pytest.fixture(autouse=True)
def _stock_afterwards():
    run = Autotuner.run
    yield
    tilewright.uninstall()
    Autotuner.run = run


def launches_seen(subclass=Autotuner):
    """By the data: 1 under our tuner, and one more for each of stock's trials."""
    judge, x = Judge(), zeros(20)
    kernel = subclass(add_one, add_one.arg_names, blocks(16, 32), ["n"], None, None, do_bench=judge)
    kernel[judge.grid(20)](x, 20)
    return x[0].item()


def wrap_run():
    """As fla does on import."""
    inner = Autotuner.run
    Autotuner.run = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))


def test_it_reaches_subclasses_and_kernels_decorated_before():
    class Subclass(Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    judge, x, stock = Judge(), zeros(20), Autotuner.run
    earlier = triton.autotune(blocks(16, 32), ["n"], do_bench=judge)(add_one)
    tilewright.install()
    tilewright.install()
    earlier[judge.grid(20)](x, 20)
    assert (x == 1).all() and launches_seen(Subclass) == 1
    tilewright.uninstall()
    assert Autotuner.run is stock and launches_seen() == 3


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_library_may_wrap_run_before_or_after(wrapped_first):
    for step in (wrap_run, tilewright.install)[:: 1 if wrapped_first else -1]:
        step()
    assert launches_seen() == 1
    tilewright.uninstall()
    assert launches_seen() == 3
    tilewright.install()
    assert launches_seen() == 1


def test_a_subclass_keeps_its_own_pruning_and_timing():
    class Subclass(Autotuner):
        def prune_configs(self, kwargs):
            return [config for config in self.configs if config.kwargs["BLOCK"] < self.nargs["n"]]

        def _bench(self, *args, config, **kwargs):
            return [-config.kwargs["BLOCK"]] * 3

    tilewright.install()
    kernel = Subclass(double, double.arg_names, blocks(16, 64, 128), ["n"], None, None)
    Judge().double(kernel, n=100)
    assert winner(kernel) == 64


PROGRAM = """
import multiprocessing, os, sys
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"  # too late, if Triton has been imported for us
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"])
@triton.jit
def bump(x, n, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x) + tl.cdiv(n, n))

def main(n):
    x = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
    bump[(1,)](x, n)
    print(x.item(), flush=True)

if __name__ == "__main__":
    main(2)
    if sys.argv[1] == "--spawn":
        child = multiprocessing.get_context("spawn").Process(target=main, args=(3,))
        child.start()
        child.join()
    print(*sys.argv[1:], getattr(sys, "customised", False))
    sys.exit(7)
"""


@pytest.mark.oldest_only
def test_run_is_python_with_our_tuner_in_it_and_its_children(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    done = run_python("-m", "tilewright", "run", "--json", "program.py", "--spawn", "-m", "--help")
    assert (done.returncode, done.stdout) == (7, "1.0\n1.0\n--spawn -m --help False\n"), done.stderr
    searches = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    assert [search["tuned"] for search in searches] == ["bump(n=2)", "bump(n=3)"]

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    done = run_python("-m", "tilewright", "run", "--json", "-m", "program", "x")
    assert (done.stdout, "tuned" in done.stderr) == ("1.0\nx True\n", False), done.stderr


@pytest.mark.parametrize("arguments", [["missing.py"], ["-m", "missing"], []])
def test_run_refuses_in_one_line(arguments):
    done = run_python("-m", "tilewright", "run", *arguments)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
