"""These compile a KernelSpec for any target, with or without a GPU."""

import importlib
import re
import subprocess
import tempfile
import time
from functools import partial
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import cache

from tilewright._core.launch import (
    ArgType,
    Binary,
    Function,
    KernelSpec,
    Resources,
    TensorMapFormat,
    leaves,
    map_leaves,
    paths_of_leaves,
)
from tilewright._core.patches import CACHE_KEY
from tilewright._core.trial import Status
from tilewright._triton.build import triton_build

_stock_key = getattr(cache, "triton_key", None)


def find_kernel(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(module), function)


def compile_kernel(spec: KernelSpec) -> Any:
    """The result is Triton's CompiledKernel, from Triton's disk cache if it is there."""
    kernel = find_kernel(spec.kernel)
    names, args = zip(*spec.args, strict=True)
    if list(names) != kernel.arg_names:
        raise TypeError(f"{spec.kernel} takes {kernel.arg_names}, not {list(names)}")
    type_name = partial(_type_name, gluon=kernel.is_gluon())
    signature = dict(zip(names, map_leaves(type_name, args), strict=True))
    constants, hints = {}, {}
    for path, arg in zip(paths_of_leaves(args), leaves(args), strict=True):
        if not isinstance(arg, ArgType):
            constants[path] = find_kernel(arg.name) if isinstance(arg, Function) else arg
        elif arg.divisor > 1:
            hints[path] = [["tt.divisibility", arg.divisor]]
    options = {"enable_fp_fusion": True, **dict(spec.options)}  # Triton 3.10 turns it off
    build = partial(triton.compile, target=GPUTarget(*spec.target), options=options)
    if not kernel.is_gluon():
        return build(ASTSource(kernel, signature, constants, hints))
    from tilewright._triton import rewriting

    rewriting.install()
    compiled = build(rewriting.Source(kernel, signature, constants, hints))
    rewriting.check(compiled)
    return compiled


def build_binary(spec: KernelSpec) -> Binary:
    """Only a worker may call this, since it changes how Triton names its cache entries."""
    start = time.perf_counter()
    # Triton identifies itself by hashing a 400 MB library: slower than compiling most kernels.
    # Other targets keep that key, as the launching process looks their kernels up again.
    with CACHE_KEY.guard():
        if "triton_key" not in cache.get_cache_key.__code__.co_names:
            raise NameError("get_cache_key no longer calls triton_key")
        cache.triton_key = triton_build if spec.target.backend == "cuda" else _stock_key
    compiled = compile_kernel(spec)
    metadata = compiled.metadata
    if spec.target.backend == "cuda":
        registers, spill_bytes = _cubin_usage(compiled.kernel)
        param_bytes = _ptx_param_bytes(compiled.asm["ptx"])
    else:
        registers = _number(r"\.vgpr_count:\s+(\d+)", compiled.asm["amdgcn"])
        spill_bytes = 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"])
        param_bytes = ()
    return Binary(
        name=metadata.name,
        image=compiled.kernel,
        threads=metadata.num_warps * spec.target.warp_size,
        resources=Resources(metadata.shared, registers, spill_bytes),
        param_bytes=param_bytes,
        tensor_maps=tuple(
            TensorMapFormat(entry["swizzle"], tuple(entry["block_size"]))
            for entry in getattr(metadata, "tensordesc_meta", None) or ()
        ),
        compile_s=time.perf_counter() - start,
    )


def describe_error(error: BaseException) -> str:
    """Triton wraps an error once for each call in the kernel; the innermost says what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()[-500:]}"


def status_of(error: BaseException) -> Status:
    """Classify an error that compiling or launching a kernel has raised."""
    if isinstance(error, triton.OutOfResources):
        return Status.TOO_BIG
    return (
        Status.COMPILE_ERROR if isinstance(error, triton.CompilationError) else Status.LAUNCH_ERROR
    )


def _type_name(arg: Any, gluon: bool) -> str:
    if not isinstance(arg, ArgType):
        return "constexpr"
    if not arg.block:
        return arg.name
    layout = ""
    if gluon:
        from triton.experimental.gluon.language import NVMMASharedLayout

        element = tl.str_to_ty(arg.name, None)
        layout = f",{NVMMASharedLayout.get_default_for(list(arg.block), element)!r}"
    return f"tensordesc<{arg.name}{list(arg.block)}{layout}>"


def _cubin_usage(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report)


def _ptx_param_bytes(ptx: str) -> tuple[int, ...]:
    header = ptx[ptx.index(".entry") :].partition(")")[0]
    params = re.findall(r"\.param[^,]*? \.[busf](\d+) [^,\[]*(?:\[(\d+)\])?", header)
    return tuple(int(bits) // 8 * int(count or 1) for bits, count in params)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
