"""`ops.attention` and its gradients against fp64, for masks of every kind."""

import random
from dataclasses import replace

import pytest
import torch
from attention_cases import (
    KINDS,
    added,
    assert_right,
    exact,
    inputs,
    mask_of,
    pytorchs,
    with_gradients,
)
from helpers import DEVICE, WHERE, run_python

import tilewright
from tilewright import ArgumentError, ops
from tilewright._core.device import DEVICES
from tilewright._core.problem import View
from tilewright._gpu import program
from tilewright.ops._attention import functions, plan, vendor
from tilewright.ops._attention.problem import Attention, Gradients, MaskSpans
from tilewright.ops._attention.task import DONE_BY_CUDNN, ForwardTask, GradientsTask
from tilewright.ops._framework.tensors import view_of

HALF, BF16 = torch.half, torch.bfloat16
SIZE = 1 if DEVICE.interpreted else 8


@pytest.mark.parametrize("seed", range(2 * len(KINDS) * min(SIZE, 2)))
def test_any_mask_is_as_close_to_fp64_as_pytorchs_fused_kernel(seed, ours):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, group = draw.choice([(1, 1, 1), (2, 1, 3), (1, 2, 2), (2, 2, 1)])
    queries, keys = (draw.choice([1, 2, 17, 70, draw.randrange(1, 150 * SIZE)]) for _ in "qk")
    dtype, width = draw.choice([HALF, BF16]), draw.choice([8, 24, 64])
    sizes = (batch, key_heads * group, key_heads, queries, keys)
    tensors = inputs(*sizes, width, dtype, by_token=draw.random() < 0.5)
    if draw.random() < 0.5:
        tensors[3] = tensors[3].contiguous()
    mask = mask_of(KINDS[seed % len(KINDS)], batch, key_heads * group, queries, keys)
    if seed % 2:
        mask = added(mask, dtype, -torch.inf, has_bias=draw.random() < 0.5)
    found, expected = with_gradients(ops.attention, tensors, mask), exact(tensors, mask)
    on_cpu = [each.cpu() for each in tensors]  # where a row that sees nothing gives zeros
    fused = with_gradients(pytorchs, on_cpu, functions.in_full(*tensors[:2], mask).cpu())
    for mine, theirs, right in zip(found, fused, expected, strict=True):
        floor = torch.finfo(dtype).eps / 4 * right.norm() + 1e-5 * right.numel() ** 0.5
        assert (mine - right).norm() <= 1.5 * (theirs.to(WHERE) - right).norm() + floor


@pytest.mark.parametrize(
    ("dtype", "mask_type", "hiding"),
    [(BF16, BF16, "min"), (BF16, torch.float32, "min"), (HALF, HALF, -100.0), (HALF, HALF, -29999)],
)
def test_a_finite_value_hides_nothing_in_a_row_that_has_no_other(dtype, mask_type, hiding, ours):
    tensors = inputs(1, 2, 1, 40, 40, 16, dtype)
    mask = mask_of("causal", 1, 2, 40, 40) & (torch.arange(40, device=WHERE) >= 9)
    mask = added(mask, mask_type, torch.finfo(mask_type).min if hiding == "min" else hiding)
    found, expected = with_gradients(ops.attention, tensors, mask), exact(tensors, mask)
    assert expected[0][0, 0, 0].any()
    for mine, right in zip(found, expected, strict=True):  # fp32 adds 29,999 to within 0.001
        assert (mine - right).norm() <= 2 * torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("kind", ["sinks", "cache", "window", "none"])
def test_hidden_blocks_are_not_read(kind, ours):
    q, k, v, _ = inputs(1, 2, 1, 2, 1500, 16, HALF)
    mask = mask_of(kind, 1, 2, 2, 1500)
    expected = exact([q, k, v, q], mask)[:1]
    is_hidden = ~torch.nn.functional.pad(mask.any(0), (0, 36)).view(-1, 128).any(1)
    assert is_hidden.sum() > 4
    v[:, :, is_hidden.repeat_interleave(128)[:1500]] = torch.nan
    assert_right([ops.attention(q, k, v, mask)], expected)


def test_the_last_chunk_of_a_long_row(ours):
    tensors = inputs(1, 1, 1, 1, 4096, 8, HALF)
    mask = torch.zeros(4096, dtype=torch.bool, device=WHERE)
    for place in (4095, 0):
        mask[place] = True
        assert_right([ops.attention(*tensors[:3], mask)], exact(tensors, mask[None])[:1])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (1, 1)])
def test_lengths_of_0_and_1(queries, keys):
    tensors = inputs(2, 2, 1, queries, keys, 16, HALF)
    mask = mask_of("ones", 2, 2, queries, keys)
    assert_right(with_gradients(ops.attention, tensors, mask), exact(tensors, mask))


def test_any_layout_and_two_widths(ours):
    q, k, v, grad = inputs(2, 2, 2, 20, 30, 24, HALF, value_width=16)
    q, k = q.mT.contiguous().mT, torch.cat([k, k], 3)[..., 3:27]
    tensors = [q, k, v[:1].expand_as(v), grad[:, :, :1].expand_as(grad)]
    mask = mask_of("window", 2, 2, 20, 30).mT.contiguous().mT
    found = with_gradients(ops.attention, tensors, mask, scale=0.7)
    assert_right(found, exact(tensors, mask, scale=0.7))


def problem_of(kind, tensors, mask):
    return kind(*(view_of(View, each) for each in (*tensors[:3], mask)))


class Passes:
    """Both passes of one call, by any plan."""

    def __init__(self, tensors, mask):
        self.q, self.k, self.v, self.grad = tensors
        self.mask, self.expected = functions.in_full(self.q, self.k, mask), exact(tensors, mask)
        self.forward = ForwardTask(problem_of(Attention, tensors, self.mask), DEVICE)
        self.backward = GradientsTask(problem_of(Gradients, tensors, self.mask), DEVICE)
        self.spans, self.scale = functions.mask_spans(self.mask), self.q.shape[3] ** -0.5
        self.given = [self.q, self.k, self.v, self.mask, self.spans]
        self.results = ForwardTask.plain_route(*self.given, self.scale)
        self.key_spans = functions.mask_spans(self.mask, self.spans)

    def values(self, task, outputs=None):
        inputs = [*self.results, self.grad, self.key_spans] if task is self.backward else []
        like = (self.q, self.k, self.v) if inputs else self.results
        outputs = outputs or [torch.full_like(each, torch.nan) for each in like]
        return [*self.given, *inputs, *outputs, self.scale]

    def check(self, task, results):
        if task is self.backward:
            return assert_right(results, self.expected[1:])
        torch.testing.assert_close(results[1], self.results[1], rtol=1e-3, atol=1e-3)
        return assert_right(results[:1], self.expected[:1])


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("kind", "queries", "keys", "width"),
    [
        ("packed", 150, 150, 64),
        ("sinks", 72, 264, 128),
        ("left", 1, 1100, 128),
        ("right", 40, 40, 256),
    ],
)
def test_every_candidate(kind, queries, keys, width, ours):
    queries, keys = queries * SIZE if queries > 1 else 1, keys * SIZE
    tensors = inputs(1, 2, 1, queries, keys, width, BF16, by_token=True)
    passes = Passes(tensors, mask_of(kind, 1, 2, queries, keys))
    for task in (passes.forward, passes.backward) if queries > 1 else [passes.forward]:
        candidates = [e.candidate for e in task.rank(("triton", "torch"), "exhaustive")]
        if DEVICE.interpreted:  # where only the tiles differ
            candidates = candidates[:: len(candidates) - 1] if queries > 1 else candidates
        for candidate in candidates:
            program.start_compiling(task.plan(candidate), DEVICE)
        for candidate in candidates:
            values = passes.values(task)
            if candidate.backend == "torch":
                passes.check(task, task.torch_route(candidate, WHERE)(*values))
            else:
                program.load(task.plan(candidate), DEVICE, WHERE)(values)
                passes.check(task, [values[slot] for slot in task.output_slots])


@pytest.mark.parametrize("way", DONE_BY_CUDNN)
@pytest.mark.parametrize("kind", ["ones", "causal", "right", "left"])
def test_what_an_unmasked_kernel_has_wrong_is_mended(kind, way, ours):
    """Without cuDNN, the formula stands in for it, with NaN in the rows that it may spoil."""
    length = 136 * SIZE
    mask = mask_of(kind, 1, 1, length, length)
    if way == "masked" and kind == "left":
        mask = added(mask, BF16, torch.finfo(BF16).min)
    passes = Passes(inputs(1, 1, 1, length, length, 16, BF16), mask)
    assumed = mask_of("ones" if way == "unmasked" else "causal", 1, 1, length, length)[None, None]
    for task in (passes.forward, passes.backward):
        first = task.kernels("default")[0].candidate
        mend = program.load(task._plan(task.problem, first, DONE_BY_CUDNN[way]), DEVICE, WHERE)
        values = passes.values(task)
        if DEVICE.interpreted:
            values[plan.MASK] = passes.mask if way == "masked" else assumed
            results = list(task.plain_route(*values))
            if way == "masked":
                results[0][:, :, ~(passes.mask[0, 0] > -1).any(1)] = torch.nan
            mend(passes.values(task, results))
        else:
            results = type(task).cudnn(DONE_BY_CUDNN[way], mend, *values)
        passes.check(task, results)


def test_a_mask_that_changes_is_read_anew_and_causes_no_search():
    tensors = inputs(2, 2, 1, 40, 40, 16, HALF)
    mask = mask_of("right", 2, 2, 40, 40)
    with tilewright.settings(effort="quick", backends="triton"):
        with_gradients(ops.attention, tensors, mask)
        before = tilewright.stats()
        for kind in ("left", "random"):
            mask.data.copy_(mask_of(kind, 2, 2, 40, 40))  # which no version counts
            assert_right(with_gradients(ops.attention, tensors, mask), exact(tensors, mask))
    assert before.searches >= 2 and tilewright.stats() == before


def test_a_search_times_the_callers_mask_at_its_bucket():
    tensors = inputs(1, 2, 1, 48, 48, 16, HALF)
    mask = torch.block_diag(*[torch.ones(12, 12, device=WHERE)] * 4).bool()
    call = functions.AttentionCall("attention", (False, None), (*tensors[:3], mask, None))
    timed = call.task(DEVICE).bucket("qk").harness(WHERE).values[plan.MASK]
    assert torch.equal(timed[0, 0], torch.block_diag(*[mask.new_ones(16, 16)] * 4))


RECORDED = f"""
import torch, tilewright
from tilewright import ops
q = torch.randn(1, 1, 40, 16, dtype=torch.half, device="{WHERE}", requires_grad=True)
ops.attention(q, q, q, torch.ones(40, 40, device=q.device).tril(3).bool()).sum().backward()
print("misses", tilewright.stats().misses)
"""


def test_a_recorded_step_is_tuned_ahead_and_then_served(command, tmp_path, monkeypatch):
    (script := tmp_path / "step.py").write_text(RECORDED)
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    workload = tmp_path / "step.jsonl"
    recording = ("-m", "tilewright", "run", "--record", workload, script)
    done = run_python(*recording, TILEWRIGHT_MODE="serve")
    assert done.stdout == "misses 2\n", done.stderr
    status, out, error = command(f"tune {workload}")
    assert status == 0 and "skipped" not in out, error
    assert "gradients" in command("cache list")[1]
    assert command(f"report -o {tmp_path}/report.html")[0] == 0
    assert run_python(script, TILEWRIGHT_MODE="serve").stdout == "misses 0\n"


def test_explain_names_the_choice(ours):
    *tensors, _ = inputs(1, 2, 1, 40, 40, 16, HALF)
    text = str(tilewright.explain(ops.attention, *tensors, mask_of("left", 1, 2, 40, 40)))
    assert "attention 1x40x40 fp16, 2/1 heads of 16" in text and "blocks" in text


def test_a_wrong_result_fails_the_tuners_check():
    tensors = inputs(2, 4, 2, 20, 20, 16, BF16)
    mask = mask_of("right", 2, 4, 20, 20)
    for kind, problem in ((ForwardTask, Attention), (GradientsTask, Gradients)):
        task = kind(problem_of(problem, tensors, mask), DEVICE)
        values = task.harness(WHERE).values
        results = task.plain_route(*values)
        assert task.find_fault(values, results) is None
        results[0][-1, -1, 7] *= 1.2
        assert task.find_fault(values, results)


def test_spans_that_assume_nothing_serve_the_kernels(ours):
    tensors = inputs(1, 1, 1, 20, 20, 16, BF16)
    mask = added(mask_of("left", 1, 1, 20, 20), BF16, torch.finfo(BF16).min)
    spans = vendor.plain_spans(mask, None, None)
    out, _ = functions.forward(*tensors[:3], mask, spans, scale=0.25, trains=False)
    assert_right([out], exact(tensors, mask)[:1])


@pytest.mark.parametrize(
    "call", ["no mask", "fp32", "learned mask", "negative scale", "three axes"]
)
def test_what_has_no_kernel_is_pytorchs(call):
    tensors = inputs(2, 2, 2, 5, 5, 16, torch.float32 if call == "fp32" else HALF)
    mask, options = mask_of("causal", 2, 2, 5, 5), {}
    if call == "no mask":
        mask, options = None, {"is_causal": True}
    elif call == "learned mask":
        mask = added(mask, HALF, -torch.inf).requires_grad_()
    elif call == "negative scale":
        options = {"scale": -0.5}
    elif call == "three axes":
        tensors = [each[0] for each in tensors]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors[:3], mask, **options)
    for attend in (ops.attention, torch.compile(ops.attention, backend="aot_eager")):
        found = attend(*tensors[:3], mask, **options)
        assert torch.equal(found, expected) and found.requires_grad == expected.requires_grad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": (1, 3, 6, 16), "v": (1, 3, 6, 16)}, "`k` has 3 heads, which do not divide 4"),
        ({"k": (1, 2, 6, 8)}, "`k` of .* is not as wide"),
        ({"v": (1, 2, 7, 16)}, "`v` of .* is not as long"),
        ({"attn_mask": (6, 5)}, r"`attn_mask` of shape \[6, 5\] does not fit"),
        ({"is_causal": True}, "cannot be given with `is_causal`"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    given = {"q": (1, 4, 5, 16), "k": (1, 2, 6, 16), "v": (1, 2, 6, 16), "attn_mask": (5, 6)}
    arguments = {
        name: torch.zeros(value, dtype=HALF, device=WHERE) if type(value) is tuple else value
        for name, value in (given | changes).items()
    }
    with pytest.raises(ArgumentError, match=message):
        ops.attention(**arguments)


@pytest.mark.parametrize("card", ["t4", "a100", "h100", "mi300x"])
def test_the_first_configs_compile_and_fit(card):
    device = DEVICES[card]
    heads = View.of("fp16", (2, 4, 512, 128), (4 * 512 * 128, 512 * 128, 128, 1))
    mask = View.of("i1", (2, 1, 512, 512), (512 * 512, 0, 512, 1))
    whole = Attention(heads, heads, heads, mask)
    step = replace(whole, q=heads.resized((2, 4, 1, 128)), mask=mask.resized((2, 1, 1, 512)))
    tasks = [ForwardTask(whole, device), ForwardTask(step, device)]
    tasks.append(GradientsTask(Gradients(heads, heads, heads, mask), device))
    plans = [task.plan(task.kernels("default")[0].candidate) for task in tasks]
    plans.append(plan.spans(MaskSpans(mask, by_key=True), device))
    for jobs in [program.start_compiling(each, device) for each in plans]:
        assert program.wait_for_binaries(jobs, device)


@pytest.mark.gpu
def test_a_replayed_graph_follows_its_mask_with_no_wait_for_the_host():
    tensors = inputs(2, 8, 2, 512, 512, 64, BF16, by_token=True)
    mask = mask_of("causal", 2, 8, 512, 512).repeat(2, 1, 1, 1)
    with_gradients(ops.attention, tensors, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = with_gradients(ops.attention, tensors, mask)
    for kind in ("causal", "right", "left", "packed", "random"):
        mask.copy_(mask_of(kind, 2, 8, 512, 512))
        graph.replay()
        assert_right(found, exact(tensors, mask))
