"""Stands in for Triton's and Gluon's languages with NumPy, for `hopper_simulator.py`.

A tensor has a shape and a type, and no layout. Integers divide as in C, and every access to
memory is checked against its tensor's bounds.
"""

import math
import operator
import re
from types import SimpleNamespace

import numpy as np


class Type:
    def __init__(self, name):
        self.numpy, self.value = np.dtype(name), self
        self.primitive_bitwidth = 8 * self.numpy.itemsize

    def is_floating(self):
        return self.numpy.kind == "f"

    def is_int(self):
        return self.numpy.kind in "iu"

    def is_bf16(self):
        return False


NAMES = ["bool", "int8", "int16", "int32", "int64", "uint16", "uint32", "float16", "float32"]
TYPES = {np.dtype(name): Type(name) for name in NAMES}


def raw(value):
    return value.data if isinstance(value, Tensor) else value


class Tensor:
    type = SimpleNamespace(layout=None)

    def __init__(self, data):
        if type(data) in (int, float):
            data = np.int32(data) if type(data) is int else np.float32(data)
        self.data = np.asarray(raw(data))

    shape = property(lambda self: self.data.shape)
    numel = property(lambda self: self.data.size)
    dtype = property(lambda self: TYPES[self.data.dtype])

    def __bool__(self):
        return bool(self.data.item())

    def __index__(self):
        return self.data.item()

    def __getitem__(self, index):
        return Tensor(self.data[index])

    def __neg__(self):
        return Tensor(-self.data)

    def __invert__(self):
        return Tensor(~self.data)

    def to(self, kind, bitcast=False):
        return Tensor(self.data.view(kind.numpy) if bitcast else self.data.astype(kind.numpy))

    def reshape(self, *shape):
        return Tensor(self.data.reshape(*shape))

    def permute(self, *order):
        return Tensor(self.data.transpose(*order))

    def split(self):
        assert self.shape[-1] == 2
        return self[..., 0], self[..., 1]


def elementwise(function):
    def apply(*operands, propagate_nan=None):
        result = np.asarray(function(*map(raw, operands)))
        is_literal = not any(isinstance(operand, Tensor) for operand in operands[-2:])
        if result.dtype == np.float64 or (is_literal and result.dtype == np.int64):
            result = result.astype(np.float32 if result.dtype.kind == "f" else np.int32)
        return Tensor(result)

    return apply


OPERATORS = {"floordiv": lambda a, b: (a - np.fmod(a, b)) // b, "mod": np.fmod}
for name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]:
    OPERATORS[name] = getattr(operator, f"__{name}__")
for name, function in OPERATORS.items():
    setattr(Tensor, f"__{name}__", elementwise(function))
    setattr(Tensor, f"__r{name}__", elementwise(lambda a, b, f=function: f(b, a)))


class Pointer:
    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + np.asarray(raw(offsets), np.int64))

    def reshape(self, shape):
        return Pointer(self.memory, self.offsets.reshape(shape))

    def places(self, mask, shape=()):
        offsets, mask, _ = np.broadcast_arrays(self.offsets, raw(mask), np.empty(shape, bool))
        wanted = offsets[mask]
        assert ((wanted >= 0) & (wanted < len(self.memory))).all(), "an access is out of bounds"
        return wanted, mask


def load(pointer, mask=True, other=0, cache_modifier=""):
    places, mask = pointer.places(mask)
    values = np.full(mask.shape, raw(other), pointer.memory.dtype)
    values[mask] = pointer.memory[places]
    return Tensor(values)


def store(pointer, values, mask=True):
    places, mask = pointer.places(mask, values.shape)
    pointer.memory[places] = np.broadcast_to(values.data, mask.shape)[mask]


def where(condition, a, b):
    if isinstance(a, Pointer):
        return a if condition else b
    return elementwise(np.where)(condition, a, b)


def atomic_xchg(pointer, value, sem):
    old = load(pointer)
    assert old or sem != "acquire", "a program waits for one that starts after it"
    store(pointer, Tensor(value))
    return old


def run_ptx(text, registers):
    """Runs the few integer and half-precision instructions that our kernels write by hand."""

    def halves(function, a, b):
        a, b = (np.array(x, np.uint32, ndmin=1).view(np.float16) for x in np.broadcast_arrays(a, b))
        return function(a, b).view(np.uint32)

    instructions = {
        "mov.b32": lambda a: a,
        "mov.b16": lambda a: a,
        "cvt.u16.u32": lambda a: a & 0xFFFF,
        "and.b32": operator.and_,
        "and.b16": operator.and_,
        "shr.u32": operator.rshift,
        "shr.u16": operator.rshift,
        "shr.s32": lambda a, n: (a.view(np.int32) >> int(n)).view(np.uint32),
        "bfe.s32": lambda a, first, n: (a << 32 - first - n).view(np.int32) >> int(32 - n),
        "lop3.b32": lambda a, b, c, table: {0x6A: a & b ^ c}[int(table)],
        "prmt.b32": lambda a, _, order: {0x1100: (a & 0xFF | (a & 0xFF00) << 8) * 0x101}[order],
        "sub.f16x2": lambda a, b: halves(np.subtract, a, b),
        "mul.f16x2": lambda a, b: halves(np.multiply, a, b),
    }
    for statement in re.sub(r"[{}]", "", text).split(";"):
        opcode, *names = statement.replace(",", " ").split() or [".reg"]
        if opcode != ".reg":
            given = (registers[n] if n in registers else np.uint32(int(n, 0)) for n in names[1:])
            registers[names[0]] = instructions[opcode](*given)
    return registers


def inline_asm_elementwise(text, constraints, operands, kind, is_pure, pack):
    if text.startswith("add."):
        return operands[0] + operands[1]
    assert pack == 2
    registers = {}
    for operand in operands:
        words = np.ascontiguousarray(operand.data).reshape(-1).view(np.uint32)
        for register in words.reshape(-1, operand.data.itemsize // 2).T:
            registers[f"${len(registers) + 1}"] = register
    result = np.ascontiguousarray(run_ptx(text, registers)["$0"])
    return Tensor(result.view(kind.numpy).reshape(operands[0].shape))


def arange(start, end, layout=None):
    assert math.log2(end - start).is_integer()
    return Tensor(np.arange(start, end, dtype=np.int32))


def language():
    layouts = ["Blocked", "DotOperand", "NVMMADistributed", "Slice", "SwizzledShared"]
    return SimpleNamespace(
        **{kind.numpy.name: kind for kind in TYPES.values()},
        **{f"{name}Layout": lambda *_: None for name in layouts},
        **{name: elementwise(getattr(np, name)) for name in ("minimum", "maximum", "abs")},
        **{
            f.__name__: f for f in (where, load, store, atomic_xchg, arange, inline_asm_elementwise)
        },
        **dict.fromkeys(("tensor", "tuple", "shared_memory_descriptor")),
        constexpr=lambda value: value,
        static_range=range,
        to_tensor=Tensor,
        PropagateNan=SimpleNamespace(ALL=None),
        debug_barrier=lambda: None,
        cdiv=lambda a, b: (a + b - 1) // b,
        exp=elementwise(np.exp),
        exp2=elementwise(np.exp2),
        rsqrt=elementwise(lambda x: x**-0.5),
        sum=lambda x, axis=None: Tensor(x.data.sum(axis, x.data.dtype)),
        zeros=lambda shape, kind, layout=None: Tensor(np.zeros(shape, kind.numpy)),
        convert_layout=lambda x, layout, assert_trivial=False: x,
        split=Tensor.split,
        join=lambda a, b: Tensor(np.stack([a.data, b.data], -1)),
        broadcast=lambda a, b: tuple(map(Tensor, np.broadcast_arrays(a.data, b.data))),
    )
