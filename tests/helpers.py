"""An fp64 reference that shares nothing with the package, and ways to run one chosen kernel."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import tilewright
from tilewright._gpu import program
from tilewright._gpu.probe import probe
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._matmul.plan import DensePlanner

TESTS = Path(__file__).parent
FIXTURES = TESTS / "fixtures"
WHERE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DEVICE = probe(WHERE)
DTYPES = [torch.float16, torch.bfloat16, torch.float32]

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "silu": lambda x: x / (1 + (-x).exp()),
}


def randn(*shape, dtype=torch.float16, scale=1.0):
    return (torch.randn(shape, device=WHERE) * scale).to(dtype)


def operands(m, n, k, dtype=torch.float16, layout="nt", batch=()):
    """Scaled so that the product's elements are near 1."""
    a = (
        randn(*batch, m, k, dtype=dtype)
        if layout[0] == "n"
        else randn(*batch, k, m, dtype=dtype).mT
    )
    b_shape = (*batch, k, n) if layout[1] == "n" else (*batch, n, k)
    b = randn(*b_shape, dtype=dtype, scale=max(k, 1) ** -0.5)
    return a, b if layout[1] == "n" else b.mT


def exact(a, b, bias=None, activation=None, residual=None, alpha=1, beta=1):
    result = alpha * (a.double() @ b.double())
    if bias is not None:
        result = result + beta * bias.double()
    result = ACTIVATIONS[activation](result)
    return result if residual is None else result + residual.double()


def assert_right(actual, expected, roundings=1, atol=None):
    """One rounding to the output's type, and fp32 accumulation of values near 1."""
    assert actual.shape == expected.shape
    eps = torch.finfo(actual.dtype).eps
    atol = 1e-4 + 2 * (roundings - 1) * eps if atol is None else atol
    torch.testing.assert_close(actual.double(), expected, rtol=roundings * eps, atol=atol)


def dense_problem(m, n, k, dtype="bf16", layout="nt", batch=1, **extras):
    return Matmul(
        Operand.dense(dtype, (batch, m, k), column_major=layout[0] == "t"),
        Operand.dense(dtype, (batch, k, n), column_major=layout[1] == "t"),
        Operand.dense(dtype, (batch, m, n)),
        **extras,
    )


class Product:
    """out = activation(alpha * a @ b + beta * bias) + residual, by any config."""

    def __init__(self, a, b, out=None, bias=None, residual=None, activation=None, alpha=1, beta=1):
        shape = (*a.shape[:-1], b.shape[-1])
        self.out = a.new_empty(shape) if out is None else out
        self.values = (a, b, bias, residual, self.out, alpha, beta)
        self.expected = exact(a, b, bias, activation, residual, alpha, beta)
        addends = [None if t is None else t.expand(shape) for t in (bias, residual)]
        views = [t if t is None or t.dim() == 3 else t[None] for t in (a, b, self.out, *addends)]
        self.problem = Matmul(
            *(None if view is None else describe(view) for view in views),
            activation,
            has_alpha=alpha != 1,
            has_beta=beta != 1,
            tf32=a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        )

    def start_compiling(self, configs):
        for config in configs:
            program.start_compiling(DensePlanner(self.problem, config, DEVICE).plan(), DEVICE)

    def load(self, config):
        return program.load(DensePlanner(self.problem, config, DEVICE).plan(), DEVICE, WHERE)

    def run(self, config):
        self.out.fill_(math.nan)
        self.load(config)(self.values)
        return self.out

    def check(self, config):
        try:
            assert_right(self.run(config), self.expected, atol=3e-3 if self.problem.tf32 else None)
        except AssertionError as error:
            raise AssertionError(f"{self.problem} by {config}: {error}") from None


def run_python(*args, **variables):
    source = str(Path(tilewright.__file__).parents[1])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), source]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    return subprocess.run(
        [sys.executable, *args], env=environment, capture_output=True, text=True, timeout=600
    )


def copy_of_the_package(folder):
    """Gives the copy, and the variables with which `run_python` imports it."""
    copy = shutil.copytree(Path(tilewright.__file__).parent, folder / "copy" / "tilewright")
    return copy, {"PYTHONPATH": os.pathsep.join([str(copy.parent), str(TESTS / "startup")])}


def edit(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, new))
