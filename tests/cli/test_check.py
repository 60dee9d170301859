"""`tilewright check` fails a build for a wrong config or a slower kernel, and for nothing else."""

import json
import runpy

import pytest
from helpers import run_python
from user_kernels import script

PLANTED = """
    from tilewright._tuner import isolation
    isolation.HANG_S = 1  # which a GPU's process does not see

    @triton.autotune(blocks(1, 2, 4, 8, 16, 32, 64), ["n"])
    @triton.jit
    def planted(x, out, n, BLOCK: tl.constexpr):
        at = tl.arange(0, 64)
        value = 2 * tl.load(x + at)
        if BLOCK == 8:
            value += 3 * (at == 5)
        if BLOCK == 16:
            tl.store(out + (1 << 40), 1.0)
        if BLOCK == 32:
            while tl.load(x, volatile=True) > 0:
                tl.store(out, 0.0)
        tl.store(out + at, value)

    @triton.jit
    def scaled(x, out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, 64), BLOCK * tl.load(x + tl.arange(0, 64)))

    x, out = ramp(64), zeros(64)
    for _ in range(2):
        planted[(1,)](x, out, 64)
        assert torch.equal(out, 2 * x)
    triton.autotune(blocks(1, 2), [])(scaled)[(1,)](x, zeros(64), 64)
    tilewright.autotune(blocks(4), ["n"], verify=lambda x: 5 * x)(scaled)[(1,)](x, out, 64)

    def by_function(config):
        scaled[(1,)](x, out, 64, 1 + (config["BLOCK"] == 4))

    tilewright.tune(by_function, [{"BLOCK": n} for n in (1, 2, 4)], key={"n": 64}, max_trials=1)
    print("the program has ended")
"""
# The times are the script's own, as the interpreter's mean nothing.
TIMED = """
    factors = dict(zip((100, 200), map(float, sys.argv[1:])))
    for n, factor in factors.items():
        judge = Judge(lambda block: factor / block)
        judge.double(judge.tuned(double, blocks(64, 128), bucket={"n": "pow2"}), n)
"""


def check(*words):
    return run_python("-m", "tilewright", "check", *map(str, words))


def test_it_names_each_planted_fault_and_lets_the_program_end(tmp_path, store):
    done = check(script(tmp_path, PLANTED))
    ended, *lines, total = done.stdout.splitlines()
    assert (done.returncode, ended) == (1, "the program has ended"), done.stderr
    found = {tuple(line.replace(" num_", ": ").split(": ")[:3]): line for line in lines}
    assert found.keys() == {
        ("wrong", "planted(n=64)", "BLOCK=8"),
        ("crashes", "planted(n=64)", "BLOCK=16"),
        ("hangs", "planted(n=64)", "BLOCK=32"),
        ("disputed", "scaled()", "BLOCK=1"),
        ("disputed", "scaled()", "BLOCK=2"),
        ("wrong", "scaled(n=64)", "BLOCK=4"),
        ("wrong", "by_function(n=64)", "BLOCK=4"),
    }
    size = "out differs in 1 of 64 elements, by up to 3 where values reach 128"
    assert found["wrong", "planted(n=64)", "BLOCK=8"].endswith(size)
    assert "by up to 64 " in found["disputed", "scaled()", "BLOCK=1"]
    assert "out differs from the reference in 64 of" in found["wrong", "scaled(n=64)", "BLOCK=4"]
    assert total == "Checked 13 configs in 4 calls: 7 faults." and not store.exists()


def test_it_finds_a_slowdown_of_a_tenth_and_passes_one_of_a_fiftieth(
    tmp_path, command, monkeypatch
):
    program, bundle = script(tmp_path, TIMED), tmp_path / "tuned.jsonl"
    monkeypatch.setattr("sys.argv", [program, "1", "1"])
    runpy.run_path(program)
    assert command(f"cache export {bundle}")[0] == 0
    done = check("--against", bundle, "--json", program, 1.1, 1.02)
    found = json.loads(done.stdout)
    assert (done.returncode, found["compared"]) == (1, 2), done.stderr
    (line,) = found["lines"]
    assert (line["kind"], line["kernel"]) == ("slower", "double(n=100)")
    assert line["detail"] == "8.6 us, and 7.8 us in the bundle (+10.0%)"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{empty}", "launched no tuned kernel"),
        ("--slower 5 {empty}", "--slower needs --against"),
        ("--against {folder} --slower nan {empty}", "must be a percentage"),
        ("--against {folder}/none.jsonl {empty}", "no store or bundle"),
        ("--against {empty} {empty}", "is not a bundle"),
        ("{folder}/none.py", "there is no script"),
    ],
)
def test_it_refuses_what_would_check_nothing(line, cause, tmp_path, command):
    (empty := tmp_path / "empty.py").write_text("")
    status, _, error = command("check " + line.format(empty=empty, folder=tmp_path))
    assert status == 2 and cause in error


def test_a_program_that_fails_fails_the_check(tmp_path, command):
    (failing := tmp_path / "failing.py").write_text("raise SystemExit(3)")
    status, out, _ = command(f"check {failing}")
    assert status == 1 and "it ended with status 3" in out
