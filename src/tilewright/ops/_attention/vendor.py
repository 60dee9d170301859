"""PyTorch's ways to compute attention: cuDNN, its own function, and the plain formula."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilewright._core.device import Device
from tilewright._core.problem import VECTOR_BYTES
from tilewright._torch import kernels
from tilewright.ops._attention.kernels import arguments
from tilewright.ops._attention.kernels.arguments import CAUSAL, MASKED
from tilewright.ops._attention.problem import Attention, dense_strides, spans_shape

PIECE_SCORES = 2**25  # that the plain formula holds at once


def strides_like(like: Tensor, shape: Any) -> tuple[Any, ...]:
    """Give the strides of a dense tensor that has its heads and tokens in the order of `like`."""
    by_token = like.shape[1] > 1 and like.shape[2] > 1 and 0 < like.stride(1) < like.stride(2)
    return dense_strides(shape, bool(by_token))


def is_laid_out_like(like: Tensor, tensor: Tensor) -> bool:
    """Whether a tensor has those strides, and is aligned."""
    axes = zip(tensor.shape, tensor.stride(), strides_like(like, tensor.shape), strict=True)
    is_aligned = not tensor.data_ptr() % VECTOR_BYTES
    return is_aligned and all(size == 1 or own == wanted for size, own, wanted in axes)


def laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    if is_laid_out_like(like, tensor):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides_like(like, tensor.shape)).copy_(tensor)


def pytorchs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    shares_heads = q.dim() > 2 and q.shape[-3] != k.shape[-3]
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=bool(shares_heads)
    )


def has_cudnn(problem: Attention, device: Device) -> bool:
    """With few rows it is never asked: a cache fills up, and its first call says little."""
    widest = 256 if device.capability == 90 and problem.q.shape[3] == problem.v.shape[3] else 128
    fits = max(problem.q.shape[3], problem.v.shape[3]) <= widest and not problem.has_few_rows
    is_here = device.capability >= 80 and not device.interpreted and kernels.has_cudnn_attention()
    return fits and is_here and problem.keys % 8 == 0


def cudnn_forward(done: int, launch: Callable[[Any], None], *values: Any) -> tuple[Tensor, Tensor]:
    """Run cuDNN, and then our kernel on the rows that it has wrong."""
    q, k, v, mask, spans, _, _, scale = values
    bias = _bias(q, mask) if done == MASKED else None
    out, log_sums, *_ = kernels.CUDNN_ATTENTION(
        q, k, v, bias, True, is_causal=done == CAUSAL, scale=scale
    )
    out, log_sums = laid_out_like(q, out), log_sums.view(*q.shape[:3], 1)
    launch((q, k, v, mask, spans, out, log_sums, scale))
    return out, log_sums


def cudnn_backward(done: int, launch: Callable[[Any], None], *values: Any) -> tuple[Tensor, ...]:
    """Run cuDNN, and then our kernels on the rows and columns that it has wrong.

    Given the true sums, a row of the queries' gradient depends on no other row of the mask, and a
    row of the other two on no other column.
    """
    q, k, v, mask, _, out, log_sums, grad, *_, scale = values
    bias = _bias(q, mask) if done == MASKED else None
    seed = q.new_empty((), dtype=torch.int64)  # which only dropout reads
    unused = (None, None, q.shape[2], k.shape[2], 0.0)
    found = kernels.CUDNN_ATTENTION_BACKWARD(
        laid_out_like(q, grad),
        q,
        k,
        v,
        out,
        log_sums,
        seed,
        seed,
        bias,
        *unused,
        done == CAUSAL,
        scale=scale,
    )
    gradients = tuple(map(laid_out_like, (q, k, v), found))
    launch((*values[:-4], *gradients, scale))
    return gradients


def _bias(q: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        once = mask[tuple(slice(None if step else 1) for step in mask.stride()[:3])]
        bias = q.new_full(once.shape, -torch.inf).masked_fill_(once, 0)
        return bias.expand(mask.shape)
    return mask


def plain_spans(mask: Tensor, row_spans: Tensor | None, _: None) -> Tensor:
    """Give spans that hold for any mask, and so have a kernel read all of it."""
    by_key = row_spans is not None
    batch, heads, lines = spans_shape(mask.shape, mask.stride(), by_key)
    fields = [0] * arguments.FIELDS
    fields[arguments.LAST] = mask.shape[2 if by_key else 3]
    fields[arguments.CHUNKS], fields[arguments.KIND] = -1, arguments.ODD
    spans = mask.new_tensor(fields, dtype=torch.int32)[:, None].repeat(batch, heads, 1, lines)
    if mask.is_floating_point() and not by_key:
        shifts = _shifts(mask[:batch, :heads, :lines].float())
        spans[:, :, arguments.SHIFT] = shifts[..., 0].view(torch.int32)
    return spans


def plain_forward(dtype: torch.dtype, *values: Any) -> tuple[Tensor, Tensor]:
    """Compute the result and the logarithms of the sums by the formula, in `dtype`."""
    q, k, v, mask, *_, scale = values
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=dtype)
    log_sums = q.new_empty((*q.shape[:3], 1), dtype=dtype)
    keys, values_ = (_for_each_head(q, each, dtype) for each in (k, v))
    for rows, scores in _scores(q, keys, mask, scale):
        log_sums[:, :, rows] = scores.logsumexp(3, keepdim=True).nan_to_num(torch.nan, None, 0)
        out[:, :, rows] = (scores - log_sums[:, :, rows]).exp() @ values_
    return out, log_sums


def plain_backward(dtype: torch.dtype, *values: Any) -> tuple[Tensor, ...]:
    """Compute the three gradients by the formula, in `dtype`."""
    q, k, v, mask, _, out, log_sums, grad, *_, scale = values
    keys, values_ = (_for_each_head(q, each, dtype) for each in (k, v))
    grad_q, grad_k, grad_v = (torch.zeros_like(each, dtype=dtype) for each in (q, keys, values_))
    for rows, scores in _scores(q, keys, mask, scale):
        weights, grads = (scores - log_sums[:, :, rows]).exp(), grad[:, :, rows].to(dtype)
        means = (grads * out[:, :, rows]).sum(3, keepdim=True)
        grad_scores = scale * weights * (grads @ values_.mT - means)
        grad_q[:, :, rows] = grad_scores @ keys
        grad_k += grad_scores.mT @ q[:, :, rows].to(dtype)
        grad_v += weights.mT @ grads
    return grad_q, *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (grad_k, grad_v))


def _for_each_head(q: Tensor, shared: Tensor, dtype: torch.dtype) -> Tensor:
    return shared.to(dtype).repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _scores(q: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Yield the masked scores, some rows at a time."""
    count = max(PIECE_SCORES // keys.shape[:3].numel(), 1)
    for start in range(0, q.shape[2], count):
        rows = slice(start, start + count)
        scores, part = scale * q[:, :, rows].to(keys.dtype) @ keys.mT, mask[:, :, rows]
        if mask.dtype is torch.bool:
            yield rows, scores.masked_fill(~part, -torch.inf)
        else:
            yield rows, scores + part - _shifts(part.to(keys.dtype))


def _shifts(mask: Tensor) -> Tensor:
    largest = mask.amax(3, keepdim=True)
    return largest.where((largest < arguments.SHIFTING) & largest.isfinite(), 0)
