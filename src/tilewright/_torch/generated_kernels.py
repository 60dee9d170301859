"""Reads the Triton kernels that Inductor has generated, and has its workers compile new configs."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import triton
from torch._inductor import async_compile, config
from torch._inductor.runtime.compile_tasks import (
    _reload_python_module,
    _set_triton_ptxas_path,
    _worker_compile_triton,
)
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

POINTWISE, LOOPED, PERSISTENT = "POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION"
BLOCKS = {"x": "XBLOCK", "y": "YBLOCK", "r0_": "R0_BLOCK"}  # by the axis that each one cuts up
GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow")
# With any of these, the user has asked Inductor to tune a kernel, or to keep its numbers; or the
# kernel has rules for its blocks that we do not know, or sums in an order that changes.
SPECIAL = ["coordinate_descent_tuning", "max_autotune", "max_autotune_pointwise", "store_cubin"]
SPECIAL += ["deterministic", "batch_invariant", "force_filter_reduction_configs"]
SPECIAL += ["RSPLIT_SIZE", "tma_min_block_sizes", "min_xblock", "min_rblock", "no_x_dim"]
SPECIAL += ["atomic_add_found", "extra_launcher_args"]
POINTERS = ("in_ptr", "in_out_ptr", "out_ptr")
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_LIBDEVICE_PATH")
ASSEMBLER = "TRITON_PTXAS_PATH"


class GeneratedKernel:
    """A pointwise kernel or a reduction. Inductor writes these to be right for any blocks."""

    def __init__(self, autotuner: Any) -> None:
        self.autotuner = autotuner  # a `CachingAutotuner`, whose `run` the wrapper calls
        self.name: str = autotuner.inductor_meta["kernel_name"]
        self.kind: str = autotuner.heuristic_type.name
        self.sizes: dict[str, int] = autotuner.size_hints  # by axis, rounded up to powers of two
        self.signature: dict[str, str] = autotuner.triton_meta["signature"]
        self.blocks = [name for name, kind in self.signature.items() if kind == "constexpr"]
        self.device_index: int | None = autotuner.device_props.index

    @classmethod
    def of(cls, value: Any) -> "GeneratedKernel | None":
        """Read one of a wrapper's globals, if it is a kernel of a kind that we understand."""
        if type(value) is not CachingAutotuner:
            return None
        meta = value.inductor_meta
        if value.heuristic_type.name not in (POINTWISE, LOOPED, PERSISTENT):
            return None
        if meta.get("grid_type") not in GRIDS or any(map(meta.get, SPECIAL)):
            return None
        kernel = cls(value)
        pointers = [name for name, kind in kernel.signature.items() if kind.startswith("*")]
        is_plain = (
            kernel.sizes.keys() <= BLOCKS.keys()
            and set(kernel.blocks) <= set(BLOCKS.values())
            and all(name.startswith(POINTERS) for name in pointers)
            and not value.triton_meta.get("native_matmul")
        )
        return kernel if is_plain else None

    @property
    def code(self) -> str:
        """Give all that decides its binary, without its name, which counts a graph's kernels."""
        source = Path(self._file()).read_text().partition("@triton.jit")[2]
        meta = self.autotuner.triton_meta
        options = {name: value for name, value in meta.items() if "device" not in name}
        return source.replace(self.name, "kernel") + repr(options)

    def reads(self, parameter: str) -> bool:
        return parameter.startswith("in_") or parameter in self.autotuner.mutated_arg_names

    def writes(self, parameter: str) -> bool:
        return "out_ptr" in parameter or parameter in self.autotuner.mutated_arg_names

    def allows(self, knob: str, value: int) -> bool:
        """Ask the rules of Inductor's own search. Its masks count on them."""
        rules = self.autotuner.coordesc_tuner
        return not (rules.value_too_large(knob, value) or rules.value_too_small(knob, value))

    def start_compiling(self, knobs: Mapping[str, int]) -> "Future[Any]":
        """Have one of Inductor's workers compile a config. `loaded` takes what it sends back."""
        environment = {name: os.environ[name] for name in CACHE_VARIABLES if name in os.environ}
        options = {"use_static_triton_launcher": config.use_static_triton_launcher}
        pool: Any = async_compile.AsyncCompile.process_pool()
        job: Future[Any] = pool.submit(
            _worker_compile_triton, self._reader(knobs), environment, options
        )
        return job

    def compile_here(self, knobs: Mapping[str, int]) -> Any:
        """Make an autotuner with this one config, in this process."""
        autotuner = self._reader(knobs)()
        if autotuner.triton_interpret:
            return autotuner
        had_assembler = ASSEMBLER in os.environ
        _set_triton_ptxas_path()  # as the workers do, or else their cache is missed
        try:
            autotuner.precompile()
        finally:
            if not had_assembler:
                os.environ.pop(ASSEMBLER, None)
        return autotuner

    def _reader(self, knobs: Mapping[str, int]) -> Callable[[], Any]:
        return partial(_read_with_config, self._file(), self.name, dict(knobs))

    def _file(self) -> str:
        """A kernel from a cached graph may have no file, until it is loaded again."""
        path: str = self.autotuner.filename
        return path if os.path.exists(path) else self.autotuner._reload_kernel().filename


def has_workers() -> bool:
    return bool(async_compile.get_compile_threads() > 1)


def workers_are_ready() -> bool:
    return bool(async_compile.AsyncCompile.use_process_pool())


def loaded(sent: tuple[Any, int]) -> tuple[Any, float]:
    """Make a worker's autotuner ready to launch. It comes with the seconds that it took."""
    autotuner, took_us = sent
    autotuner.restore_after_unpickle(None)
    autotuner.precompile()
    return autotuner, took_us / 1e6


def _read_with_config(path: str, name: str, knobs: dict[str, int]) -> Any:
    """Load a private copy of a kernel, with one config that Inductor will not add to."""
    module = _reload_python_module(Path(path).stem, path, set_sys_modules=False)
    autotuner = getattr(module, name)
    blocks = {knob: value for knob, value in knobs.items() if knob != "num_warps"}
    autotuner.configs = [triton.Config(blocks, num_warps=knobs["num_warps"], num_stages=1)]
    autotuner.inductor_meta["dynamic_scale_rblock"] = False
    autotuner.save_cache_hook = None
    return autotuner
