"""Under `batch_invariant`, a row of a product has the same bits in any batch.

Only a GPU can show that, as the interpreter's dot is NumPy's. The other tests show that nothing
which is known to change a row's bits can run.
"""

import re
import subprocess

import pytest
import torch
import triton
from backend_passes import compiled
from every_config import Forced
from helpers import DEVICE, WHERE, assert_right, exact, operands, randn
from torch.nn import functional
from user_kernels import warnings

import tilewright
from tilewright import NoKernelError, ops
from tilewright._cases.cases import Case
from tilewright._core.device import DEVICES
from tilewright._core.log import warn_once
from tilewright._gpu.program import start_compiling, wait_for_binaries

H100 = DEVICES["h100"]
N, K = 1024, 4104  # a long K, which few rows would split, with a ragged end
NARROW = 40  # so few columns that K is cut into slices


@pytest.fixture(autouse=True)
def _invariant(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BATCH_INVARIANT", "1")


def calls(make, dtype=torch.bfloat16):
    """Gives, for each op, a function from some rows to its call."""
    w, up, bias, experts = (make(*s, dtype=dtype) for s in ((N, K), (N, K), (N,), (2, N, K)))

    def offsets(x):
        return torch.tensor([0, len(x)], dtype=torch.int32, device=x.device)

    return {
        "mm": lambda x: (ops.mm, (x, w.T), {}),
        "addmm": lambda x: (ops.addmm, (bias, x, w.T), {"alpha": 0.3, "beta": 1.7}),
        "linear": lambda x: (ops.linear, (x, w, bias), {"activation": "gelu_tanh"}),
        "bmm": lambda x: (ops.bmm, (x[None], w.T[None]), {}),
        "narrow": lambda x: (ops.linear, (x, w[:NARROW], bias[:NARROW]), {}),
        "gated_linear": lambda x: (ops.gated_linear, (x, w, up), {}),
        "gated_bias": lambda x: (ops.gated_linear, (x, w, up, bias, bias), {}),
        "grouped_mm": lambda x: (ops.grouped_mm, (x, experts.mT, offsets(x)), {}),
    }


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def forced(call, device):
    function, args, kwargs = call
    return Forced.of(function, *args, device=device, **kwargs)


@pytest.mark.parametrize("card", ["h100", "a100", "b200", "mi300x"])
def test_every_candidate_is_ours_and_sums_k_in_one_order_before_anything_else(card):
    for name, call in calls(meta).items():
        for rows in (1, 200, 8192):
            each = forced(call(meta(rows, K)), DEVICES[card])
            ranking = each.task.rank(("triton", "torch"), "default")
            assert ranking and {e.candidate.backend for e in ranking} == {"triton"}, (name, rows)
            if name == "narrow":
                assert {c.split for c in each.configs} == {1, 8}
                launches = (each.plan(c).launches[-1].args for c in each.configs)
                cuts = {(args["slices"].value.value, args["BLOCK_K"]) for args in launches}
                assert cuts == {(8, 128)}
            else:
                assert {(c.split, c.tail) for c in each.configs} == {(1, 0)}
            for config in {c.family: c for c in each.configs}.values():
                hooks = each.plan(config).launches[-1].args["epilogue"].hooks
                assert "initialise" not in " ".join(hooks), (name, config)


def test_without_the_setting_these_calls_could_split_k_and_their_keys_are_others():
    call = calls(meta)["linear"](meta(1, K))
    invariant = forced(call, H100).task
    with tilewright.settings(batch_invariant=False):
        usual = forced(call, H100)
    splitting = [config.candidate() for config in usual.configs if config.split > 1]
    assert splitting and not any(map(invariant.admits, splitting))
    assert invariant.key() != usual.task.key() and "batch_invariant" not in str(usual.task.key())


def test_no_kernel_fuses_a_multiply_and_an_add_of_its_epilogue(tmp_path):
    call = calls(meta)["addmm"](meta(512, K))
    invariant = forced(call, H100)
    with tilewright.settings(batch_invariant=False):
        usual = forced(call, H100)
    configs = {c.family.kernel: c for c in invariant.leaders}
    plans = [*map(invariant.plan, configs.values()), usual.plan(configs["pointer"])]
    fuses = []
    for jobs in [start_compiling(plan, H100) for plan in plans]:
        (cubin := tmp_path / "kernel.cubin").write_bytes(wait_for_binaries(jobs, H100)[-1].image)
        fuses.append(b"FFMA" in subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin]))
    assert fuses == [False, False, False, True]


@pytest.mark.parametrize("mode", ["tune", "predict", "serve", "background"])
def test_our_kernel_runs_in_every_mode(mode):
    a, b = operands(24, 32, 48)
    with tilewright.settings(mode=mode):
        assert_right(ops.mm(a, b), exact(a, b))
        explanation = tilewright.explain(ops.mm, a, b)
    assert {o.backend for o in (explanation.choice, *explanation.runners_up)} == {"triton"}


def test_slices_have_the_same_bits_from_one_program_as_from_several():
    a, b = operands(3, 16, K, dtype=torch.float32)
    each = Forced.of(ops.mm, a, b)
    several = next(config for config in each.configs if config.split > 1)
    one = next(c for c in each.configs if c.split == 1 and c[1:6] == several[1:6])
    assert_right(each.run(one), exact(a, b))
    assert torch.equal(each.run(one), each.run(several))


def test_the_commands_pose_the_problem_that_a_call_does():
    call = calls(meta)["mm"](meta(24, K))
    assert Case("mm", (24, N, K)).task(H100).key() == forced(call, H100).task.key()


def test_what_it_cannot_cover_is_refused_or_named(caplog):
    a, b = operands(16, 16, 32)
    with pytest.raises(NoKernelError, match=r"float64.*batch_invariant needs one"):
        ops.mm(a.double(), b.double())
    with pytest.raises(NoKernelError, match="triton among"), tilewright.settings(backends="torch"):
        ops.mm(a, b)
    warn_once.cache_clear()
    with tilewright.settings(mode="predict"):
        ops.int8_mm(a.to(torch.int8), b.to(torch.int8))
    assert ["does not cover this call of int8_mm" in text for text in warnings(caplog)] == [True]


@pytest.mark.parametrize("mode", ["predict", "serve"])
def test_a_graph_has_the_same_products_at_any_number_of_rows(mode, new_compiler, caplog):
    norm, gate, up, down = randn(32), randn(48, 32), randn(48, 32), randn(32, 48, scale=0.01)

    def mlp(x):
        h = functional.rms_norm(x, (32,), norm)
        return x + functional.linear(functional.silu(h @ gate.T) * (h @ up.T), down)

    for rows in (1, 80):
        run, graphs = compiled(mlp, dynamic=False)
        with tilewright.settings(mode=mode):
            torch.testing.assert_close(run(x := randn(rows, 32)), mlp(x), atol=0.05, rtol=0.02)
        # Inductor itself makes an addmm of the last product and the sum.
        assert re.findall(r"tilewright\.(\w+)", graphs[-1]) == ["mm", "mm", "addmm"]
    assert not warnings(caplog)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_familys_best_config_gives_a_row_the_same_bits_in_any_batch(dtype):
    x = randn(8192, K, dtype=dtype, scale=K**-0.5)
    for name, call in calls(randn, dtype).items():
        batches = [forced(call(x[:rows]), DEVICE) for rows in (8192, 1000, 130, 17, 1)]
        for each in batches:
            each.start_compiling(each.leaders)
        whole = batches[0].run(batches[0].leaders[0])
        for each in batches:
            for config in each.leaders:
                part = each.run(config)
                assert torch.equal(part, whole[..., : part.shape[-2], :]), (name, each.task, config)


def llamas_products():
    """Gives those of one layer, with all that lies between them but attention and the norms."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_key_value_heads=8)
    layer = LlamaDecoderLayer(config, 0).to(WHERE, torch.bfloat16)

    def products(x):
        heads = layer.self_attn
        hidden = x + heads.o_proj(heads.q_proj(x))
        return torch.cat([hidden + layer.mlp(hidden), heads.k_proj(x), heads.v_proj(x)], 1)

    return torch.compile(products, backend="tilewright", fullgraph=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, range(1, 8192)) for name in calls(meta)),
        *(("llama", range(first, 8192, 8)) for first in range(1, 9)),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_row_has_the_same_bits_at_every_row_count(name, counts, ours, new_compiler):
    if name == "llama":
        run, x = llamas_products(), randn(8192, 2048, dtype=torch.bfloat16)
    else:
        call, x = calls(randn)[name], randn(8192, K, dtype=torch.bfloat16, scale=K**-0.5)

        def run(rows):
            function, args, kwargs = call(rows)
            return function(*args, **kwargs)

    whole = run(x)
    differs = [(run(x[:rows]) != whole[..., :rows, :]).any() for rows in counts]
    assert whole.std() > 0.1 and not torch.stack(differs).any()
