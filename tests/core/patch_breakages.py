"""Ways in which a later release might break each patch. They act before tilewright is imported."""

import gc
import importlib
import os
from functools import wraps
from types import CodeType, FunctionType


def delete(path, *names):
    """Deletes whichever of the names this release has."""

    def act(module):
        for part in filter(None, path.split(".")):
            module = getattr(module, part)
        for name in names:
            if name in vars(module):
                delattr(module, name)

    return act


def rename(old, new, importer="triton", keeps_alias=False):
    """The module's own functions go on working, and so does an `importer` of the old name."""

    def renamed(code):
        names = tuple(new if name == old else name for name in code.co_names)
        inner = tuple(renamed(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    def act(module):
        importlib.import_module(importer)
        vars(module)[new] = vars(module)[old] if keeps_alias else vars(module).pop(old)
        for value in vars(module).values():
            function = getattr(value, "__dict__", {}).get("__wrapped__", value)
            if isinstance(function, FunctionType) and function.__globals__ is vars(module):
                function.__code__ = renamed(function.__code__)

    return act


def emit_another_spelling(module):
    stock = module.CUDABackend.make_ptx

    def make_ptx(*args, **kwargs):
        return stock(*args, **kwargs).replace(
            "cp.async.bulk.tensor.3d.", "cp.async.bulk.tensor.3d ."
        )

    module.CUDABackend.make_ptx = make_ptx


def bypass_make_ptx(module):
    kind = module.CUDABackend
    kind.lower_to_ptx = kind.make_ptx
    stock = kind.add_stages

    def add_stages(self, *args):
        self.make_ptx = self.lower_to_ptx
        return stock(self, *args)

    kind.add_stages = add_stages


def wrap(path, name):
    def act(module):
        owner = getattr(module, path) if path else module
        stock = getattr(owner, name)
        setattr(owner, name, wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))

    return act


def hide_make_cubin(module):
    kind = module.CUDABackend
    stock = vars(kind)["make_cubin"]
    kind.make_cubin = property(lambda self: stock.__get__(self))


def bypass_run(module):
    kind = module.InterpretedFunction
    stock = kind.run
    kind.__getitem__ = lambda self, grid: (
        lambda *a, **k: stock(self, *a, grid=grid, warmup=False, **k)
    )


def lose_a_field(module):
    stock = module.Autotuner.__init__

    def initialise(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        del self.configs_top_k

    module.Autotuner.__init__ = initialise


def wrap_prefill(module):
    stock = module.GenerationMixin._prefill
    module.GenerationMixin._prefill = lambda self, *args, **kwargs: stock(self, *args, **kwargs)


def forbid_copies(module):
    module.PatternMatcherPass.__copy__ = lambda self: self.clone()


NVIDIA, GLUON = (
    "triton.backends.nvidia.compiler",
    "triton.experimental.gluon.language.nvidia.hopper",
)
# The patch, a module, a change to that, and a function of `patch_programs`.
BREAKAGES = {
    "an alias of Gluon's": (
        "GLUON",
        GLUON,
        delete("tma", "async_load", "async_copy_global_to_shared"),
        "hopper_ops",
    ),
    "a name inside a kernel": ("GLUON", GLUON, delete("mbarrier", "expect"), "hopper_ops"),
    "PTX in a new form": ("PTX_REWRITING", NVIDIA, emit_another_spelling, "hopper_ops"),
    "PTX by another way": ("PTX_REWRITING", NVIDIA, bypass_make_ptx, "hopper_ops"),
    "Triton's key": (
        "CACHE_KEY",
        "triton.runtime.cache",
        rename("triton_key", "own_key", keeps_alias=True),
        "hopper_ops",
    ),
    "the worker's half": (
        "FROM_IR",
        "triton.compiler.compiler",
        rename("get_cache_manager", "find_cache_manager"),
        "compiled_kernel",
    ),
    "ptxas": ("QUIET_ASSEMBLER", NVIDIA, hide_make_cubin, "compiled_kernel"),
    "IR": ("IR_EFFECTS", "triton._C.libtriton", delete("ir.module", "walk"), "compiled_kernel"),
    "launches": ("WATCHED_LAUNCHES", "triton.runtime.interpreter", bypass_run, "function"),
    "do_bench": ("BENCHMARKER", "triton.testing", wrap("", "do_bench"), "own_do_bench"),
    "Autotuner": ("INSTALL", "triton.runtime.autotuner", lose_a_field, "installed"),
    "interpreter": (
        "INTERPRETER_FIXES",
        "triton.runtime.interpreter",
        rename("_patch_lang_tensor", "_patch_tensor"),
        "product",
    ),
    "Dynamo's table": (
        "BACKEND_NAME",
        "torch._dynamo.backends.registry",
        rename("_BACKENDS", "_TABLE"),
        "graph",
    ),
    "Inductor's lowering": (
        "RESTORED_WRITES",
        "torch._inductor.ir",
        wrap("UserDefinedTritonKernel", "__init__"),
        "kernel_in_a_graph",
    ),
    "Inductor's graphs": (
        "COMPILED_GRAPHS",
        "torch._inductor.output_code",
        lambda module: module.CompiledFxGraph.__dataclass_fields__.pop("mutated_input_idxs"),
        "function",
    ),
    "Inductor's patterns": (
        "EXACT_PATTERNS",
        "torch._inductor.pattern_matcher",
        forbid_copies,
        "graph",
    ),
    "Inductor's wrapper": (
        "WRAPPER_CODE",
        "torch._inductor.codegen.wrapper",
        delete("PythonWrapperCodegen", "generate_fallback_kernel"),
        "generated_kernel",
    ),
    "Inductor's messages": (
        "SHORT_MESSAGES",
        "torch._inductor.exc",
        delete("OperatorIssue", "operator_str"),
        "generated_kernel",
    ),
    "Inductor's workers": (
        "GENERATED_KERNELS",
        "torch._inductor.runtime.compile_tasks",
        rename("_worker_compile_triton", "compile_in_worker", "torch._inductor.async_compile"),
        "generated_kernel",
    ),
    "private products": (
        "PRIVATE_PRODUCTS",
        "torch",
        delete("", "_addmm_activation", "_weight_int4pack_mm"),
        "described_product",
    ),
    "FLOPs": (
        "FLOP_FORMULAS",
        "torch.utils.flop_counter",
        rename("flop_registry", "formulas", "torch._dynamo"),
        "counted_product",
    ),
    "torch's writer": ("DRY_RUN", "torch", delete("_C", "PyTorchFileWriter"), "layer"),
    "frozen objects": ("FIRST_FORK_HOOK", "torch", lambda _: gc.freeze(), "layer"),
    "transformers' renaming": (
        "LOADER",
        "transformers.core_model_loading",
        rename("WeightRenaming", "Renaming", "transformers.modeling_layers"),
        "checkpoint",
    ),
    "transformers' prefill": (
        "GENERATION",
        "transformers.generation.utils",
        wrap_prefill,
        "decoding",
    ),
}


def break_one():
    _, module, change, _ = BREAKAGES[os.environ["BREAKAGE"]]
    change(importlib.import_module(module))
