"""A mask goes only if it is certain what it hides, and a copy of heads only if it is plain."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

from tilewright._compiler.attention import simplify_attention

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler", "ours")]


def simplified(function, *args, **options):
    """Gives the options with which attention is called. The result must stay the same."""
    found = []

    def backend(module, _):
        simplify_attention(module)
        nodes = (node for part in module.modules() for node in part.graph.nodes)
        (call,) = (
            node for node in nodes if node.target in (attend, torch.ops.tilewright.attention)
        )
        given = call.kwargs if call.target is attend else {"attn_mask": call.args[3]}
        found.extend(name for name in ("attn_mask", "is_causal", "enable_gqa") if given.get(name))
        for part in module.modules():
            part.recompile()
        return module

    result = torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
    torch.testing.assert_close(result, function(*args), rtol=3e-3, atol=3e-3)
    return found


def causal(queries, keys, offset=0):
    return torch.arange(keys, device=WHERE) <= torch.arange(queries, device=WHERE)[:, None] + offset


def edited(queries, keys):
    mask = causal(queries, keys)
    mask[1:][2, 0] = False
    return mask


@torch.library.custom_op("tests::hide_a_key", mutates_args=["mask"])
def hide_a_key(mask: torch.Tensor) -> None:
    mask[2:, 1] = False


LIBRARY = torch.library.Library("tests", "FRAGMENT")
LIBRARY.define("hide_a_key_quietly(Tensor(a!) mask) -> ()")
LIBRARY.impl("hide_a_key_quietly", lambda mask: hide_a_key(mask), "CompositeExplicitAutograd")
torch.library.register_fake("tests::hide_a_key_quietly", lambda mask: None, lib=LIBRARY)


def after(write):
    def mask(queries, keys):
        write(made := causal(queries, keys))
        return made

    return mask


def drawn(queries, keys):
    """It hides nothing but for one call in a great many."""
    return torch.rand(queries, keys, device=WHERE) > 1e-12


MASKS = [
    (causal, 6, ["is_causal"]),
    (lambda q, k: torch.ones(q, k, device=WHERE).tril().bool(), 6, ["is_causal"]),
    (lambda q, k: causal(q, k, offset=9), 6, []),
    (lambda q, k: causal(q, k, offset=1), 6, ["attn_mask"]),
    (lambda q, k: causal(q, k, offset=2), 4, ["attn_mask"]),
    (lambda q, k: causal(q, k).mT.contiguous(), 6, ["attn_mask"]),
    (lambda q, k: causal(q, k).half(), 6, ["attn_mask"]),
    (edited, 6, ["attn_mask"]),
    (after(hide_a_key), 6, ["attn_mask"]),
    (after(torch.ops.tests.hide_a_key_quietly), 6, ["attn_mask"]),
    (after(lambda mask: torch.ops.tests.hide_a_key_quietly(mask[None][0])), 6, ["attn_mask"]),
    (after(lambda mask: mask.data[2:, 1].fill_(False)), 6, ["attn_mask"]),
    (after(lambda mask: (mask.sum(), mask[None] & mask.t())), 6, ["is_causal"]),
    (drawn, 6, ["attn_mask"]),
]


@pytest.mark.parametrize(("mask", "queries", "expected"), MASKS)
def test_masks(mask, queries, expected):
    def attention(q, k):
        return attend(q, k, k, attn_mask=mask(queries, 6))

    assert simplified(attention, randn(1, 2, queries, 8), randn(1, 2, 6, 8)) == expected


@triton.jit
def hide_one(mask):
    tl.store(mask, False)


@pytest.mark.gpu
def test_a_mask_that_a_triton_kernel_writes_through_a_view():
    def attention(q):
        mask = after(lambda mask: hide_one[(1,)](mask[3]))(6, 6)
        return attend(q, q, q, attn_mask=mask)

    assert simplified(attention, randn(1, 2, 6, 8)) == ["attn_mask"]


@pytest.mark.parametrize("scale", [0.0, -0.5, 0.5])
def test_a_mask_stays_unless_the_scale_is_positive(scale):
    def attention(q):
        return attend(q, q, q, attn_mask=causal(6, 6), scale=scale)

    assert simplified(attention, randn(1, 2, 6, 8)) == ["is_causal" if scale > 0 else "attn_mask"]


@pytest.mark.parametrize(("offset", "expected"), [(0, "is_causal"), (1, "attn_mask")])
def test_a_mask_of_any_length_in_inference_mode(offset, expected):
    def attention(q):
        return attend(q, q, q, attn_mask=causal(q.shape[2], q.shape[2], offset))

    with torch.inference_mode():
        torch._dynamo.mark_dynamic(q := randn(1, 2, 6, 8), 2)
        assert simplified(attention, q) == [expected]


def test_a_form_that_is_turned_down_does_not_tie_the_graph_to_its_length():
    def attention(q):
        return attend(q, q, q, attn_mask=causal(q.shape[2], q.shape[2]))

    torch._dynamo.mark_dynamic(q := randn(2, 2, 6, 8), 2)
    with sdpa_kernel(SDPBackend.MATH):
        assert simplified(attention, q) == ["attn_mask"]


def test_a_mask_from_outside_a_checkpoint():
    def layer(q, mask):
        return attend(q, q, q, attn_mask=mask)

    def attention(q):
        return checkpoint(layer, q, causal(6, 6), use_reentrant=False)

    assert simplified(attention, randn(1, 2, 6, 8).requires_grad_()) == ["is_causal"]


def test_inputs_that_only_autocast_makes_alike():
    def attention(q, v):
        with torch.autocast(WHERE.type, torch.half):
            return attend(q.float(), q.float(), v, attn_mask=causal(6, 6))

    assert simplified(attention, randn(1, 2, 6, 8), randn(1, 2, 6, 8)) == ["is_causal"]


def test_a_mask_that_is_an_input_stays():
    found = simplified(
        lambda q, mask: attend(q, q, q, attn_mask=mask), randn(1, 2, 6, 8), causal(6, 6)
    )
    assert found == ["attn_mask"]


def repeated(heads):
    return heads[:, :, None, :, :].expand(2, 2, 3, heads.shape[2], 8).reshape(2, 6, -1, 8)


def plainly(q, k, v):
    return attend(q, repeated(k), repeated(v))


def tiled(q, k, v):
    k, v = (t[:, None].expand(2, 3, 2, 6, 8).reshape(2, 6, 6, 8) for t in (k, v))
    return attend(q, k, v)


def changed_after_the_copy(q, k, v):
    copies = repeated(k := k + 1), repeated(v)
    k.zero_()
    return attend(q, *copies)


def with_a_chosen_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return plainly(q, k, v)


@pytest.mark.parametrize(
    "attention", [plainly, tiled, changed_after_the_copy, with_a_chosen_kernel]
)
def test_shared_heads(attention):
    found = simplified(attention, randn(2, 6, 6, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8))
    assert found == ["enable_gqa"] * (attention is plainly)


def test_shared_heads_whose_lengths_are_two_symbols():
    q, k, v = randn(2, 6, 1, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8)
    for cached in (k, v):
        torch._dynamo.maybe_mark_dynamic(cached, 2)
    assert simplified(plainly, q, k, v) == ["enable_gqa"]
