"""These read sizes, types and activations as a person names them."""

from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright.ops._gemm.activation import early_activations

DTYPES = ("bf16", "fp16", "fp32", "tf32")
DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
DTYPE_ALIASES |= {"float": "fp32", "f32": "fp32", "f16": "fp16"}


def check_choices(case: Any, layouts: tuple[str, ...]) -> None:
    known = early_activations() if case.activation is not None else ()
    for name, choices in (("dtype", DTYPES), ("layout", layouts), ("activation", known)):
        if (value := getattr(case, name)) not in choices and value is not None:
            raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def parse_sizes(text: str) -> tuple[int, ...]:
    parts = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if not all(part.isascii() and part.isdigit() and len(part) < 19 for part in parts):
        raise ArgumentError(f"sizes look like 512x4096x4096 (M x N x K), not {text!r}")
    return tuple(map(int, parts))


def parse_dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)
