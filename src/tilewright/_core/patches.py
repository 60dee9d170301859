"""Lists every place where we change, or lean on, the internals of another library.

A new release may break any of them. Each then costs only what its `loss` says, with one warning,
and results stay right. `tilewright doctor` tries them all.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

logger = logging.getLogger("tilewright")


@dataclass(eq=False)
class Patch:
    name: str
    library: str
    change: str
    where: str  # the module that makes it
    loss: str
    fault: str | None = None  # once it is known not to work in this process

    def lose(self, cause: object) -> None:
        """Note that the patch does not work, and warn if that is news."""
        if self.fault is None:
            text = repr(cause) if isinstance(cause, BaseException) else str(cause)
            self.fault = " ".join(text.split())[:200]
            logger.warning("%s", self)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error inside ends the block, and loses the patch."""
        try:
            yield
        except Exception as error:
            self.lose(error)

    def __str__(self) -> str:
        cause = f'the patch "{self.name}" does not work with this {self.library} ({self.fault})'
        return f"{cause}, so {self.loss}"


PATCHES: dict[str, Patch] = {}
LOST_KERNELS: set[str] = set()  # ours that need a patch which is lost, as "module:function"


def _listed(name: str, library: str, where: str, change: str, loss: str) -> Patch:
    PATCHES[name] = Patch(name, library, change, where, loss)
    return PATCHES[name]


GLUON = _listed(
    "Gluon helpers",
    "Triton",
    "_triton.gluon",
    change="builds on Gluon's experimental and private names",
    loss="the Hopper kernels that need them drop out, and the others run",
)
PTX_REWRITING = _listed(
    "PTX rewriting",
    "Triton",
    "_triton.rewriting",
    change="wraps CUDABackend.make_ptx, to write what Triton cannot emit",
    loss="the Hopper kernels that need it drop out, and the others run",
)
CACHE_KEY = _listed(
    "short cache key",
    "Triton",
    "_triton.compiler",
    change="replaces triton_key in the compile workers, as it hashes a 400 MB library",
    loss="each compile worker starts more slowly",
)
FROM_IR = _listed(
    "compiling from IR",
    "Triton",
    "_triton.from_ir",
    change="stops a launch ahead of its compilation, and finishes that in a worker",
    loss="your kernels' configs compile one after another, in this process",
)
QUIET_ASSEMBLER = _listed(
    "silencing of ptxas",
    "Triton",
    "_triton.quiet",
    change="shadows `print` in the NVIDIA backend, which prints the PTX that ptxas refuses",
    loss="a config that ptxas refuses may print its PTX during a search",
)
IR_EFFECTS = _listed(
    "reading of IR",
    "Triton",
    "_triton.effects",
    change="walks a kernel's IR, to find which arguments it writes",
    loss="a search saves and restores every tensor that a kernel takes",
)
WATCHED_LAUNCHES = _listed(
    "watch on launches",
    "Triton",
    "_triton.launches",
    change="wraps JITFunction.run while `tune` calls a function",
    loss="`tune` cannot undo a function's writes, and predicts in place of searching",
)
BENCHMARKER = _listed(
    "timer inside do_bench",
    "Triton",
    "_triton.benchmarker",
    change="swaps the code of triton.testing.do_bench while a wrapper of it times a config",
    loss="a `do_bench` of your own times each config in full",
)
INSTALL = _listed(
    "install",
    "Triton",
    "_autotune.install",
    change="replaces Autotuner.run, and KernelInterface.__getitem__ for exploring",
    loss="libraries' kernels are tuned by Triton itself",
)
INTERPRETER_FIXES = _listed(
    "fixes to the interpreter",
    "Triton",
    "_triton.interpreter",
    change="replaces the interpreter's dot, casts, splat and loop bounds",
    loss="under TRITON_INTERPRET our ops run PyTorch's own, and yours get Triton's bf16",
)
BACKEND_NAME = _listed(
    "entry among Dynamo's backends",
    "torch",
    "_torch.hooks",
    change="adds the backend to Dynamo's private table, for a checkout that is not installed",
    loss="the backend is found only if tilewright is installed",
)
RESTORED_WRITES = _listed(
    "restoring of in-place kernels",
    "torch",
    "_torch.hooks",
    change="wraps UserDefinedTritonKernel.get_kernel_and_metadata, to say what a kernel writes",
    loss="a kernel under tilewright.autotune stays outside compiled graphs",
)
COMPILED_GRAPHS = _listed(
    "watch on compiled graphs",
    "torch",
    "_torch.operations",
    change="wraps CompiledFxGraph.__call__, to show `tune` which inputs a compiled graph writes",
    loss="once Inductor is loaded, `tune` cannot undo a function's writes, and predicts",
)
EXACT_PATTERNS = _listed(
    "check of Inductor's patterns",
    "torch",
    "_torch.patterns",
    change="wraps PatternMatcherPass.apply, to turn down matches that ignore a constant",
    loss="our backend runs without Inductor's own patterns, such as its fused attention",
)
WRAPPER_CODE = _listed(
    "additions to Inductor's wrapper",
    "torch",
    "_torch.wrapper_code",
    change="wraps PythonWrapperCodegen, so that a graph calls our ops without the dispatcher",
    loss="each op in a compiled graph costs the host more, and Inductor's kernels go unexplored",
)
SHORT_MESSAGES = _listed(
    "shortening of Inductor's messages",
    "torch",
    "_torch.messages",
    change="wraps OperatorIssue.operator_str, which writes out all that led to an operand",
    loss="a deep model may take very long to compile",
)
GENERATED_KERNELS = _listed(
    "exploring of Inductor's kernels",
    "torch",
    "_torch.generated_kernels",
    change="reads a graph's CachingAutotuners, and has Inductor's workers compile more configs",
    loss="Inductor's kernels keep their own configs",
)
PRIVATE_PRODUCTS = _listed(
    "use of private products",
    "torch",
    "_torch.kernels",
    change="races _addmm_activation, _scaled_mm, _int_mm, _grouped_mm and cuDNN's attention",
    loss="the one that is missing leaves the races",
)
FLOP_FORMULAS = _listed(
    "FLOP formulas",
    "torch",
    "_torch.flop_counter",
    change="adds our operators to FlopCounterMode's private table",
    loss="FlopCounterMode does not count our ops",
)
DRY_RUN = _listed(
    "dry run",
    "torch",
    "_torch.dry_run",
    change="answers torch's and Triton's questions about the GPU inside the scout's fork",
    loss="a layer's later kernels are not compiled ahead",
)
FIRST_FORK_HOOK = _listed(
    "first place among at-fork hooks",
    "Python",
    "_gpu.sandbox",
    change="reorders the interpreter's hooks, so that the scout is confined before any runs",
    loss="no scout is sent, and a layer's later kernels are not compiled ahead",
)
LOADER = _listed(
    "reading of the loader's tables",
    "transformers",
    "_models.internals",
    change="asks how tensors are renamed, and edits a model's lists of tied and ignored ones",
    loss="from_pretrained takes only checkpoints that are plain and fit their model exactly",
)
GENERATION = _listed(
    "place inside generate",
    "transformers",
    "_decoding.internals",
    change="reads the streamer from generate's frame, and calls its private prefill and loops",
    loss="`decode` leaves every request to transformers' own loop",
)
