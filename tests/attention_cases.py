"""Masks of every kind, and attention with its gradients in fp64."""

import torch
from helpers import WHERE, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

KINDS = ["ones", "causal", "right", "left", "packed", "window", "sinks", "cache", "keys"]
KINDS += ["random", "by head", "queries", "none"]


def mask_of(kind, batch, heads, queries, keys):
    def drawn(*shape):
        return torch.rand(shape, device=WHERE)

    key = torch.arange(keys, device=WHERE)
    query = torch.arange(queries, device=WHERE)[:, None] + max(keys - queries, 0)
    lengths = (drawn(batch, 1, 1, 1) * (keys + 1)).long()
    documents = (drawn(max(queries, keys)) < 4 / max(keys, 1)).cumsum(0)
    causal = key <= query
    return {
        "ones": lambda: causal | True,
        "causal": lambda: causal,
        "right": lambda: causal & (key < lengths),
        "left": lambda: causal & (key >= lengths),
        "packed": lambda: causal & (documents[key] == documents[query]),
        "window": lambda: (query - key).abs() < 1 + keys // 5,
        "sinks": lambda: causal & ((query - key < 20) | (key < 3)),
        "cache": lambda: key <= query - keys // 2,
        "keys": lambda: (key < lengths).expand(batch, 1, queries, keys),
        "random": lambda: drawn(batch, 1, queries, keys) < 0.3,
        "by head": lambda: causal & (drawn(heads, queries, 1) * keys <= key),
        "queries": lambda: drawn(queries, 1) < 0.7,
        "none": lambda: causal & False,
    }[kind]()


def added(mask, dtype, hiding, has_bias=False):
    bias = randn(*mask.shape, dtype=dtype, scale=float(has_bias))
    return bias.masked_fill(~mask, hiding)


def inputs(batch, heads, key_heads, queries, keys, width, dtype, by_token=False, value_width=None):
    """Gives q, k, v and the result's gradient."""
    shapes = [(heads, queries, width), (key_heads, keys, width)]
    shapes += [(key_heads, keys, value_width or width), (heads, queries, value_width or width)]
    if by_token:
        return [randn(batch, n, h, w, dtype=dtype).transpose(1, 2) for h, n, w in shapes]
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


@torch.enable_grad()
def with_gradients(attend, tensors, mask, **options):
    *leaves, grad = tensors
    leaves = [each.detach().requires_grad_() for each in leaves]
    out = attend(*leaves, mask, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def pytorchs(q, k, v, mask, **options):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, **options)


def exact(tensors, mask, **options):
    mask = mask if mask.dtype is torch.bool else mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return with_gradients(pytorchs, [each.double() for each in tensors], mask, **options)


def assert_right(found, expected):
    """Each is within one unit in the last place by its norm, and no element is far off."""
    for ours, right in zip(found, expected, strict=True):
        eps = torch.finfo(ours.dtype).eps
        assert ours.shape == right.shape
        assert (ours - right).norm() <= eps * right.norm() + 1e-5 * right.numel() ** 0.5
        largest = float(right.abs().max()) if right.numel() else 0
        torch.testing.assert_close(ours.double(), right, rtol=0, atol=3 * eps * largest + 1e-4)
