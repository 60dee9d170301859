"""Tries each patch of `_core.patches` on a small case, for `doctor`. None needs a GPU."""

import importlib
import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils.flop_counter import FlopCounterMode

import tilewright
from tilewright import ops
from tilewright._autotune import install
from tilewright._autotune.builds import Builder, KernelBuild
from tilewright._cases.cases import Case
from tilewright._cases.conv_cases import ConvCase
from tilewright._core import patches
from tilewright._core.device import DEVICES
from tilewright._core.patches import Patch
from tilewright._core.trial import PatchError
from tilewright._gpu import program, sandbox
from tilewright._gpu.probe import current_gpu
from tilewright._torch import dry_run, hooks, kernels, operations
from tilewright._triton import benchmarker, effects, interpreter, jit, launches, quiet
from tilewright.ops._gemm.config import Config

HOPPER = DEVICES["h100"]

TRIALS: dict[Patch, Callable[[], None]] = {}


def try_all() -> Iterator[Patch]:
    """Yield each patch once it has been tried. One that does not work has a `fault`.

    The interpreter leaves Triton's language patched, so the trials that compile come before it.
    """
    with tempfile.TemporaryDirectory() as store, tilewright.settings(store=store, mode="predict"):
        for patch in patches.PATCHES.values():
            with patch.guard():
                TRIALS[patch]()
            yield patch


def _tries(*tried: Patch) -> Callable[[Callable[[], None]], None]:
    """Register a trial. One that serves several patches runs once."""
    return lambda trial: TRIALS.update(dict.fromkeys(tried, cache(trial)))


def _expect(holds: Any, or_else: str) -> None:
    if not holds:
        raise RuntimeError(or_else)


def _copy(source: tl.tensor, target: tl.tensor, n: tl.tensor, IS_MALFORMED: tl.constexpr) -> None:
    for at in range(n):
        value = tl.load(source + at)
        if IS_MALFORMED:
            value = tl.inline_asm_elementwise("nonsense $0;", "=r", [], tl.float32, False, 1)
        tl.store(target + at, value)


def _compilation(is_malformed: bool = False) -> jit.Compilation:
    kinds = {"source": "*fp32", "target": "*fp32", "n": "i32", "IS_MALFORMED": "constexpr"}
    source = triton.compiler.ASTSource(triton.JITFunction(_copy), kinds, {(3,): is_malformed})
    target = triton.backends.compiler.GPUTarget(*HOPPER.target)
    return jit.Compilation(source, triton.compiler.make_backend(target).parse_options({}), target)


def _compiled(compilation: jit.Compilation) -> Any:
    return triton.compile(compilation.source, compilation.target, vars(compilation.options))


@_tries(patches.GLUON, patches.PTX_REWRITING, patches.CACHE_KEY)
def _compile_hopper_kernels() -> None:
    """The workers themselves report which patch has failed."""
    product = Case("mm", (4096, 4096, 4096)).task(HOPPER)
    convolution = ConvCase((64, 128, 28, 28, 128, 3, 3), padding=1).task(HOPPER)
    ranked = [Config.of(e.candidate) for e in product.rank(("triton",), "default")]
    narrow_pair = next(c for c in ranked if c.cluster > 1 and c.block_n & (c.block_n - 1))
    plans = [product.plan(narrow_pair.candidate())]
    plans.append(convolution.plan(convolution.rank(("triton",), "default")[0].candidate))
    for jobs in [program.start_compiling(plan, HOPPER) for plan in plans]:
        with suppress(PatchError):
            program.wait_for_binaries(jobs, HOPPER)


@_tries(patches.FROM_IR)
def _compile_in_a_worker() -> None:
    builder, builds = Builder(), [KernelBuild(compilation=_compilation())]
    if where := current_gpu():  # only there can a launch be stopped
        values = (*torch.zeros(2, 1, device=where), 2, False)
        builds.append(builder.plan_launch(triton.JITFunction(_copy), (values, {"grid": (1,)})))
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder  # or else it may be there already
        builder.submit(builds)
        for build in builds:
            build.finish()
            _expect(build.compilation and not build.doubt, build.doubt)
            build.confirm(_compiled(build.compilation))  # type: ignore[arg-type]


@_tries(patches.QUIET_ASSEMBLER)
def _assemble_nonsense() -> None:
    with redirect_stdout(io.StringIO()) as printed, quiet.quiet_assembler(), suppress(Exception):
        _compiled(_compilation(is_malformed=True))
    _expect(not printed.getvalue(), "the PTX was printed")


@_tries(patches.IR_EFFECTS)
def _read_effects() -> None:
    found = effects.effects(_compiled(_compilation()))
    _expect(found and [a.writes for a in found.arguments] == [False, True], "a copy was misread")


@_tries(patches.WATCHED_LAUNCHES)
def _watch_launches() -> None:
    launches.can_watch()


@_tries(patches.BENCHMARKER)
def _answer_do_bench() -> None:
    with benchmarker.intercepting(tuple, lambda: 7.0):
        _expect(patches.BENCHMARKER.fault or triton.testing.do_bench(tuple) == 7.0, "no answer")


@_tries(patches.INSTALL)
def _take_over_an_autotuner() -> None:
    tuner = triton.autotune([triton.Config({"IS_MALFORMED": False})], [])(interpreter.of(_copy))
    was_installed = install.is_installed()
    try:
        install.install()
        tuner[(1,)](*torch.zeros(2, 1), 0)
    finally:
        if not was_installed:
            install.uninstall()
    _expect(hasattr(tuner, "_tilewright"), "a launch did not reach us")


@_tries(patches.INTERPRETER_FIXES)
def _round_to_bf16() -> None:
    interpreter.install_fixes()
    source, target = torch.tensor([1.006, -1.006]), torch.zeros(2, dtype=torch.bfloat16)
    interpreter.of(_copy)[(1,)](source, target, 2, False)
    _expect(torch.equal(target, source.bfloat16()), "bf16 is not rounded to the nearest")


@_tries(patches.BACKEND_NAME)
def _look_the_backend_up() -> None:
    _expect("tilewright" in torch.compiler.list_backends(), "Dynamo does not list it")


@_tries(patches.RESTORED_WRITES)
def _wrap_inductors_lowering() -> None:
    hooks.restores_writes()


@_tries(patches.COMPILED_GRAPHS)
def _wrap_inductors_graphs() -> None:
    importlib.import_module(operations.INDUCTORS_GRAPHS)
    operations.watch_graphs()


@_tries(patches.EXACT_PATTERNS)
def _keep_an_alpha() -> None:
    from tilewright._torch import inductor  # which may itself be what fails

    def run_and_stop(graph: torch.fx.Graph) -> None:
        results.append(torch.fx.GraphModule({}, graph)(*ones)[0])
        raise RuntimeError("no code is wanted")

    results: list[torch.Tensor] = []
    module = torch.fx.symbolic_trace(lambda a, b, c: (torch.add(a @ b, c, alpha=-2),))
    ones = [torch.ones(2, 2) for _ in range(3)]
    passes = {"post_grad_custom_post_pass": run_and_stop}
    try:
        inductor.compile_with_passes(module, ones, {"fx_graph_cache": False}, passes, None)
    except Exception:
        if not results:
            raise
    _expect(not results[0].any(), "a sum's alpha was dropped")


@_tries(patches.WRAPPER_CODE, patches.SHORT_MESSAGES)
def _wrap_inductor() -> None:
    importlib.import_module("tilewright._torch.inductor").install_patches()


@_tries(patches.GENERATED_KERNELS)
def _find_inductors_workers() -> None:
    importlib.import_module("tilewright._torch.generated_kernels").has_workers()


@_tries(patches.PRIVATE_PRODUCTS)
def _find_private_products() -> None:
    for name in ("addmm_activation", "scaled_mm", "int_mm", "grouped_mm"):
        kernels.has(name)
    kernels.has_cudnn_attention()


@_tries(patches.FLOP_FORMULAS)
def _count_a_product() -> None:
    with tilewright.settings(backends="torch"), FlopCounterMode(display=False) as counter:
        ops.mm(torch.ones(2, 3), torch.ones(3, 4))
    _expect(counter.get_total_flops() == 2 * 2 * 3 * 4, "a product was not counted")


@_tries(patches.DRY_RUN, patches.FIRST_FORK_HOOK)
def _run_a_function_dry() -> None:
    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            if not sends:
                heard.extend(sandbox.in_sandbox(explore))
            return x * 2

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
            sends[0](gradient.untyped_storage().device.type)
            return gradient

    def explore(send: sandbox.Send) -> None:
        sends.append(send)
        dry_run.dry_run(where, {})

    where, sends, heard = current_gpu() or torch.device("cpu"), list[sandbox.Send](), list[str]()
    if sandbox.can_confine() and dry_run.is_possible(where):
        Layer.apply(torch.ones(2, device=where, requires_grad=True))  # type: ignore[no-untyped-call]
        with patches.DRY_RUN.guard():
            _expect(heard == ["meta"], "it did not reach a backward pass")


@_tries(patches.LOADER)
def _rename_a_tensor() -> None:
    if find_spec("transformers"):
        import transformers

        from tilewright._models import internals

        with torch.device("meta"):
            config = transformers.MixtralConfig(num_hidden_layers=1)
            internals.check(transformers.MixtralForCausalLM(config))


@_tries(patches.GENERATION)
def _find_the_prefill() -> None:
    if find_spec("transformers"):
        importlib.import_module("tilewright._decoding.internals").check()
