"""Reads the switches by which a caller chooses precision and repeatability.

A trace cannot read them, and need not: the operator does, in every call.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tilewright._core.settings import raw_variable

# The public function adds a Python frame, and this is asked in every call.
is_deterministic = torch._C._get_deterministic_algorithms


def is_cudnn_deterministic() -> bool:
    return not is_dynamo_compiling() and torch._C._get_cudnn_deterministic()


def products_use_tf32() -> bool:
    return not is_dynamo_compiling() and _is_tf32(torch.backends.cuda.matmul)


def convolutions_use_tf32() -> bool:
    return not is_dynamo_compiling() and _is_tf32(torch.backends.cudnn.conv)  # type: ignore[attr-defined]


def _is_tf32(backend: Any) -> bool:
    """NVIDIA's libraries let the variable overrule the program."""
    return bool(backend.fp32_precision == "tf32" and raw_variable(b"NVIDIA_TF32_OVERRIDE") != b"0")
