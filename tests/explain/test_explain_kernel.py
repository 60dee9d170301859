"""`explain`, `cache show` and the report, for a user's kernel."""

import json

import pytest
import triton
from helpers import run_python
from user_kernels import Judge, add_one, blocks, double, script

import tilewright
from tilewright._core.launch import Resources
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry, Scope, TimedCall
from tilewright._core.trial import Candidate, Trial
from tilewright._explain.search import search_of


def test_it_says_why_each_key_was_won_and_what_a_parameter_is_worth():
    judge = Judge({16: 0.03, 32: 0.02, 64: 0.025}.get)
    kernel = judge.tuned(double, blocks(16, 32, 64))
    assert "no results here" in str(tilewright.explain(kernel))
    for n in (100, 20):
        judge.double(kernel, n)
    judge.double(judge.tuned(double, blocks(16, 32), verify=False), 7)  # another definition
    explanation = tilewright.explain(triton.heuristics({})(kernel))
    assert [search.call for search in explanation.searches] == ["double(n=20)", "double(n=100)"]
    assert explanation.searches[0].worth == {"BLOCK": {32: 1, 64: 1.25, 16: 1.5}}
    assert "runs in 20.0 us, and the next config in 25.0" in str(explanation)
    assert "Against BLOCK=32, the best with 64 takes +25%, 16 takes +50%." in str(explanation)
    assert not tilewright.explain(add_one).searches
    with pytest.raises(tilewright.ArgumentError, match="takes a kernel alone"):
        tilewright.explain(kernel, 100)


def test_resources_and_limits_are_shown_in_each_place(store, command, tmp_path):
    def trial(warps, time_us, smem_bytes, registers):
        candidate = Candidate("triton", "config", (("num_warps", warps),))
        return Trial(
            candidate, samples_us=(time_us,), resources=Resources(smem_bytes, registers, 8)
        )

    trials = [trial(4, 100, 0, 128), trial(8, 110, 100 * 1024, 32), trial(1, 120, 0, 16)]
    card = {"name": "NVIDIA H100 80GB HBM3", "arch": 90, "sm_count": 132}
    key = {"op": "kernel", "kernel": "<b>", "arguments": {}, "device": card, "triton": "3.6"}
    # In 100 us, this card moves 310 MB, and does 85.4 GFLOP on 16-bit inputs.
    call = TimedCall({}, 0, 155_000_000, {"16-bit": 21.35e9})
    winners = {Scope(("triton",), "default"): trials[0].candidate}
    entry = Entry(key, {t.candidate: t for t in trials}, winners, timed_call=call)
    search = search_of(entry)
    # Four programs by their registers, two by their shared memory, and the most that there can be.
    assert [c.occupancy for c in (search.winner, *search.others)] == [16 / 64, 16 / 64, 32 / 64]
    catalogue.merge(store, [entry])
    (name,) = catalogue.paths(store)
    assert command(f"report -o {tmp_path}/report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    for text in (search.table(), command(f"cache show {name}")[1], page):
        assert "It reaches 50% of the bandwidth and 25% of the rate for its dots." in text
        assert "100 KiB" in text and "8 B" in text
    assert "<b>" not in page


@pytest.mark.private_api
def test_a_search_counts_the_winners_bytes_and_flops_from_its_ir(tmp_path):
    body = """
        import json
        from tilewright._bench.plain_gemm import gemm
        from tilewright._core.store import catalogue
        from tilewright._core.settings import current

        @triton.jit
        def causal(x, lengths, n, WAY: tl.constexpr, BLOCK: tl.constexpr):
            at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
            tile, total, row = tl.load(x + at), tl.zeros((16, 16), tl.float32), tl.program_id(0)
            end = tl.load(lengths) if WAY == "loaded" else tl.minimum(row + 1, n)
            for _ in range(tl.program_id(1), 5, tl.num_programs(1)):
                if row % 2 == 0:
                    for _ in range(end):
                        total = tl.dot(tile, tile, total)
                else:
                    total = tl.dot(tile.to(tl.float16), tile.to(tl.float16), total)
            tl.store(x + at, total)

        for way in ("counted", "loaded"):
            kernel = tilewright.autotune(blocks(1, 2), ["WAY"], verify=False)(causal)
            kernel[(6, 2)](zeros(16, 16), zeros(1).int(), 4, way)
        a, b, c = (zeros(*shape).half() for shape in ((128, 96), (64, 96), (128, 64)))
        tile = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}
        configs = [triton.Config(tile, num_stages=n) for n in (1, 2)]
        tilewright.autotune(configs, [], verify=False)(gemm)[(2,)](a, b, c, 128, 64, 96)
        entries = catalogue.entries(current().store)
        print(json.dumps({e.key["arguments"].get("WAY"): vars(e.timed_call) for e in entries}))
    """
    done = run_python(script(tmp_path, body, compiles=True))
    assert done.returncode == 0, done.stderr
    calls, dot = json.loads(done.stdout), 2 * 16**3
    assert calls["counted"]["flops"] == {"tf32": 5 * (1 + 3 + 4) * dot, "16-bit": 5 * 3 * dot}
    assert calls["counted"]["moved_bytes"] == 2 * 16 * 16 * 4 and calls["loaded"]["flops"] == {}
    assert calls["null"]["flops"] == {"16-bit": 2 * 128 * 64 * 96}
    assert calls["null"]["moved_bytes"] == 2 * (128 * 96 + 64 * 96 + 128 * 64)
