"""What only a GPU can show: every config's result, huge tensors, streams, graphs and threads."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, WHERE, Product, assert_right, exact, operands, randn

import tilewright
from tilewright import ops
from tilewright._core.trial import CandidateError, Status
from tilewright._triton import launcher
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER
from tilewright.ops._gemm.plan import Planner
from tilewright.ops._matmul.space import space

pytestmark = pytest.mark.gpu

# Many waves, under one wave, a few rows, and a short K. Ragged in M, N and K for every tile size.
SHAPES = [(2920, 2824, 1160), (328, 776, 4616), (24, 200, 4616), (136, 136, 968)]


def sharing_configs(product):
    members = space(product.problem, DEVICE, "default").members
    return list(
        {c.family.name: c for c in members if c.family.name in ("split_k", "stream_k")}.values()
    )


@pytest.mark.alone
@pytest.mark.parametrize(
    ("dtype", "layout", "fused"),
    [("bf16", "nt", False), ("fp16", "tn", True), ("tf32", "nt", False), ("fp32", "nn", False)],
)
def test_every_config_of_the_default_space(request, dtype, layout, fused):
    if dtype == "tf32":
        request.getfixturevalue("tf32")
    torch_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype, torch.float32)
    jobs = []
    for m, n, k in SHAPES:
        extras = {"bias": randn(n), "residual": randn(m, n), "activation": "gelu"} if fused else {}
        product = Product(*operands(m, n, k, torch_dtype, layout), **extras)
        configs = space(product.problem, DEVICE, "default").members
        product.start_compiling(configs)
        jobs += [(product, config) for config in configs]
    too_big = 0
    for product, config in jobs:
        try:
            product.check(config)
        except CandidateError as error:
            assert error.status is Status.TOO_BIG, f"{config}: {error}"
            too_big += 1
    print(f"{dtype} {layout}: checked {len(jobs) - too_big} configs; {too_big} did not fit")
    assert too_big <= 0.05 * len(jobs)


def test_tf32_follows_pytorch_and_is_as_accurate_as_cublas(ours, request):
    a, b = (x.abs() for x in operands(256, 256, 512, torch.float32))
    strict = ops.mm(a, b)
    request.getfixturevalue("tf32")
    product = Product(a, b)
    cublas_error = (a @ b - product.expected).norm()
    assert (strict - product.expected).norm() < cublas_error / 4
    assert not torch.equal(ops.mm(a, b), strict)
    # Truncating instead of rounding would give an error 20 times larger on positive inputs.
    for config in {
        c.family.name: c for c in space(product.problem, DEVICE, "default").members
    }.values():
        assert (product.run(config) - product.expected).norm() < 2 * cublas_error, config


def test_an_output_past_2_to_the_31(ours):
    a, b = operands(65537, 32768, 64)
    for mode in ("predict", "tune"):
        with tilewright.settings(mode=mode):
            result = ops.mm(a, b)
        for rows in (slice(0, 64), slice(32700, 32800), slice(-130, None)):
            assert_right(result[rows], exact(a[rows], b))
        del result


def test_a_batch_that_reaches_past_2_to_the_31(ours):
    a, b = operands(16, 4096, 4096)
    experts = b.new_empty(130, 4096, 4096).copy_(b)
    experts[-1].neg_()
    result = ops.bmm(a.expand(130, 16, 4096), experts)
    assert_right(result[0], exact(a, b))
    assert_right(result[-1], -exact(a, b))


def test_a_batch_of_65536(ours):
    a, b = operands(8, 16, 16, batch=(65536,))
    with tilewright.settings(mode="tune"):
        assert_right(ops.bmm(a, b), exact(a, b))


@pytest.mark.smoke
def test_two_streams_share_no_workspace():
    products = [Product(*operands(128, 256, 16384)) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in products]
    for config in sharing_configs(products[0]):
        launch = products[0].load(config)
        outs = torch.zeros(2, 50, 128, 256, dtype=torch.float16, device=WHERE)
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)  # both queues fill before either starts
        for turn in range(50):
            for product, stream, out in zip(products, streams, outs, strict=True):
                with torch.cuda.stream(stream):
                    launch((*product.values[:4], out[turn], 1, 1))
        torch.cuda.synchronize()
        for product, out in zip(products, outs, strict=True):
            assert_right(out, product.expected.expand_as(out))


@pytest.mark.smoke
def test_a_graph_replays_beside_eager_launches():
    product, rival = (Product(*operands(128, 256, 16384)) for _ in range(2))
    a, b = product.values[:2]
    for config in sharing_configs(product):
        launch, graph, stream = product.load(config), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            launch(product.values)
        for _ in range(10):
            a.normal_()
            torch.cuda.synchronize()
            graph.replay()
            with torch.cuda.stream(stream):
                launch(rival.values)
            torch.cuda.synchronize()
            assert_right(product.out, exact(a, b))
            assert_right(rival.out, rival.expected)


def test_graphs_that_are_dropped_give_their_counters_back():
    product, stream = Product(*operands(128, 256, 16384)), torch.cuda.Stream()
    launch, allocated, kept = product.load(sharing_configs(product)[0]), [], []
    for turn in range(1000):
        with torch.cuda.stream(stream):
            launch(product.values)
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            launch(product.values)
            graph.capture_end()
            graph.replay()
        kept += [graph] * (turn < 3)
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] - allocated[100] <= 2**19  # 4 KiB for each would be seven times this
    for graph in kept:
        product.out.zero_()
        graph.replay()
        assert_right(product.out, product.expected)


@pytest.mark.smoke
def test_a_first_call_during_capture_is_predicted_and_not_stored(store):
    (a, b), graph = operands(200, 264, 2048), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.mm(a, b)
    a.normal_()
    graph.replay()
    assert_right(result, exact(a, b))
    assert not list(store.glob("*.json"))
    ops.mm(a, b)
    assert len(list(store.glob("*.json"))) == 1


@pytest.mark.smoke
def test_a_thread_with_no_cuda_context_can_launch():
    product = Product(*operands(256, 256, 256))
    for config in {
        c.family.name: c for c in space(product.problem, DEVICE, "default").members
    }.values():
        product.out.zero_()
        thread = threading.Thread(target=product.load(config), args=[product.values])
        thread.start()
        thread.join()
        assert_right(product.out, product.expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    a, b = (x.to("cuda:1") for x in operands(256, 256, 8192))
    with tilewright.settings(backends="triton"):
        assert_right(ops.mm(a, b), exact(a, b))
    assert torch.cuda.current_device() == 0


def test_the_launcher_for_other_vendors():
    product = Product(*operands(100, 72, 200), bias=randn(72), alpha=0.5)
    device = replace(DEVICE, max_stages=2)
    (launch,) = Planner(product.problem, Config(POINTER, 64, 64, 32, 4, 2), device).plan().launches
    launcher.compiled(launch, device.target, 0)(product.values, 0)
    assert_right(product.out, product.expected)
