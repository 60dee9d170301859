"""Where PyTorch's own call has been chosen, a converted layer makes it without our dispatch.

A decoding step is bound by the host, and that dispatch would only add to it. PyTorch takes any
tensors, so this needs none of the guards that a kernel of ours does.
"""

from collections.abc import Hashable

from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tilewright._core.counts import COUNTS
from tilewright._core.settings import fingerprint
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._tuner.memo import LIMIT

# By the input's elements, N and K: whether it is a miss, under each of the conditions.
_chosen: dict[tuple[int, int, int], dict[Hashable, bool]] = {}


def add(x: Tensor, weight: Tensor, bias: Tensor | None, is_miss: bool) -> None:
    if len(_chosen) >= LIMIT:
        _chosen.clear()
    if weight.is_contiguous() and not is_grad_enabled():
        n, k = weight.shape
        _chosen.setdefault((x.numel(), n, k), {})[_conditions(x, bias)] = is_miss


def applies(x: Tensor, n: int, k: int, bias: Tensor | None) -> bool:
    """If the answer is yes, the call has been counted."""
    if is_dynamo_compiling() or type(x) is not Tensor or is_grad_enabled():
        return False
    if not (known := _chosen.get((x.numel(), n, k))):
        return False
    if (is_miss := known.get(_conditions(x, bias))) is None:
        return False
    COUNTS.misses += is_miss
    return True


def _conditions(x: Tensor, bias: Tensor | None) -> Hashable:
    uses_tf32 = (dtype := x.dtype) is float32 and products_use_tf32()
    return dtype, uses_tf32, x.is_contiguous(), bias is None, is_deterministic(), fingerprint()
