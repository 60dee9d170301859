"""These check the calls of `scaled_mm` and `int8_mm`, and state their problems."""

from functools import partial
from typing import Any

import torch

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._gpu.program import ELEMENT_NAMES
from tilewright._tuner.task import Route
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._eight_bit.task import EightBitTask
from tilewright.ops._framework.call import FLOATS, FP8, SIXTEEN_BIT, Values
from tilewright.ops._gemm import eight_bit
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.quantised import QuantisedCall, as_row, as_rows
from tilewright.ops._gemm.tensors import describe


def _in_fp32(scale: Any) -> Any:
    return scale.float() if scale is not None and scale.dtype in SIXTEEN_BIT else scale


class _EightBitCall(QuantisedCall):
    slots = ("a", "b", "bias", "residual", "out", "scale_a", "scale_b")

    @property
    def has_kernels(self) -> bool:
        return True

    @property
    def by_block(self) -> bool:
        return False

    @property
    def promotes(self) -> bool:
        return False

    @staticmethod
    def as_matrices(*values: Any) -> Values:
        a, b, *others, scale_a, scale_b = values
        rows, leading = as_rows(a), a.shape[:-1]
        if scale_a is not None and rows is not a:
            if scale_a.shape == leading:
                scale_a = scale_a.reshape(rows.shape[0], 1)
            elif scale_a.dim() and scale_a.shape[:-1] == leading:
                scale_a = scale_a.reshape(rows.shape[0], scale_a.shape[-1])
        if scale_a is None or scale_a.dim() < 2 or scale_a.shape[1] == 1:  # so not by block
            scale_b = as_row(scale_b, b.shape[1])
        if a.dtype in FP8:  # the product of two blocks' scales must not be rounded
            scale_a, scale_b = map(_in_fp32, (scale_a, scale_b))
        return rows, b, *others, scale_a, scale_b

    def route_for_matrices(self) -> Route:
        return partial(eight_bit.widened, self.result_dtype, self.by_block)

    def task(self, device: Device) -> EightBitTask:
        tensors, (m, n) = self.tensors, self.result_shape
        shapes = {"bias": (1, n)} | (
            {} if self.by_block else {"scale_a": (-1, 1), "scale_b": (1, -1)}
        )
        operands = {
            name: describe(tensor.view(shapes.get(name, tensor.shape)))
            for name, tensor in tensors.items()
        }
        problem = EightBit(
            operands["a"],
            operands["b"],
            Operand.dense(ELEMENT_NAMES[self.result_dtype], (1, m, n)),
            operands.get("bias"),
            scale_a=operands.get("scale_a"),
            scale_b=operands.get("scale_b"),
            by_block=self.by_block,
            promotes=self.promotes,
        )
        return EightBitTask(problem, device)

    def _check_inputs(self, dtypes: tuple[torch.dtype, ...]) -> None:
        for name in ("a", "b"):
            self.check_dtype(name, dtypes)
        if self.tensors["a"].shape[1] != self.tensors["b"].shape[0]:
            self.refuse_product()
        self.check_shape("bias", self.result_shape[1:], (1, self.result_shape[1]))

    def _check_scales(self, blocks: dict[str, tuple[int, int]]) -> None:
        m, n = self.result_shape
        for name, shape in (("scale_a", (m, 1)), ("scale_b", (1, n))):
            scale = self.tensors.get(name)
            is_vector = scale is None or scale.shape in (shape, (shape[0] * shape[1],))
            if scale is not None and scale.numel() != 1 and not is_vector:
                by_block = " or, with both by block, {scale_a} and {scale_b}" * bool(blocks)
                wanted = f"one element or shape {list(shape)}{by_block}"
                wanted = wanted.format(**{key: f"`{key}` {list(s)}" for key, s in blocks.items()})
                self.refuse(name, f"has shape {list(scale.shape)}, but must have {wanted}")


class Fp8Call(_EightBitCall):
    option_names = ("out_dtype", "fast_accum")
    parameters = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, *, Tensor? bias=None, "
    parameters += "ScalarType? out_dtype=None, bool fast_accum=False"
    required = ("a", "b", "scale_a", "scale_b")

    @property
    def result_dtype(self) -> torch.dtype:
        return self.options["out_dtype"] or torch.bfloat16

    @property
    def by_block(self) -> bool:
        """With one block of K and one of N, it is the same as a scale for each row."""
        blocks = self._block_shapes()
        fits = all(self.tensors[name].shape == shape for name, shape in blocks.items())
        return fits and blocks["scale_b"] != (1, 1)

    @property
    def promotes(self) -> bool:
        return self.by_block or not self.options["fast_accum"]

    def check_matrices(self) -> None:
        self._check_inputs(FP8)
        if self.result_dtype not in FLOATS:
            self.refuse("out_dtype", f"must be fp16, bf16 or fp32, not {self.result_dtype!r}")
        self.check_dtype("bias", FLOATS)
        for name in ("scale_a", "scale_b"):
            self.check_dtype(name, FLOATS)
        blocks = self._block_shapes()
        if self.tensors["scale_a"].shape == blocks["scale_a"] and blocks["scale_a"][1] > 1:
            self.check_shape("scale_b", blocks["scale_b"])
        if not self.by_block:
            self._check_scales(blocks)

    def _block_shapes(self) -> dict[str, tuple[int, int]]:
        (m, n), depth = self.result_shape, cdiv(self.tensors["b"].shape[0], SCALE_BLOCK)
        return {"scale_a": (m, depth), "scale_b": (depth, cdiv(n, SCALE_BLOCK))}


class Int8Call(_EightBitCall):
    option_names = ("out_dtype",)
    parameters = "Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, *, "
    parameters += "Tensor? bias=None, ScalarType? out_dtype=None"

    @property
    def result_dtype(self) -> torch.dtype:
        return self.options["out_dtype"] or (torch.bfloat16 if self._is_scaled else torch.int32)

    @property
    def _is_scaled(self) -> bool:
        return "scale_a" in self.tensors or "scale_b" in self.tensors

    def check_matrices(self) -> None:
        self._check_inputs((torch.int8,))
        dtype, bias = self.result_dtype, self.tensors.get("bias")
        if dtype not in (*FLOATS, torch.int32) or (self._is_scaled and dtype is torch.int32):
            self.refuse(
                "out_dtype", f"must be fp16, bf16, fp32 or, with no scales, int32: {dtype!r}"
            )
        if dtype is torch.int32 and bias is not None and bias.dtype is not dtype:
            self.refuse("bias", f"has dtype {bias.dtype}, but the result int32: give an out_dtype")
        self.check_dtype("bias", (dtype,) if dtype is torch.int32 else FLOATS)
        for name in ("scale_a", "scale_b"):
            self.check_dtype(name, FLOATS)
        self._check_scales({})
