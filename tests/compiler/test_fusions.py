"""What the backend folds into a layer's products. The graph runs as it is, with no C++ compiled."""

import copy

import pytest
import torch
import transformers
from helpers import WHERE, randn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.inductor_prims import prepare_softmax_online
from torch.nn import functional as f

import tilewright
from tilewright import ops
from tilewright._compiler.attention import simplify_attention
from tilewright._compiler.rewrite import rewrite
from tilewright._core.store.folder import Store
from tilewright._tuner.keys import store_key
from tilewright.ops._framework.inspection import task_of
from tilewright.ops._fused.problem import INPUTS

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


def rewriting(function, **options):
    """Gives the function under our passes, and a list that gets its graphs."""
    graphs = []
    for name in dir(ops):  # the backend defines the operators before it rewrites
        getattr(ops, name)

    def compile_half(module, _):
        view_to_reshape(module)
        remove_noop_ops(module.graph)
        rewrite(module.graph)
        module.graph.lint()
        module.recompile()
        graphs.append(module.graph)

        def run(inputs):
            return module(*inputs)

        run._boxed_call = True
        return run

    def backend(module, inputs):
        simplify_attention(module)
        halves = {"fw_compiler": compile_half, "partition_fn": min_cut_rematerialization_partition}
        return aot_autograd(**halves, decompositions=select_decomp_table())(module, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


def fusions(graphs):
    found = []
    for node in (node for graph in graphs for node in graph.nodes):
        if node.target is torch.ops.tilewright._fused.default:
            given = dict(zip(INPUTS, node.args, strict=False)) | node.kwargs
            names = ("b2", "bias0", "norm", "head_norm0", "unrotated", "interleaved")
            extras = [name for name in names if given.get(name)]
            found.append("+".join(filter(None, [given["kind"], given.get("activation"), *extras])))
    return found


def stepped(function, *args, leaves=None):
    results = function(*args)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [arg for arg in args if arg.requires_grad] if leaves is None else leaves
    if not results[0].requires_grad:
        return results
    return [*results, *torch.autograd.grad(results[0].sin().sum(), leaves, allow_unused=True)]


def fused_in(function, *args, **options):
    ours, graphs = rewriting(function, **options)
    found, expected = stepped(ours, *args), stepped(function, *args)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return fusions(graphs)


def tensors(*shapes, grad=False):
    return [randn(*shape, dtype=FP32, scale=0.4).requires_grad_(grad) for shape in shapes]


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (lambda g, u: f.silu(g) * u, "gate+silu"),
        (lambda g, u: g * f.gelu(u, approximate="tanh"), "gate+gelu_tanh"),
        (lambda g, u: g * u * g.sigmoid(), "gate+silu"),
        (lambda g, u: f.relu(g) * u, "gate+relu"),
        (lambda g, u: g * u, "gate"),
        (lambda g, u: (f.gelu(g) * u, g + 1), "gate_with_sums+gelu"),
        # Each of these is nearly a gate.
        (lambda g, u: g * (1.702 * g).sigmoid() * (u + 1), "linears"),
        (lambda g, u: f.silu(g) * ((u + 7).relu() - 7), "linears"),
        (lambda g, u: f.silu(g) * u.flip(1), "linears"),
        (lambda g, u: f.silu(g) * u[:1], "linears"),
        (lambda g, u: f.silu(g).clamp(max=0.1) * u, "linears"),
    ],
)
def test_gates(gate, expected):
    def layer(x, first, second):
        return gate(f.linear(x, first), f.linear(x, second))

    found = fused_in(layer, *tensors((2, 5, 16), (16, 16), (16, 16)))
    assert found == [expected]


@pytest.mark.parametrize("cap", [7.0, 2000.0, 1e6])
def test_a_cap_is_kept_however_far_out_it_lies(cap):
    def layer(x, gate, up):
        return f.silu(f.linear(x, gate)) * cap * torch.tanh(f.linear(x, up) / cap)

    x, gate, up = tensors((5, 16), (16, 16), (16, 16))
    ours, graphs = rewriting(layer)
    torch.testing.assert_close(ours(x, gate, up * cap) / cap, layer(x, gate, up * cap) / cap)
    assert fusions(graphs) == ["linears"]


@pytest.mark.parametrize("order", [1, -1])
def test_training_with_the_halves_of_one_weight(order):
    def layer(x, both, bias, down):
        gate, up = f.linear(x, both, bias).chunk(2, -1)[::order]
        return f.linear(f.gelu(gate) * up, down)

    args = tensors((2, 5, 16), (48, 16), (48,), (16, 24), grad=True)
    found = fused_in(layer, *args)
    assert found == ["gate_with_sums+gelu+bias0", "gate_gradient+gelu"]


def test_our_own_gates_derivative_joins_the_product_before_it():
    def layer(x, gate, up, down):
        return f.linear(ops.gated_linear(x, gate, up), down)

    args = tensors((5, 16), (24, 16), (24, 16), (16, 24), grad=True)
    assert fused_in(layer, *args) == ["gate_with_slopes+silu", "gate_gradient"]


def test_a_weight_that_is_made_of_the_other_product_is_left_alone():
    def layer(x, weight):
        return f.linear(x, first := f.linear(x, weight)), first

    assert fused_in(layer, *tensors((16, 16), (16, 16))) == []


def test_one_fusion_may_feed_the_next():
    def layers(x, first, second):
        y, other = x @ first, x @ second
        return y @ first, y @ second, other

    assert fused_in(layers, *tensors((5, 16), (16, 16), (16, 16))) == ["linears"] * 2


def rms(x, weight, axis=-1):
    return x * (x.pow(2).mean(axis, keepdim=True) + 1e-2).rsqrt() * weight


@pytest.mark.parametrize(
    ("norm", "is_folded"),
    [
        (rms, True),
        (lambda x, weight: f.rms_norm(x, [16], weight, 1e-2), True),
        (lambda x, weight: rms(x, weight, axis=0), False),
        (lambda x, weight: rms(x, weight + 1), True),
        (lambda x, weight: rms(x, weight + 2), False),
        (lambda x, weight: f.layer_norm(x, [16], weight), False),
    ],
)
def test_norms(norm, is_folded):
    found = fused_in(lambda x, g, w: f.linear(norm(x, g), w), *tensors((16, 16), (16,), (8, 16)))
    assert found == ["linears+norm"] * is_folded


@pytest.mark.parametrize(("tokens", "expected"), [(1, ["linears+norm"]), (2, [])])
def test_a_norm_is_folded_through_a_slice_that_takes_everything(tokens, expected):
    def head(x, g, w):
        return f.linear(rms(x, g)[:, -1:], w)

    assert fused_in(head, *tensors((3, tokens, 16), (16,), (8, 16))) == expected


def test_a_norm_that_is_read_elsewhere_stays():
    def layer(x, g, w):
        return f.linear(normed := rms(x, g), w), normed

    assert fused_in(layer, *tensors((3, 16), (16,), (8, 16))) == []


@pytest.mark.parametrize(
    ("sign", "also", "kind"), [(1, 0, "rotary"), (-1, 0, "linears"), (1, 1, "linears")]
)
def test_only_a_plain_rotation_is_folded(sign, also, kind):
    def layer(x, cos, sin, *weights):
        heads = [f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights]
        crossed = [torch.cat([-h[..., 4:], h[..., :4]][::sign], -1) for h in heads]
        pairs = zip(heads, crossed, strict=True)
        return *(h * cos[:, None] + c * sin[:, None] for h, c in pairs), *heads[:also]

    args = tensors((2, 40, 16), (2, 40, 8), (2, 40, 8), (16, 16), (16, 16))
    assert fused_in(layer, *args) == [kind]


def by_halves(h):
    return torch.cat([-h[..., 2:], h[..., :2]], -1)


def by_neighbours(h, first=0, axis=-1):
    return torch.stack([-h[..., 1 - first :: 2], h[..., first::2]], axis).flatten(-2)


@pytest.mark.parametrize(
    ("crossed", "start", "rest", "expected"),
    [
        (by_halves, 0, slice(4, None), "rotary+b2+unrotated"),
        (by_neighbours, 0, slice(4, None), "rotary+b2+unrotated+interleaved"),
        # Each of these is nearly one.
        (lambda h: by_neighbours(h, first=1), 0, slice(4, None), "linears+b2"),
        (lambda h: by_neighbours(h, axis=-2), 0, slice(4, None), "linears+b2"),
        (by_halves, 4, slice(4), "linears+b2"),
        (by_halves, 0, slice(4), "linears+b2"),
    ],
)
def test_a_rotation_of_each_heads_first_columns(crossed, start, rest, expected):
    def rotated(heads, cos, sin):
        own = heads[..., start : start + 4]
        return torch.cat([own * cos[:, None] + crossed(own) * sin[:, None], heads[..., rest]], -1)

    def layer(x, cos, sin, *weights):
        q, k, v = (f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights)
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        attended = f.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return attended, k.as_strided((50,), (7,))  # which shows how K lies

    args = tensors((2, 40, 16), (2, 40, 4), (2, 40, 4), *[(16, 16)] * 3)
    assert fused_in(layer, *args) == [expected]


def test_a_partial_rotation_stays_if_its_queries_would_be_copied():
    def layer(x, cos, sin, *weights):
        heads = [f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights]
        turned = [h[..., :4] * cos[:, None] + by_halves(h[..., :4]) * sin[:, None] for h in heads]
        return tuple(torch.cat([t, h[..., 4:]], -1) for t, h in zip(turned, heads, strict=True))

    args = tensors((2, 40, 16), (2, 40, 4), (2, 40, 4), *[(16, 16)] * 2)
    assert fused_in(layer, *args) == ["linears"]


def test_two_rotated_pairs_of_one_input():
    def layer(x, cos, sin, *weights):
        heads = [f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights]
        crossed = [torch.cat([-h[..., 4:], h[..., :4]], -1) for h in heads]
        pairs = zip(heads, crossed, strict=True)
        return tuple(h * cos[:, None] + c * sin[:, None] for h, c in pairs)

    args = tensors((2, 40, 16), (2, 40, 8), (2, 40, 8), *[(16, 16)] * 4)
    assert fused_in(layer, *args) == ["rotary"] * 2


@pytest.mark.parametrize("column", [0, 17, 299])
def test_a_nan_among_the_logits_is_their_maximum(column):
    def statistics(x, weight):
        largest = (logits := f.linear(x, weight)).amax(1, keepdim=True)
        return largest, (logits - largest).exp().sum(1, keepdim=True)

    x, weight = tensors((5, 16), (300, 16))
    weight[column, 3] = torch.nan
    ours, graphs = rewriting(statistics)
    assert all(result.isnan().all() for result in ours(x, weight))
    assert fusions(graphs) == ["logits"]


def test_the_softmax_in_the_form_that_a_gpu_has():
    def loss(x, weight, labels):
        logits = f.linear(x, weight)
        largest, total = prepare_softmax_online(logits, 1)
        return (logits - largest - total.log()).gather(1, labels)

    labels = torch.randint(40, (5, 1), device=WHERE)
    assert fused_in(loss, *tensors((5, 16), (40, 16)), labels) == ["logits"]


@pytest.mark.parametrize(
    ("divisor", "factor", "is_folded"), [(0.5, 0.5, True), (0.5, 0.6, False), (1e6, 1e6, False)]
)
def test_capped_logits(divisor, factor, is_folded):
    def loss(x, weight):
        return f.cross_entropy(torch.tanh(f.linear(x, weight) / divisor) * factor, labels)

    labels = torch.randint(40, (5,), device=WHERE)
    assert fused_in(loss, *tensors((5, 16), (40, 16), grad=True)) == ["logits"] * is_folded


def test_a_softmax_that_is_read_whole_stays():
    assert fused_in(lambda x, w: f.linear(x, w).log_softmax(1), *tensors((5, 16), (40, 16))) == []


def test_an_embeddings_gradient_with_repeated_and_padding_words():
    table = randn(50, 8, dtype=torch.bfloat16).requires_grad_()
    words = torch.tensor([[3, 49, 3, 0], [7, 3, 0, 49]], device=WHERE)

    def lookup(table, words):
        return f.embedding(words, table, padding_idx=7).float()

    ours, graphs = rewriting(lookup)
    exact = stepped(lookup, table.detach().float().requires_grad_(), words)[1]
    torch.testing.assert_close(stepped(ours, table, words)[1].float(), exact, rtol=1e-2, atol=1e-2)
    filled = graphs[1].find_nodes(op="call_function", target=torch.ops.aten.full.default)
    assert [50, 8] not in [[*node.args[0]] for node in filled]


def language_config(name):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    words = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return getattr(transformers, f"{name}Config")(**sizes | heads | words, initializer_range=0.2)


def language_model(name):
    return disturbed(getattr(transformers, f"{name}ForCausalLM")(language_config(name)))


def disturbed(model):
    model = model.to(WHERE)
    for parameter in model.parameters():  # norms start as ones, and biases as zeros
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.oldest_only
@pytest.mark.parametrize(
    ("name", "rotary"),
    [
        ("Qwen2", "rotary+b2+bias0"),
        ("Qwen3", "rotary+b2+head_norm0"),
        ("Cohere", "rotary+b2+interleaved"),
        ("Glm", "rotary+b2+bias0+unrotated+interleaved"),
    ],
)
@torch.no_grad()
def test_prefill_of_any_length_with_weights_that_change(name, rotary):
    model = language_model(name).eval()
    ours, graphs = rewriting(lambda words: model(words).logits)
    for length in (36, 41):
        words = torch.randint(96, (2, length), device=WHERE)
        torch._dynamo.mark_dynamic(words, 1)
        torch.testing.assert_close(ours(words), model(words).logits, rtol=1e-3, atol=1e-3)
        model.model.layers[0].self_attn.q_proj.weight.neg_()
        next(model.model.layers[0].mlp.parameters()).neg_()
    assert fusions(graphs) == [rotary, "gate+silu"]


@torch.no_grad()
def test_decode_has_four_products_a_layer():
    model, words = language_model("Llama").eval(), torch.randint(96, (2, 5), device=WHERE)
    model(words, past_key_values=(cache := transformers.StaticCache(model.config, 8)))
    ours, graphs = rewriting(lambda word, cache: model(word, past_key_values=cache).logits)
    expected = model(words[:, :1], past_key_values=copy.deepcopy(cache)).logits
    torch.testing.assert_close(ours(words[:, :1], cache), expected, rtol=1e-3, atol=1e-3)
    assert fusions(graphs) == ["linears+b2+norm", "gate+silu+norm", "linears+norm"]
    assert sum(bool(node.kwargs.get("residual")) for node in graphs[0].nodes) == 2


@pytest.mark.oldest_only
@torch.no_grad()
def test_gemmas_norms_are_folded_into_its_rotation_and_its_decoding_step():
    model = transformers.Gemma3ForCausalLM(language_config("Gemma3Text"))
    model = disturbed(model).eval()
    for length, expected in (
        (36, ["rotary+b2+head_norm0", "gate+gelu_tanh"]),
        (1, ["linears+b2+norm", "gate+gelu_tanh+norm", "linears+norm"]),
    ):
        ours, graphs = rewriting(lambda words: model(words).logits, dynamic=False)
        words = torch.randint(96, (2, length), device=WHERE)
        torch.testing.assert_close(ours(words), model(words).logits, rtol=1e-3, atol=1e-3)
        assert fusions(graphs) == expected


def test_a_training_step():
    model, words = language_model("Phi3"), torch.randint(96, (2, 33), device=WHERE)

    def loss(words):
        return model(words, labels=words, use_cache=False).loss

    ours, graphs = rewriting(loss)
    found, expected = (stepped(g, words, leaves=[*model.parameters()]) for g in (ours, loss))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert fusions(graphs) == ["rotary+b2", "gate_with_sums+silu", "logits", "gate_gradient+silu"]


def test_gradients_are_summed_by_the_norm_even_if_a_frozen_store_has_that_folded(
    monkeypatch, store
):
    def layer(x, weight, first, second):
        normed = rms(x, weight)
        return f.linear(normed, first).flip(0) + f.linear(normed, second).flip(1)

    def folded_sums():
        torch.compiler.reset()
        ours, graphs = rewriting(layer)
        torch.testing.assert_close(stepped(ours, *args), stepped(layer, *args))
        return sum(bool(node.kwargs.get("residual")) for node in graphs[1].nodes)

    args = x, _, first, _ = tensors((5, 16), (16,), (16, 16), (16, 16), grad=True)
    monkeypatch.setenv("TILEWRIGHT_MODE", "tune")  # which reaches autograd's thread too
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    assert folded_sums() == 0
    with torch.no_grad():
        path = Store(store).path(store_key(task_of("mm", {"a": x, "b": first}, None)[0]))
        path.unlink()
        ops.linear(x, first.T, residual=x)
    monkeypatch.setenv("TILEWRIGHT_MODE", "frozen")
    assert folded_sums() == 0 and not path.exists()


def test_a_frozen_store_gets_the_fusions_that_it_was_tuned_with():
    def layer(x, gate, up):
        return f.silu(f.linear(x, gate)) * f.linear(x, up)

    x, gate, up = tensors((5, 16), (64, 16), (64, 16))
    for tune, expected in (
        (lambda: ops.mm(x, gate.T), []),
        (lambda: ops.gated_linear(x, gate, up), ["gate+silu"]),
    ):
        with tilewright.settings(mode="tune", effort="quick"):
            tune()
        torch.compiler.reset()
        with tilewright.settings(mode="frozen", effort="quick"):
            assert fused_in(layer, x, gate, up) == expected


@torch.no_grad()
def test_what_inductor_would_compute_again_is_stored():
    def layers(x, y, weight, angles):
        total = x + y
        return rms(total, weight) * angles.cos()[None], total + x

    args = tensors((64, 128, 128), (64, 128, 128), (128,), (128, 128))
    ours, graphs = rewriting(layers)
    torch.testing.assert_close(ours(*args), layers(*args))
    stored = [node.args[0].target for node in graphs[0].nodes if "force_stride" in str(node.target)]
    assert stored == [torch.ops.aten.add.Tensor, torch.ops.aten.cos.default]


def test_an_angle_with_no_axes():
    assert fused_in(lambda x, angle: x * angle.cos(), *tensors((1024, 1024), ())) == []


@torch.no_grad()
def test_storing_does_not_tie_the_graph_to_its_length():
    def layers(x, weight):
        return rms(total := x + x.sin(), weight) + (total + x)

    ours, graphs = rewriting(layers)
    for length in (4096, 5000):
        x, weight = tensors((2, length, 128), (128,))
        torch._dynamo.maybe_mark_dynamic(x, 1)
        torch.testing.assert_close(ours(x, weight), layers(x, weight))
    (graph,) = graphs
    assert any("force_stride" in str(node.target) for node in graph.nodes)
