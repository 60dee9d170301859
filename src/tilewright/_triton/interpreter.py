"""These fixes make Triton's interpreter compute what a GPU would."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tilewright._core.patches import INTERPRETER_FIXES


@cache
def install_fixes() -> None:
    with INTERPRETER_FIXES.guard():
        scalar(0, "i32")
        _fix_bf16()
        _fix_loop_bounds()
        _fix_scalar_masks()


def of(function: Any) -> Any:
    """Make a kernel that runs in the interpreter, whatever TRITON_INTERPRET says."""
    return interpreter.InterpretedFunction(function)


def scalar(value: float, dtype: str) -> Any:
    """The argument has the given type; left alone, the interpreter would pick one by value."""
    numpy_type = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}[dtype]
    triton_type = tl.str_to_ty(dtype, None)
    handle = interpreter.TensorHandle(np.array([value], dtype=numpy_type), triton_type)
    return tl.tensor(handle, triton_type)


def _fix_bf16() -> None:
    """Triton's dot multiplies bf16's bit patterns as integers, and its cast to bf16 truncates."""
    builder = interpreter.InterpreterBuilder
    stock_dot, stock_cast = builder.create_dot, builder.cast_impl

    def widen(handle: Any) -> Any:
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        bits = handle.data.astype(np.uint32) << 16
        return interpreter.TensorHandle(bits.view(np.float32), tl.float32)

    def create_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return stock_dot(self, widen(a), widen(b), *rest)

    def cast_impl(self: Any, source: Any, target: Any) -> Any:
        source = widen(source)
        if target.scalar != tl.bfloat16:
            return stock_cast(self, source, target)
        values = source.data.astype(np.float32)
        bits = values.view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded = np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    builder.create_dot, builder.cast_impl = create_dot, cast_impl


def _fix_scalar_masks() -> None:
    """A comparison keeps its operands' type, so broadcast it turns a mask into integers."""
    builder = interpreter.InterpreterBuilder
    stock_splat = builder.create_splat

    def create_splat(self: Any, shape: Any, handle: Any) -> Any:
        if handle.data.dtype == np.bool_:
            handle = interpreter.TensorHandle(handle.data, tl.int1)
        return stock_splat(self, shape, handle)

    builder.create_splat = create_splat


def _fix_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    stock_patch = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
