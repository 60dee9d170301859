"""PyTorch's fastest calls for these products are private. They race our kernels."""

from typing import Any

import torch

from tilewright._core.patches import PRIVATE_PRODUCTS

CALLS = {
    "addmm_activation": "_addmm_activation",  # cuBLASLt's fused bias and activation
    "scaled_mm": "_scaled_mm",
    "int_mm": "_int_mm",
    "grouped_mm": "_grouped_mm",
    "pack_int4": "_convert_weight_to_int4pack",  # only benchmarks use these two
    "int4_mm": "_weight_int4pack_mm",
}


def __getattr__(name: str) -> Any:
    """Each call is looked up when it is first used, so one that has gone stops no other."""
    if name not in CALLS:
        raise AttributeError(name)
    return globals().setdefault(name, getattr(torch, CALLS[name]))


def has(name: str) -> bool:
    with PRIVATE_PRODUCTS.guard():
        return callable(getattr(torch, CALLS[name]))
    return False


def has_cudnn_attention() -> bool:
    """Whether PyTorch has these two operators, and the program has left them switched on."""
    with PRIVATE_PRODUCTS.guard():
        if not (callable(CUDNN_ATTENTION) and callable(CUDNN_ATTENTION_BACKWARD)):
            raise AttributeError("cuDNN's attention has no operator")
        return bool(torch.backends.cuda.cudnn_sdp_enabled())
    return False


def _operator(name: str) -> Any:
    """If PyTorch has none, no graph holds it, and its name will do."""
    return getattr(getattr(torch.ops.aten, name, None), "default", name)


# A graph holds them, and some reshapes, under these names.
SCALED_MM, SCALED_MM_V2 = _operator("_scaled_mm"), _operator("_scaled_mm_v2")
INT_MM, GROUPED_MM = _operator("_int_mm"), _operator("_grouped_mm")
UNSAFE_VIEW = _operator("_unsafe_view")
MASKED_SUM = _operator("_unsafe_masked_index_put_accumulate")  # a newer embedding's gradient
CUDNN_ATTENTION = _operator("_scaled_dot_product_cudnn_attention")
CUDNN_ATTENTION_BACKWARD = _operator("_scaled_dot_product_cudnn_attention_backward")
ADD_TO_EACH: Any = torch.ops.aten._foreach_add.Scalar
