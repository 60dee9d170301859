"""The graph of each rewrite, with one more step somewhere in it, still gives eager's result.

`INSERTED_STEPS=N` tries N steps of each kind in each graph, in place of one.
"""

import copy
import operator
import os
import random
from contextlib import suppress
from itertools import islice

import pytest
import torch
from backend_passes import OF_FUSED_ATTENTION, compiled
from helpers import WHERE, randn
from torch.nn import functional as f
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tilewright import ops

FP32 = torch.float32
BOUNDS = {torch.half: 1e-2, torch.bfloat16: 4e-2}
STEPS_A_KIND = int(os.environ.get("INSERTED_STEPS", 1))
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


def floats(*shapes):
    return [randn(*shape, dtype=FP32, scale=0.4) for shape in shapes]


def integers(*shape, low=-8, high=8, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype, device=WHERE)


def trained(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def rms(x, weight):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt() * weight


def rotated(x, cos, sin, *weights):
    q, k, v = (f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights)
    crossed = [torch.cat([-h[..., 4:], h[..., :4]], -1) for h in (q, k)]
    return *(h * cos[:, None] + c * sin[:, None] for h, c in zip((q, k), crossed, strict=True)), v


def partly_rotated(x, cos, sin, *weights):
    def turned(heads):
        own = heads[..., :4]
        crossed = torch.stack([-own[..., 1::2], own[..., ::2]], -1).flatten(-2)
        return torch.cat([own * cos[:, None] + crossed * sin[:, None], heads[..., 4:]], -1)

    q, k, v = (f.linear(x, w).view(2, 40, -1, 8).transpose(1, 2) for w in weights)
    return f.scaled_dot_product_attention(turned(q), turned(k), v).transpose(1, 2).flatten(2)


def causal(q, k, v):
    positions = torch.arange(8, device=WHERE)
    return attend(q, k, v, attn_mask=positions <= positions[:, None])


def shared_heads(q, k, v):
    k, v = (t[:, :, None, :, :].expand(2, 2, 2, 8, 8).reshape(2, 4, 8, 8) for t in (k, v))
    return attend(q, k, v)


def shared_mask(q, mask):
    return attend(attend(q, q, q, attn_mask=mask), q, q, attn_mask=mask)


def normed_block(x, weight, mean, variance, gain, shift):
    y = f.batch_norm(f.conv2d(x, weight, padding=1), mean, variance.abs() + 0.5, gain, shift)
    return f.relu(y + x)


def adjoining(x, b, scale):
    return [ops.mixed_mm(x, b[:, cut], scale[:, cut]) for cut in (slice(16), slice(16, 48))]


def quantised_gate(x, b, scale):
    gate, up = (ops.mixed_mm(x, b[:, cut], scale[:, cut]) for cut in (slice(16), slice(16, 32)))
    return f.silu(gate) * up


def quantised_norm(x, residual, gain, b, scale):
    total = residual + ops.mixed_mm(x, b, scale)
    return ops.mixed_mm(rms(total, gain), b, scale), total


def residuals(x, y, weight, angles):
    return rms(total := x + y, weight) * angles.cos()[None], total + x


# The function, its arguments, and what its graphs must hold once they are rewritten.
REWRITES = {
    "epilogue": (
        lambda x, w, bias, r: f.gelu(f.linear(x, w, bias)) + r,
        lambda: floats((2, 5, 16), (16, 16), (16,), (2, 5, 16)),
        "gelu",
    ),
    "sum of products": (
        lambda a, b, c: torch.addmm(c, a, b, beta=2) + a @ c,
        lambda: floats((16, 16), (16, 16), (16, 16)),
        "tilewright.addmm",
    ),
    "batch": (lambda a, b: (a @ b).relu(), lambda: floats((2, 8, 8), (2, 8, 8)), "tilewright"),
    "outer product": (lambda a, b: (a @ b).cos(), lambda: floats((2, 5, 1), (2, 1, 7)), "mul"),
    "picked experts": (
        lambda x, w, picks: torch.bmm(x, w[picks].mT),
        lambda: [*floats((3, 1, 16), (4, 16, 16)), integers(3, low=0, high=4, dtype=torch.long)],
        "sum",
    ),
    "int8": (
        lambda rows, columns, a, b: torch._int_mm(a, b.T) * rows * columns + columns,
        lambda: [*floats((32, 1), (32,)), integers(32, 32), integers(32, 32)],
        "tilewright.int8_mm",
    ),
    "int8 weights": (
        lambda x, scale, b: f.linear(x, b.to(x.dtype)) * scale,
        lambda: [randn(5, 32, scale=0.1), randn(32, scale=0.1), integers(32, 32)],
        "tilewright.mixed_mm",
    ),
    "adjoining weights": (
        adjoining,
        lambda: [randn(3, 256, scale=0.2), integers(256, 48), randn(2, 48, scale=0.02)],
        "clone",
    ),
    "quantised gate": (
        quantised_gate,
        lambda: [randn(3, 64, scale=0.2), integers(64, 32), randn(2, 32, scale=0.05)],
        "is_gated = True",
    ),
    "quantised norm": (
        quantised_norm,
        lambda: [
            *(t.bfloat16() for t in floats((3, 32), (3, 32), (32,))),
            integers(32, 32),
            randn(32, scale=0.03),
        ],
        "squares = getitem",
    ),
    "convolution": (
        normed_block,
        lambda: floats((2, 8, 6, 6), (8, 8, 3, 3), (8,), (8,), (8,), (8,)),
        "add_relu",
    ),
    "gate": (
        lambda x, gate, up: f.silu(f.linear(x, gate)) * f.linear(x, up),
        lambda: floats((2, 5, 16), (16, 16), (16, 16)),
        "'gate'",
    ),
    "gate's gradient": (
        lambda x, gate, up, down: f.linear(f.gelu(f.linear(x, gate)) * f.linear(x, up), down),
        lambda: trained(*floats((5, 16), (16, 16), (16, 16), (16, 16))),
        "gate_gradient",
    ),
    "norm": (
        lambda x, gain, first, second: [f.linear(y := rms(x, gain), first), f.linear(y, second)],
        lambda: floats((16, 16), (16,), (16, 16), (8, 16)),
        "'linears'",
    ),
    "rotary": (
        rotated,
        lambda: floats((2, 40, 16), (2, 40, 8), (2, 40, 8), (16, 16), (16, 16), (16, 16)),
        "'rotary'",
    ),
    "partial rotary": (
        partly_rotated,
        lambda: floats((2, 40, 16), (2, 40, 4), (2, 40, 4), (16, 16), (16, 16), (16, 16)),
        "'rotary'",
    ),
    "logits": (
        lambda x, weight, labels: f.linear(x, weight).log_softmax(1).gather(1, labels),
        lambda: [*floats((5, 16), (40, 16)), integers(5, 1, low=0, high=40, dtype=torch.long)],
        "'logits'",
    ),
    "embedding": (
        lambda table, words: f.embedding(words, table, padding_idx=7).float(),
        lambda: [*trained(randn(50, 8)), integers(2, 4, low=3, high=9, dtype=torch.long)],
        "iota",
    ),
    "stored values": (
        residuals,
        lambda: floats((64, 128, 128), (64, 128, 128), (128,), (128, 128)),
        "force_stride",
    ),
    "causal mask": (causal, lambda: [*randn(3, 2, 2, 8, 8)], "True"),
    "shared heads": (shared_heads, lambda: [randn(2, 4, 8, 8), *randn(2, 2, 2, 8, 8)], "attention"),
    "shared mask": (shared_mask, lambda: [randn(2, 2, 8, 8), randn(8, 8) > -1], "attention"),
    "Inductor's attention": (
        lambda q, k, v, mask: (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v,
        lambda: [*randn(4, 2, 2, 8, 8, dtype=OF_FUSED_ATTENTION, scale=0.4)],
        "attention",
    ),
}


@torch.library.custom_op("tests::erase_a_column", mutates_args=["tensor"])
def erase_a_column(tensor: torch.Tensor) -> None:
    tensor.data[..., 1:2] = 0


def write(tensor):
    tensor[..., 1:2] = 0
    return tensor, ()


def write_by_an_operator(tensor):
    erase_a_column(tensor)
    return tensor, ()


def write_through_data(tensor):
    tensor.data[..., 1:2] = 0
    return tensor, ()


def write_through_an_alias(tensor):
    tensor.detach().unsqueeze(0)[0, ..., :1].zero_()
    return tensor, ()


# Each gives what takes the tensor's place from there on, and more results for the graph.
STEPS = {
    "write": [write, write_by_an_operator, write_through_data, write_through_an_alias],
    "alias": [
        lambda t: (t.view_as(t), ()),
        lambda t: (t.detach(), ()),
        lambda t: (t.mT, ()),
        lambda t: (t.mT.contiguous().mT, ()),
        lambda t: (t, (t[..., :1],)),
    ],
    "reader": [lambda t: (t, (t,)), lambda t: (t, (t.float().sum(-1),)), lambda t: (t, (t * 2,))],
    "broadcast": [
        lambda t: (t[..., :1].expand_as(t), ()),
        lambda t: (t[:1].expand_as(t), ()),
        lambda t: (t[:1], ()),
        lambda t: (t[..., :1], ()),
        lambda t: (t.expand(2, *t.shape), ()),
        lambda t: (t.flatten()[0], ()),
    ],
    "constant": [
        lambda t: (t * -1.5, ()),
        lambda t: (t / 1.5, ()),
        lambda t: (t + 1, ()),
        lambda t: (torch.add(t, t.flip(-1), alpha=-2), ()),
        lambda t: (t.clamp(max=0.25), ()),
        lambda t: (0.5 * torch.tanh(t / 0.5), ()),
    ],
}


def total(function):
    return lambda *args: sum(t.float().sin().sum() for t in tree_leaves(function(*args)))


def in_a_batch(function):
    def run(first, *others):
        return torch.vmap(lambda x: function(x, *others))(torch.stack([first, first * 2]))

    return run


def along_a_tangent(function):
    return lambda x, *others: torch.func.jvp(lambda x: function(x, *others), (x,), (x.cos(),))


TRANSFORMS = [
    lambda function: torch.func.grad(total(function)),
    in_a_batch,
    along_a_tangent,
    lambda function: lambda *args: checkpoint(function, *args, use_reentrant=False),
]


def graph_of(function, args):
    """Gives Dynamo's graph, and its arguments in its own order."""
    found = []

    def capture(module, inputs):
        found.extend([torch.fx.GraphModule(module, copy.deepcopy(module.graph)), inputs])
        return module

    torch.compile(function, backend=capture, fullgraph=True, dynamic=False)(*args)
    return found


def with_a_step(module, kind, generator):
    """Gives a description and a function. A step acts on a tensor anywhere after it is made."""
    if kind == "transform":
        index = generator.randrange(len(TRANSFORMS))
        return f"transform {index}", TRANSFORMS[index](module)
    graph = copy.deepcopy(module.graph)
    *nodes, output = graph.nodes
    tensors = [node for node in nodes if torch.is_tensor(node.meta.get("example_value"))]
    weights = [1 if node.op == "placeholder" else 4 for node in tensors]
    (node,), index = generator.choices(tensors, weights), generator.randrange(len(STEPS[kind]))
    later = [other for other in graph.nodes if other > node and other.op != "placeholder"]
    place = generator.choice([later[0], *node.users, generator.choice(later)])
    readers = [user for user in node.users if user >= place]
    with graph.inserting_before(place):
        step = STEPS[kind][index]
        step.__name__ = f"{kind}_{index}"
        pair = graph.call_function(step, (node,))
        replacement, more = (graph.call_function(operator.getitem, (pair, i)) for i in (0, 1))
    for reader in readers:
        reader.replace_input_with(node, replacement)
    output.args = ((output.args[0], more),)
    description = f"{kind} {index} on {node.name} before {place.name}"
    return description, torch.fx.GraphModule(module, graph)


def outcome(function, args):
    """Gives the results, the arguments as they are left, and the gradients."""
    copies = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    results = tree_leaves(function(*copies))
    sums = [result.float().sin().sum() for result in results if result.requires_grad]
    if sums:
        sum(sums).backward()
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in copies]
    return results, copies, gradients


def assert_like_eager(function, args, expected, description):
    torch.compiler.reset()
    ours, graphs = compiled(lambda *args: function(*args), dynamic=False)
    bound = max(BOUNDS.get(arg.dtype, 1e-3) for arg in args)
    found = outcome(ours, args)
    torch.testing.assert_close(
        found, expected, rtol=bound, atol=bound, equal_nan=True, msg=lambda m: f"{description}: {m}"
    )
    return "".join(graphs)


def programs(module, args, kind, generator):
    """Yields changed graphs that eager can run, each with a description and what it gives."""
    seen = set()
    for _ in range(20 * STEPS_A_KIND):
        description, changed = with_a_step(module, kind, generator)
        if description not in seen:
            seen.add(description)
            with suppress(RuntimeError, IndexError, TypeError, ValueError):
                yield changed, outcome(changed, args), description


@pytest.mark.parametrize("name", REWRITES)
@pytest.mark.oldest_only
def test_one_more_step(name):
    function, arguments, mark = REWRITES[name]
    module, args = graph_of(function, arguments())
    assert mark in assert_like_eager(module, args, outcome(module, args), "as it is")
    for kind in (*STEPS, "transform"):
        found = [*islice(programs(module, args, kind, random.Random(name + kind)), STEPS_A_KIND)]
        assert found, kind
        for changed, expected, description in found:
            assert_like_eager(changed, args, expected, description)
