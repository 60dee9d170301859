"""Programs that must stay right whichever patch is broken."""

import sys
import tempfile

import pytest
import torch
import triton
import triton.testing
from helpers import assert_right, exact, operands, randn
from user_kernels import add_one, add_through_table, blocks, cover, double, ramp, zeros

import tilewright
from tilewright import ops
from tilewright._cases.cases import Case
from tilewright._cases.conv_cases import ConvCase
from tilewright._core.device import DEVICES
from tilewright._tuner.buckets import choose


def hopper_ops():
    with tilewright.settings(backends="triton"):
        for rows in (64, 32):  # the choice is one that has compiled
            task = ConvCase((rows, 128, 28, 28, 128, 3, 3), padding=1).task(DEVICES["h100"])
            assert choose(task, None).trial.resources
        if torch.cuda.is_available():
            a, b = operands(2048, 4096, 1024)
            assert_right(ops.mm(a, b), exact(a, b))
            x, w = (torch.randn(n, 128, s, s).cuda().half() / 6 for n, s in ((32, 28), (128, 3)))
            x = x.to(memory_format=torch.channels_last)
            assert_right(ops.conv2d(x, w), torch.conv2d(x.double(), w.double()), atol=1e-3)


def in_place_kernel(**options):
    kernel = tilewright.autotune(blocks(64, 128), ["n"], **options)(add_one)
    for n in (48, 256):
        kernel[cover(n)](x := zeros(n), n)
        assert kernel.best_config in kernel.configs
        assert (x == 1).all() or ("compile_only" in sys.modules and not x.is_cuda)
    return kernel


def compiled_kernel():
    import compile_only  # noqa: F401

    assert len(in_place_kernel().configs_timings) == 2
    if (x := zeros(10)).is_cuda:
        kernel = tilewright.autotune(blocks(16, 32), ["n"])(add_through_table)
        kernel[(1,)](torch.tensor([x.data_ptr()], device=x.device), 10)
        assert (x == 1).all()


def function():
    x = zeros(48)
    for _ in range(2):
        tilewright.tune(lambda c: add_one[cover(48)](x, 48, **c.kwargs), blocks(64, 128))
    assert not x.any()


def own_do_bench():
    def do_bench(call, quantiles):
        if torch.cuda.is_available():
            return triton.testing.do_bench(call, 1, 2, quantiles=quantiles)
        return call() or [1.0] * 3

    in_place_kernel(do_bench=do_bench, restore_value=["x"])


def installed():
    tilewright.install()
    for _ in range(2):
        triton.autotune(blocks(64), ["n"])(double)[cover(48)](ramp(48), out := zeros(48), 48)
        assert (out == 2 * ramp(48)).all()


def product():
    for rows in (16, 32):
        a, b = operands(rows, 16, 32, torch.bfloat16)
        bias = a.new_ones(16)
        assert_right(ops.linear(a, b.T, bias, activation="relu"), exact(a, b, bias, "relu"), 3)


def described_product():
    product()
    task = Case("linear", (64, 64, 64), activation="relu").task(DEVICES["h100"])
    assert [candidate.family for candidate in task.vendors(True)] == ["cublas"]


def counted_product():
    from torch.utils.flop_counter import FlopCounterMode  # noqa: F401

    product()


def graph():
    from backend_passes import compiled

    with tilewright.settings(mode="predict"):
        for alpha in (-2, 3):
            a, b, c = randn(3, 8, 8, dtype=torch.float32)
            ours, _ = compiled(lambda a, b, c, alpha=alpha: torch.add(a @ b, c, alpha=alpha))
            torch.testing.assert_close(ours(a, b, c), a @ b + alpha * c, rtol=1e-3, atol=1e-3)


def generated_kernel():
    from backend_passes import generating_triton

    x = randn(64, 8, dtype=torch.float32)
    with generating_triton():
        torch.testing.assert_close(torch.compile(torch.relu, backend="tilewright")(x), x.relu())


def decoding():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    found = model.generate(prompt, max_new_tokens=2, custom_generate=tilewright.decode)
    assert torch.equal(found, model.generate(prompt, max_new_tokens=2))


def kernel_in_a_graph():
    kernel, x = tilewright.autotune(blocks(64, 128), ["n"])(add_one), zeros(48)
    assert kernel.use_cuda_graph  # which Dynamo does not take into a graph
    if x.is_cuda:
        torch.compile(lambda x: kernel[cover(48)](x, 48))(x)
        assert (x == 1).all()


def layer():
    from scouted_layer import step

    assert step(torch.float)[0] == "double double"
    step(torch.half)


def checkpoint():
    import transformers
    from checkpoints import FOLDER, NAMES

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model, words = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2, 3]])
    with tempfile.TemporaryDirectory() as folder, tilewright.settings(backends="torch"):
        model.save_pretrained(folder)
        loaded = tilewright.from_pretrained(folder, device_map=None).cpu()
        torch.testing.assert_close(loaded(words).logits, model(words).logits)
    with pytest.raises(tilewright.ArgumentError, match="is quantised"):
        tilewright.from_pretrained(FOLDER / NAMES[0])
