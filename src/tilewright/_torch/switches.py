"""These read the switches by which a caller chooses precision and repeatability.

A trace cannot read them, and need not: the operator does, in every call.
"""

from typing import Any

import torch

from tilewright._core.settings import raw_variable

# The public function adds a Python frame, and this is asked in every call.
is_deterministic = torch._C._get_deterministic_algorithms


def are_convolutions_deterministic() -> bool:
    return is_deterministic() or torch._C._get_cudnn_deterministic()


def products_use_tf32() -> bool:
    return _is_tf32(torch.backends.cuda.matmul)


def convolutions_use_tf32() -> bool:
    return _is_tf32(torch.backends.cudnn.conv)  # type: ignore[attr-defined]


def _is_tf32(backend: Any) -> bool:
    """NVIDIA's libraries let the variable overrule the program."""
    return bool(backend.fp32_precision == "tf32" and raw_variable(b"NVIDIA_TF32_OVERRIDE") != b"0")
