"""The vote tells rounding from a fault, and an input that is reused from an output."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, run_python
from user_kernels import FRONTS, Judge, blocks, script, tune_and_launch, warnings, winner, zeros

import tilewright
from tilewright._core.store import catalogue
from tilewright._gpu import closeness
from tilewright._triton.interpreter import install_fixes

ROWS, WIDTH = 64, 64


@triton.jit
def half_sums(x, out, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    """Sums rows, and rounds to 16 bits after each block."""
    rows = tl.arange(0, 64)
    total = tl.zeros((64,), tl.float16)
    for start in range(0, n, BLOCK):
        part = tl.load(x + rows[:, None] * n + start + tl.arange(0, BLOCK)[None, :])
        total = (total + tl.sum(part.to(tl.float32), 1)).to(tl.float16)
    if BLOCK == 32:
        total += FAULT * (rows == 5).to(tl.float16)
    tl.store(out + rows, total)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    """The largest block makes the sum 4% too large."""
    at = tl.arange(0, 64)[:, None] * n + tl.arange(0, 64)[None, :]
    weights = tl.exp(tl.load(x + at).to(tl.float32) - 70)
    tl.store(out + at, weights / (tl.sum(weights, 1)[:, None] * (1.04 if BLOCK == 32 else 1)))


def cancelling():
    """Each row's terms add up to hundreds and then back, to about 3."""
    large = 10 + 5 * torch.rand(ROWS, WIDTH // 2, device=WHERE)
    x = torch.cat([large, -large.flip(1)], dim=1) + 0.4 * torch.randn(ROWS, WIDTH, device=WHERE)
    return x.half()


@pytest.mark.parametrize("front", FRONTS)
def test_the_rounding_of_a_sum_that_cancels_is_no_dispute(front, caplog):
    install_fixes()  # for the loop's bound, as the first launches are not tuned
    x, results = cancelling(), []
    before = x.clone()
    for block in (4, 8):
        half_sums[(1,)](x, out := zeros(ROWS, dtype=torch.float16), WIDTH, 0, block)
        results.append(out)
    assert closeness.gap(*results, closeness.TOLERANCES[torch.float16]).beyond_tolerance > 20
    configs = [triton.Config({"BLOCK": block, "FAULT": 0}) for block in (4, 8)]
    tune_and_launch(front, half_sums, configs, (1,), x, out.zero_(), WIDTH)
    assert not warnings(caplog) and torch.equal(x, before)
    torch.testing.assert_close(out.double(), x.double().sum(1), atol=1, rtol=0)


@triton.jit
def product_less(a, b, c, out, WAY: tl.constexpr, BLOCK: tl.constexpr):
    """The largest block may round the product to 16 bits, or be slightly wrong in one place."""
    at = tl.arange(0, 4096)
    product = tl.load(a + at).to(tl.float32) * tl.load(b + at).to(tl.float32)
    if BLOCK == 32 and WAY == "rounds":
        product = product.to(tl.float16).to(tl.float32)
    if BLOCK == 32 and WAY == "errs":
        product += 0.007 * (at == 0)
    tl.store(out + at, product - tl.load(c + at))


@pytest.mark.parametrize(
    ("way", "cancelled", "best"), [("rounds", 4, 32), ("errs", 4, 8), ("rounds", 64, 8)]
)
def test_a_faint_difference_needs_only_one_configs_rounding_to_explain_it(way, cancelled, best):
    """As in fla's `chunk_kda`, the other configs' own errors are far smaller."""
    a, b = (0.1 * torch.randn(4096, device=WHERE).half() for _ in range(2))
    a[:72], b[:72] = (4 + torch.rand(72, device=WHERE) for _ in range(2))
    c, out, judge = zeros(4096, dtype=torch.float16), zeros(4096) + 7, Judge()
    c[:cancelled] = (a * b)[:cancelled]
    kernel = judge.tuned(product_less, blocks(4, 8, 32))
    kernel[judge.grid(programs=1)](a, b, c, out, way)
    assert winner(kernel) == best
    torch.testing.assert_close(out, a.float() * b.float() - c, atol=0.008, rtol=0)


@triton.jit
def partial_sums(x, sums, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    """Leaves a sum for each block of a row, for the caller to add up."""
    row, block = tl.program_id(1), tl.program_id(0)
    total = tl.sum(tl.load(x + row * n + block * BLOCK + tl.arange(0, BLOCK)))
    tl.store(sums + row * (n // 8) + block, total * (FAULT if BLOCK == 32 else 1))


@pytest.mark.parametrize("fault", [1, 1.1])
@pytest.mark.parametrize("mean", [0, 20])
def test_partial_sums_agree_with_their_sums(fault, mean, caplog):
    x, sums = mean + torch.randn(4, WIDTH, device=WHERE), zeros(4, WIDTH // 8)
    judge = Judge()
    kernel = judge.tuned(partial_sums, blocks(8, 16, 32), reset_to_zero=["sums"])
    kernel[lambda values: (*judge.grid(WIDTH)(values), 4)](x, sums, WIDTH, fault)
    torch.testing.assert_close(sums.sum(1), x.sum(1))
    assert winner(kernel) == (32 if fault == 1 else 16)
    assert bool(warnings(caplog)) == (fault != 1)


@triton.jit
def sums_and_a_copy(x, sums, copy, n, BLOCK: tl.constexpr):
    """The largest block copies too little, which has the outputs poisoned."""
    partial_sums(x, sums, n, 1, BLOCK)
    at = tl.program_id(1) * n + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(copy + at, tl.load(x + at), tl.arange(0, BLOCK) < 32)


def test_partial_sums_agree_once_the_outputs_are_poisoned():
    x, sums, copy = torch.randn(4, 128, device=WHERE), zeros(4, 16), zeros(4, 128)
    judge = Judge()
    kernel = judge.tuned(sums_and_a_copy, blocks(8, 16, 32, 64), reset_to_zero=["sums"])
    kernel[lambda values: (*judge.grid(128)(values), 4)](x, sums, copy, 128)
    torch.testing.assert_close(sums.sum(1), x.sum(1))
    assert winner(kernel) == 32 and torch.equal(copy, x)


def test_other_differences_do_not_pass_for_partial_sums():
    many, start = torch.randn(4, 7, device=WHERE), zeros(4, 7)
    few = torch.cat([many[:, :4].sum(1, True), many[:, 4:].sum(1, True), start[:, 2:]], 1)
    assert closeness.are_partial_sums(few, many, start, 1e-3)
    assert closeness.are_partial_sums(many, few, start, 1e-3)
    assert not closeness.are_partial_sums(few, many, start + 1, 1e-3)
    for wrong in (
        many.flip(1),
        few.flip(0),
        few[:, [1, 0, 2, 3, 4, 5, 6]],
        few / 2,
        few.where(few == 0, torch.nan),
        few.where(few != 0, 1),
        start,
    ):
        assert not closeness.are_partial_sums(wrong, many, start, 1e-3)


@triton.jit
def softmax_in_one_block(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * n + at, at < n, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    tl.store(out + tl.program_id(0) * n + at, weights / tl.sum(weights), at < n)


ROW_OF = {
    "random": lambda n: torch.randn(n, device=WHERE),
    "constant": lambda n: zeros(n) + 0.5,
    "nearly constant": lambda n: 1e-4 * torch.randn(n, device=WHERE),
    "ramp": lambda n: torch.arange(n, device=WHERE) / n,
    "periodic": lambda n: torch.arange(n, device=WHERE) % 4.0,
}


@pytest.mark.parametrize("row", ROW_OF)
@pytest.mark.parametrize("n", [25, 32])
@pytest.mark.parametrize("output", ["in place", "zeros", "reset"])
def test_a_softmax_of_too_few_columns_is_rejected_though_its_total_is_right(row, n, output, caplog):
    x = ROW_OF[row](n).repeat(2, 1)
    expected, out = x.softmax(1), x if output == "in place" else zeros(2, n)
    judge, reset = Judge(score=float), ["out"] * (output == "reset")
    kernel = judge.tuned(softmax_in_one_block, blocks(16, 32, 64), reset_to_zero=reset)
    kernel[judge.grid(programs=2)](x, out, n)
    torch.testing.assert_close(out, expected)
    assert winner(kernel) == 32 and len(warnings(caplog)) == 1


@pytest.mark.gpu
def test_a_config_that_was_skipped_for_having_anothers_binary_can_still_be_compared(store):
    x, out = cancelling(), zeros(ROWS, dtype=torch.float16)
    configs = [config for stages in (2, 3, 4) for config in blocks(4, 8, num_stages=stages)]
    for config in configs:  # so they are tried in the search's order, which starts with 3 stages
        half_sums[(1,)](x, out, WIDTH, FAULT=0, **config.all_kwargs())
    tilewright.autotune(configs, ["n"])(half_sums)[(1,)](x, out.zero_(), WIDTH, FAULT=0)
    torch.testing.assert_close(out.double(), x.double().sum(1), atol=1, rtol=0)
    (entry,) = catalogue.entries(store)
    assert sum("the same binary" in trial.reason for trial in entry.trials.values()) == 4


@pytest.mark.parametrize("fault", [1.5, 50, float("nan")])
def test_a_fault_in_one_such_sum_is_still_found(fault, caplog):
    judge = Judge()
    kernel = judge.tuned(half_sums, blocks(4, 8, 32))
    kernel[judge.grid(programs=1)](cancelling(), zeros(ROWS, dtype=torch.float16), WIDTH, fault)
    (said,) = warnings(caplog)
    assert winner(kernel) == 8 and "rejected config BLOCK=32" in said and "out differs in" in said


def test_a_result_that_is_sensitive_to_its_inputs_excuses_no_fault(caplog):
    """One step of these logits changes a weight by 6%, which is more than the fault."""
    x = (70 + torch.randn(ROWS, WIDTH, device=WHERE)).half()
    judge = Judge()
    kernel = judge.tuned(softmax, blocks(4, 8, 32))
    kernel[judge.grid(programs=1)](x, zeros(ROWS, WIDTH), WIDTH)
    assert winner(kernel) == 8 and "rejected config BLOCK=32" in warnings(caplog)[0]


@pytest.mark.private_api
def test_the_ir_tells_scratch_space_from_an_output_and_a_stale_buffer_hides_nothing(tmp_path):
    """The IR is real. PyTorch does each launch's work, so that this needs no GPU."""
    body = """
        from tilewright._core.trial import Candidate
        from tilewright._tuner.voting import ByAgreement
        from tilewright._tuner.launch import KernelLaunch
        from tilewright._tuner.memory import Memory

        @triton.jit
        def twice(x, out, WAY: tl.constexpr):
            at = tl.arange(0, 16)
            value = 2 * tl.load(x + at)
            if WAY == "through x" or WAY == "updates x":
                tl.store(x + at, value)
            if WAY == "through x":
                tl.debug_barrier()
                value = tl.load(x + 15 - at)
            tl.store(out + at, value)

        def fault_of(leader, other, stale=0):
            x, out = torch.ones(16, device=WHERE), zeros(16) + stale

            def run_of(way):
                compiled = twice.warmup(x, out, way, grid=(1,))

                def send(_):
                    out.copy_(2 * x + (way == "wrong"))
                    x.mul_(2 if way.endswith("x") else 1)

                values = {"x": x, "out": out, "WAY": way}
                launch = KernelLaunch("twice", compiled, values, ((x, out), {"grid": (1,)}), send)
                return lambda memory: memory.launch(launch)

            runs = {Candidate("triton", way): run_of(way) for way in (leader, other)}
            with Memory(WHERE, "twice") as memory:
                checker = ByAgreement(memory, runs, (), lambda candidate: candidate)
                for candidate, run in runs.items():
                    checker.record(candidate, memory.run(run))
                    checker.results_differ()
                return checker.check(Candidate("triton", leader))

        for pair in (("direct", "through x"), ("through x", "direct")):
            assert fault_of(*pair) == (None, False, None), fault_of(*pair)
        assert "writes only part" in fault_of("direct", "updates x").fault
        # The right config changes nothing in a buffer that holds its answer, and still has a vote.
        assert fault_of("wrong", "direct", stale=2).is_disputed
    """
    done = run_python(script(tmp_path, body, compiles=True))
    assert done.returncode == 0, done.stderr
