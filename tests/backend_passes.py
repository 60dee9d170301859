"""Runs the backend with all its passes and Inductor's. Without a GPU, no code is generated."""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import triton.language as tl
from helpers import WHERE
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_helpers import libdevice
from torch._inductor.virtualized import V
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from tilewright._compiler.backend import PASSES, compile_graph
from tilewright._triton import interpreter

# On a GPU, Inductor fuses no attention in strict fp32.
OF_FUSED_ATTENTION = torch.half if WHERE.type == "cuda" else torch.float32


def run_as_it_is(module, inputs, is_inference=False, **_):
    """A C++ compiler would take most of a test's time."""
    compile_fx.view_to_reshape(module)
    with torch.no_grad(), V.set_fake_mode(detect_fake_mode(inputs)):
        compile_fx.fake_tensor_prop(module, inputs)
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)

    def run(inputs):
        return module(*inputs)

    run._boxed_call = True
    return run


@contextmanager
def generating_no_code():
    inductor = compile_fx.compile_fx
    if WHERE.type == "cpu":
        inductor = partial(inductor, inner_compile=run_as_it_is)
    with (
        patch("tilewright._torch.inductor.compile_fx", inductor),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def generating_triton():
    """Without a GPU, Inductor writes Triton kernels all the same, and the interpreter runs them."""
    if WHERE.type == "cuda":
        yield
        return
    interpreter.install_fixes()
    backend = make_backend(GPUTarget("cuda", 90, 32))
    with (
        torch._inductor.config.patch(cpu_backend="triton"),
        patch("torch.utils._triton.triton_backend", lambda: backend),
        patch.object(libdevice, "rsqrt", lambda x: 1 / tl.sqrt(x)),  # the interpreter has none
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Could not find an active CPU backend")
        yield


def compiled(function, **options):
    """Gives the function under the backend, and a list that gets the text of its graphs."""
    graphs, last = [], "post_grad_custom_post_pass"

    def noting(graph):
        PASSES[last](graph)
        graph.lint()
        graphs.append(graph.python_code("self").src)

    def backend(module, inputs):
        with generating_no_code():
            uncached = {"fx_graph_cache": False}
            return compile_graph(module, inputs, options=uncached, passes=PASSES | {last: noting})

    return torch.compile(function, backend=backend, **options), graphs
