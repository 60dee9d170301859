"""The programs of `tilewright bench explore`. Each calls an unmodified library's kernels.

Run as `tilewright run -m tilewright._bench.explored_programs NAME first|second`.
"""

import ast
import json
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import tilewright
from tilewright._autotune.dispatch import TUNERS
from tilewright._bench.fresh import largest_error, wall_s
from tilewright._bench.programs import HEADS, qkv, randn
from tilewright._core.counts import COUNTS
from tilewright._engines.engines import folder_of
from tilewright._engines.excerpt import Excerpt
from tilewright._engines.stand_ins import stand_ins
from tilewright._gpu.probe import probe_gpu
from tilewright._gpu.race import race
from tilewright._gpu.timer import Run
from tilewright._triton.launches import watching_launches

Step = Callable[[], list[Tensor]]

# Llama-3-8B
TOKENS, HIDDEN, INNER, VOCABULARY, QUERY_HEADS, KEY_HEADS, HEAD = (
    4096,
    4096,
    14336,
    128256,
    32,
    8,
    128,
)


def _training(module: str, name: str, inputs: list[Tensor], *rest: Any, trained: int = 9) -> Step:
    """Make a forward and a backward pass. The first `trained` inputs get gradients."""
    function = getattr(import_module(module), name)
    function = getattr(function, "apply", function)

    def step() -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs[:trained]]
        out = function(*(x.clone() for x in leaves), *inputs[trained:], *rest)  # some work in place
        outs = [x for x in (out if isinstance(out, tuple) else [out]) if x is not None]
        gradients = torch.autograd.grad(outs, leaves, [x.detach().clone() for x in outs])
        return [x.detach() for x in (*outs, *gradients)]

    return step


def _fla(module: str, name: str, inputs: Callable[[], list[Tensor]]) -> Callable[[], Step]:
    return lambda: _training(f"fla.ops.{module}", name, inputs())


def _decays(*shape: int) -> Tensor:
    return logsigmoid(randn(*shape).float() + 3)


def _betas() -> Tensor:
    return randn(*HEADS[:3]).sigmoid()


def _rwkv7_inputs() -> list[Tensor]:
    shape = (2, 2048, 16, 64)
    removed = normalize(randn(*shape), dim=-1)
    r, k, v = (randn(*shape, scale=0.3) for _ in range(3))
    return [r, _decays(*shape).bfloat16(), k, v, -removed, removed * randn(*shape).sigmoid()]


def _liger() -> Step:
    def of(module: str, name: str, *inputs: Any, **options: Any) -> Step:
        return _training(f"liger_kernel.ops.{module}", f"Liger{name}Function", *inputs, **options)

    rows, scales = randn(TOKENS, HIDDEN), [randn(HIDDEN), randn(HIDDEN)]
    halves = [randn(TOKENS, INNER), randn(TOKENS, INNER)]
    heads = [randn(1, TOKENS, count, HEAD).transpose(1, 2) for count in (QUERY_HEADS, KEY_HEADS)]
    angles = randn(1, TOKENS, HEAD)
    labels = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    steps = [
        of("rms_norm", "RMSNorm", [rows, scales[0]], 1e-5),
        of("layer_norm", "LayerNorm", [rows, *scales], 1e-5),
        of("swiglu", "SiLUMul", halves),
        of("geglu", "GELUMul", halves),
        of("rope", "Rope", [*heads, angles.cos(), angles.sin()], trained=2),
        of("cross_entropy", "CrossEntropy", [randn(TOKENS, VOCABULARY), labels], None, trained=1),
    ]
    return lambda: [result for step in steps for result in step()]


def _from_vllm(module: str, name: str) -> Any:
    """Take a function from vLLM's own file, as importing the engine needs a server's settings."""
    answers = stand_ins(probe_gpu(torch.cuda.current_device())) | {"TRITON3": True}
    scope = Excerpt(folder_of("vllm"), answers).module(f"vllm.{module}")
    for statement in scope.body:
        if isinstance(statement, ast.If):  # which defines a helper for each platform
            scope.run(statement)
            scope.define_all_in(statement)
    return scope[name]


def _vllm_attention() -> Step:
    attend = _from_vllm("v1.attention.ops.triton_unified_attention", "unified_attention")
    prompts, length, page = 4, 2048, 16
    pages = prompts * length // page
    q = randn(prompts * length, QUERY_HEADS, HEAD)
    k, v = (randn(pages, page, KEY_HEADS, HEAD) for _ in range(2))
    starts = length * torch.arange(prompts + 1, device="cuda", dtype=torch.int32)
    table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(prompts, -1)
    lengths = (starts, length, starts.diff(), length)

    def step() -> list[Tensor]:
        out = torch.empty_like(q)
        attend(q, k, v, out, *lengths, HEAD**-0.5, True, (-1, -1), table, 0, None, None, None)
        return [out]

    return step


def _vllm_mamba() -> Step:
    update = _from_vllm("model_executor.layers.mamba.ops.mamba_ssm", "selective_state_update")
    batch, heads, width, states, groups = 64, 128, 64, 128, 8
    state, x = randn(batch, heads, width, states), randn(batch, heads, width)
    dt = randn(batch, heads, 1).expand(-1, -1, width)
    a = -randn(heads, 1, 1).float().exp().expand(-1, width, states)
    b, c = (randn(batch, groups, states) for _ in range(2))
    d, bias = (randn(heads, 1).expand(-1, width) for _ in range(2))

    def step() -> list[Tensor]:
        updated, out = state.clone(), torch.empty_like(x)
        update(updated, x, dt, a, b, c, d, bias, dt_softplus=True, out=out)
        return [updated, out]

    return step


PROGRAMS: dict[str, Callable[[], Step]] = {
    "chunk_kda": _fla("kda", "chunk_kda", lambda: [*qkv(), _decays(*HEADS), _betas()]),
    "chunk_gla": _fla("gla", "chunk_gla", lambda: [*qkv(), logsigmoid(randn(*HEADS))]),
    "chunk_delta_rule": _fla("delta_rule", "chunk_delta_rule", lambda: [*qkv(), _betas()]),
    "chunk_rwkv7": _fla("rwkv7", "chunk_rwkv7", _rwkv7_inputs),
    "parallel_forgetting_attn": _fla(
        "forgetting_attn", "parallel_forgetting_attn", lambda: [*qkv(), _decays(*HEADS[:3])]
    ),
    "parallel_attn": _fla(
        "attn", "parallel_attn", lambda: [randn(2, 2048, 16, 64) for _ in range(3)]
    ),
    "liger": _liger,
    "vllm_attention": _vllm_attention,
    "vllm_mamba": _vllm_mamba,
}


def _launches(step: Step) -> list[Run]:
    """Record a step's Triton launches, so that each can be made again."""
    launches: list[Run] = []

    def record(_: Any, arguments: Any, send: Callable[[Any], Any]) -> Any:
        launches.append(partial(send, arguments))
        return send(arguments)

    with watching_launches(record):
        step()
    return launches


def _kernel_times_us(before: list[Run], after: list[Run]) -> dict[str, float]:
    where = torch.device("cuda", torch.cuda.current_device())
    races = [race({"before": b, "after": a}, where) for b, a in zip(before, after, strict=True)]
    return {f"{side}_us": sum(times[side] for times in races) for side in ("before", "after")}


def _first_process(step: Step) -> dict[str, float]:
    """Tune the authors' lists, explore, and race the two."""
    lists_s, expected, listed = wall_s(step, ()), step(), _launches(step)
    with tilewright.settings(explore=True):
        exploring_s, results, explored = wall_s(step, ()), step(), _launches(step)
    error = largest_error(*([x.float() for x in side] for side in (results, expected)))
    figures = {"lists_s": lists_s, "exploring_s": exploring_s, "difference": error}
    return figures | _kernel_times_us(listed, explored)


def _second_process(step: Step) -> dict[str, float]:
    """Find the stored results, and race them against the picks of Triton's own autotuner."""
    with tilewright.settings(explore=True):
        step()
        explored = _launches(step)
    searches = COUNTS.searches
    tilewright.uninstall()
    for tuner in TUNERS:
        tuner.cache.clear()
    step()
    return {"searches": searches} | _kernel_times_us(_launches(step), explored)


if __name__ == "__main__":
    torch.manual_seed(0)
    # A backward pass then launches from this thread, with its settings and its watcher.
    torch.autograd.set_multithreading_enabled(False)
    measure = _first_process if sys.argv[2] == "first" else _second_process
    print(json.dumps(measure(PROGRAMS[sys.argv[1]]())))
