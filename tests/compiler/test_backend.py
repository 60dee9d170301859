"""Whole models through `torch.compile(backend="tilewright")`, and `choose_layout`."""

import copy
import logging
import time
from collections import Counter

import pytest
import torch
from helpers import WHERE, randn, run_python
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import tilewright
from tilewright import ArgumentError
from tilewright._compiler.backend import _our_options
from tilewright._core.store import catalogue

FP32, LAST = torch.float32, torch.channels_last
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler")]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        for norm in (self.stem[1], self.block[1]):
            norm.running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        features = (self.block(x) + x).relu()
        pooled = x.mean((2, 3))
        return features, self.head(pooled) + pooled


def compiled(model, **options):
    return torch.compile(model, backend="tilewright", fullgraph=True, **options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_stride=True)


@torch.no_grad()
def test_inference_runs_our_kernels_for_any_batch(ours):
    model, graphs = Network().to(WHERE).eval(), counters["stats"]["unique_graphs"]
    ours, x = compiled(model), randn(3, 3, 7, 6, dtype=FP32)
    torch._dynamo.mark_dynamic(x, 0)
    result, (code,) = run_and_get_code(ours, x)
    assert_same(result, model(x))
    assert "extern_kernels." not in code and "add_relu" in code
    model.stem[1].running_var += 1  # nothing of the weights is baked in
    assert_same(ours(x := randn(5, 3, 7, 6, dtype=FP32)), model(x))
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_a_training_step_matches_eager(ours):
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 7)).to(WHERE)
    x = randn(2, 5, 16, dtype=FP32)

    def step(forward):
        loss = forward(x).square().mean()
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    result, codes = run_and_get_code(step, compiled(model))
    assert_same(result, step(model))
    assert len(codes) == 2 and all("extern_kernels." not in code for code in codes)


@torch.no_grad()
@torch.no_grad()
def test_compiling_does_not_write_out_every_path_to_a_late_operator(ours, caplog, monkeypatch):
    """Each layer doubles the paths, so a deep model never finished compiling."""

    @torch.library.custom_op("late::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def model(x):
        for _ in range(8):
            x = layer(x) + x
        return double(x)

    double.register_fake(torch.empty_like)
    layer, x = nn.Linear(8, 8).to(WHERE), randn(4, 8, dtype=FP32)
    monkeypatch.setattr(logging.getLogger("torch._inductor.graph"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "torch._inductor.graph"):
        assert_same(compiled(model, options={"fx_graph_cache": False})(x), model(x))
    message = caplog.text.rpartition("target: late.double.default")[2]
    assert len(caplog.text) < 100_000
    assert message.split("\n")[1].strip() == "args[0]: a tensor of size [4, 8]"


def test_a_size_that_depends_on_the_data(ours):
    def routed(x, weight, bias, chosen):
        return nn.functional.linear(x[chosen], weight, bias).relu()

    tensors = [randn(*shape, dtype=FP32) for shape in ((9, 16), (8, 16), (8,))]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (4, 0, 1):
            chosen = torch.arange(9, device=WHERE) < count
            result, codes = run_and_get_code(compiled(routed), *tensors, chosen)
            assert_same(result, routed(*tensors, chosen))
            assert all("tilewright.linear" in code for code in codes)


@pytest.mark.oldest_only
@torch.no_grad()
def test_200_lengths_take_a_few_searches(store):
    layer = nn.Linear(16, 16, device=WHERE, dtype=torch.half)
    ours = compiled(layer, dynamic=True)
    with tilewright.settings(backends="triton", effort="quick"):
        for length in range(2, 202):
            x = randn(1, length, 16)
            torch.testing.assert_close(ours(x), layer(x), rtol=2e-3, atol=2e-3)
    assert len(list(store.glob("*.json"))) == 5  # 16, 32, 64, 128 and 256 rows
    with tilewright.settings(backends="triton", effort="quick", mode="frozen"):
        assert ours(randn(1, 255, 16)).shape == (1, 255, 16)
        with pytest.raises(tilewright.NotTunedError, match="512x16x16"):
            ours(randn(1, 257, 16))


class Block(nn.Module):
    """A transformer's, whose four layers each have a shape of their own."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norm(x + self.out(attended))
        return x + self.down(nn.functional.gelu(self.up(x)))


@pytest.mark.gpu
@torch.no_grad()
def test_200_lengths_into_the_thousands_take_a_dozen_searches_a_layer_at_most(store):
    model = Block(512).to(WHERE, torch.half)
    exact = copy.deepcopy(model).float()
    ours, graphs = compiled(model, dynamic=True), counters["stats"]["unique_graphs"]
    lengths = torch.logspace(1, 13, 200, base=2).int() + torch.arange(200)  # rising, so distinct
    for length in lengths[torch.randperm(200)].tolist():
        x = randn(1, length, 512)
        torch.testing.assert_close(ours(x).float(), exact(x.float()), rtol=1e-2, atol=1e-2)
    assert counters["stats"]["unique_graphs"] == graphs + 1
    problems = [record.key["problem"] for record in catalogue.entries(store)]
    searches = Counter(tuple(problem["b"]["shape"]) for problem in problems)
    assert len(searches) == 4 and max(searches.values()) <= 12, searches


PRODUCT = """
from torch._dynamo.utils import counters
x, w = torch.randn(2, 8, 8, device="{where}")
torch.testing.assert_close(torch.compile(torch.mm, backend="tilewright")(x, w), x @ w)
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_new_process_can_run_a_cached_graph_and_a_cpu_gets_inductors(store, tmp_path):
    cache, ours = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, PRODUCT.format(where=WHERE)
    runs = [
        ("import torch, tilewright" + PRODUCT.format(where="cpu"), {"TRITON_INTERPRET": "0"}),
        ("import tilewright, torch" + ours, {}),
        ("import torch._dynamo, tilewright" + ours, {}),
    ]
    found = []
    for script, variables in runs:
        done = run_python("-c", script, **cache, **variables)
        assert done.returncode == 0, done.stderr
        found.append((int(done.stdout), len(list(store.glob("*.json")))))
    assert found == [(0, 0), (0, 1), (1, 1)]


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_graphs_with_a_search_in_their_warm_up():
    model = nn.Sequential(nn.Linear(8192, 256), nn.ReLU(), nn.Linear(256, 64)).to(WHERE).half()
    ours = compiled(model, mode="reduce-overhead")
    with tilewright.settings(backends="triton"):
        for _ in range(4):
            torch.testing.assert_close(ours(x := randn(64, 8192)), model(x), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("dynamic", "needs_gradients", "combined"),
    [(False, False, True), (True, False, False), (False, True, False)],
)
def test_kernels_are_combined_only_in_static_inference(dynamic, needs_gradients, combined):
    found = []

    def inspecting(module, inputs):
        found.append("combo_kernels" in _our_options(module, inputs))
        return module

    with torch.set_grad_enabled(needs_gradients):
        torch.compile(Network().eval(), backend=inspecting, dynamic=dynamic)(torch.ones(2, 3, 7, 6))
    assert found == [combined]


@pytest.mark.gpu
@torch.no_grad()
def test_batch_norms_are_folded_in_few_launches(ours):
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*blocks).to(WHERE, memory_format=LAST).eval()
    x = randn(2, 8, 6, 6, dtype=FP32).to(memory_format=LAST)
    launches = []
    for options in (None, {"combo_kernels": False}):
        result, (code,) = run_and_get_code(compiled(model, options=options), x)
        assert_same(result, model(x))
        launches.append(code.count(".run("))
    assert launches[0] <= 4 and launches[1] == 16


@pytest.mark.gpu
@torch.no_grad()
def test_an_unaligned_product_is_not_padded_twice(ours):
    a, b = randn(64, 101), randn(101, 64)
    forcing = {"force_shape_pad": True}  # or else a benchmark decides
    result, (code,) = run_and_get_code(compiled(torch.mm, options=forcing), a, b)
    torch.testing.assert_close(result, (a.double() @ b.double()).half(), rtol=2e-3, atol=2e-2)
    assert "tilewright.mm" in code and ".run(" not in code


class Fussy(nn.Module):
    """Slow unless its weights have one format."""

    def __init__(self, likes):
        super().__init__()
        self.likes = likes
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, x):
        time.sleep(0 if self.layers[0].weight.is_contiguous(memory_format=self.likes) else 0.05)
        return {"images": self.layers(x)}


@pytest.fixture
def one_thread():
    """On busy cores, OpenMP's threads wait for each other longer than `Fussy` sleeps."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("likes", [torch.contiguous_format, LAST], ids=str)
def test_choose_layout_measures_and_changes_nothing(likes, one_thread):
    model, x = Fussy(likes).to(WHERE), randn(2, 3, 5, 5, dtype=FP32)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert tilewright.choose_layout(model, x) is likes
    torch.testing.assert_close(model.state_dict(), before, check_stride=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_choose_layout_passes_keywords(one_thread):
    class Named(Fussy):
        def forward(self, *, pixel_values, scale):
            return super().forward(pixel_values * scale)

    x = randn(2, 3, 5, 5, dtype=FP32)
    assert tilewright.choose_layout(Named(LAST).to(WHERE), pixel_values=x, scale=2) is LAST


def test_choose_layout_passes_over_a_format_that_fails():
    class Viewing(Fussy):
        def forward(self, x):
            return super().forward(x)["images"].view(2, -1)

    x = randn(2, 3, 5, 5, dtype=FP32)
    assert tilewright.choose_layout(Viewing(LAST).to(WHERE), x) is torch.contiguous_format
    with pytest.raises(RuntimeError, match="channels"):
        tilewright.choose_layout(Viewing(LAST).to(WHERE), x[:, :2])
    with pytest.raises(ArgumentError, match="`model` must be a Module"):
        tilewright.choose_layout(torch.relu, x)


def test_a_backward_pass_that_is_called_under_autocast(ours):
    """Its graph was traced in fp32, and has buffers of that size."""
    for first_is_cast in (False, True):  # the second is compiled under autocast too
        torch.compiler.reset()
        width = 24 + 8 * first_is_cast
        model = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 7)).to(WHERE)
        forward, x = compiled(model), randn(2, 5, 16, dtype=FP32)
        expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
        for is_cast in (first_is_cast, not first_is_cast):
            loss = forward(x).sum()
            with torch.autocast(WHERE.type, torch.bfloat16, enabled=is_cast):
                assert_same(torch.autograd.grad(loss, [*model.parameters()]), expected)


@pytest.mark.parametrize("folds", [True, False])
@torch.no_grad()
def test_int8_weights_by_an_input_with_leading_axes(ours, folds):
    def layer(x, weight, scale):
        return (x @ weight.to(torch.bfloat16).T) * scale

    x, scale = randn(2, 6, 32, dtype=torch.bfloat16), randn(16, dtype=torch.bfloat16, scale=0.1)
    x = x if folds else x[:, :3]
    weight = torch.randint(-8, 8, (16, 32), dtype=torch.int8, device=WHERE)
    result, (code,) = run_and_get_code(compiled(layer), x, weight, scale)
    exact = x.double() @ weight.double().T * scale.double()
    torch.testing.assert_close(result, exact.bfloat16())
    assert "tilewright.mixed_mm" in code


@pytest.mark.parametrize("hook", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_a_users_passes_all_run_before_ours(ours, hook):
    def noting(name):
        return lambda graph: seen.append((name, "tilewright" in str(graph)))

    takes_lists = hasattr(torch._inductor.custom_graph_pass, "get_custom_graph_passes")
    names, seen = ["first", "second"][: 1 + takes_lists], []
    passes = [*map(noting, names)] if takes_lists else noting("first")
    a, b = randn(5, 16, dtype=FP32), randn(16, 8, dtype=FP32)
    with torch._inductor.config.patch({hook: passes}):
        result, (code,) = run_and_get_code(compiled(torch.mm), a, b)
    assert_same(result, a @ b)
    assert seen == [(name, False) for name in names] and "tilewright.mm" in code
