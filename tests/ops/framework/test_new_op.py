"""A new op is one folder and one line of the registry, which these add to a copy of the package."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from helpers import WHERE, copy_of_the_package, edit, run_python

CALL = f"""
import torch, tilewright
from tilewright import ops

def check(function, rows=3):
    x = torch.randn(100, rows, device="{WHERE}").T.requires_grad_()
    found, exact = function(x), (x.double().sum(1), x.double().amax(1))
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-5, atol=1e-5)
    gradients = (torch.autograd.grad((sums + 2 * peaks).sum(), x) for sums, peaks in (found, exact))
    torch.testing.assert_close(*gradients)
    return x

x = check(ops.row_stats)
"""
EXPLAIN_AND_TRACE = """
explanation = tilewright.explain(ops.row_stats, x)
print(explanation.source, explanation.choice.family, len(explanation.runners_up))
print(explanation.problem, tilewright.explain("row_stats", x, device="h100").source)

graphs = []
def keep(graph, _):
    graphs.append(graph.code)
    return graph
check(torch.compile(ops.row_stats, backend=keep, fullgraph=True))
print(graphs[0].count("torch.ops.tilewright.row_stats("))
compiled = torch.compile(ops.row_stats, backend="aot_eager", fullgraph=True, dynamic=True)
check(compiled, 2), check(compiled, 5)
"""


@pytest.fixture
def package(tmp_path):
    copy, variables = copy_of_the_package(tmp_path)
    shutil.copytree(Path(__file__).with_name("row_stats"), copy / "ops" / "_row_stats")
    last = '_register("tilewright.ops._conv")\n'
    edit(copy / "ops" / "__init__.py", last, f'{last}_register("tilewright.ops._row_stats")\n')
    return copy, partial(run_python, TILEWRIGHT_BACKENDS="triton", **variables)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_tunes_stores_explains_and_traces(package):
    _, python = package
    assert "tuned row_stats 3x100 fp32" in output(python("-c", CALL, TRITON_PRINT_AUTOTUNING="1"))
    lines = output(python("-c", CALL + EXPLAIN_AND_TRACE)).splitlines()
    assert lines == ["stored row 1", "row_stats 3x100 fp32 predicted", "1"]
    (row,) = json.loads(
        output(python("-m", "tilewright", "cache", "list", "--match", "3x100", "--json"))
    )["results"]
    assert row["problem"] == "row_stats 3x100 fp32" and row["summary"].startswith("row block=")


def test_it_is_recorded_and_tuned_ahead_and_a_new_field_keeps_its_results(package, tmp_path):
    (copy, python), workload = package, str(tmp_path / "work.jsonl")
    (script := tmp_path / "program.py").write_text(CALL)
    output(
        python("-m", "tilewright", "run", "--record", workload, script, TILEWRIGHT_MODE="predict")
    )
    (row,) = json.loads(output(python("-m", "tilewright", "tune", workload, "--json")))["problems"]
    assert (row["shape"], row["source"]) == ("row_stats 3x100 fp32", "measured")

    edit(
        copy / "ops/_row_stats/problem.py",
        "    x: View\n",
        "    x: View\n    mask: View | None = None\n",
    )
    edit(
        copy / "_core/problem.py",
        "    rank: ClassVar",
        "    is_new: bool = False\n    rank: ClassVar",
    )
    output(python("-c", CALL, TILEWRIGHT_MODE="frozen"))
    edit(copy / "ops/_row_stats/__init__.py", '"1"', '"2"')
    assert "NotTunedError" in python("-c", CALL, TILEWRIGHT_MODE="frozen").stderr


def test_a_candidate_that_kills_two_processes_is_skipped(package):
    copy, python = package
    killer = "lambda *_: __import__('os')._exit(9)"
    edit(copy / "ops/_row_stats/task.py", "return in_pytorch", f"return {killer}")
    runs = [python("-c", CALL, TILEWRIGHT_BACKENDS="triton,torch") for _ in range(3)]
    assert [done.returncode for done in runs] == [9, 9, 0]
    assert "rejected reductions: two processes in turn" in runs[-1].stderr
