"""A worker finishes a compilation whose front end ran elsewhere."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, compiler
from triton.runtime import cache

from tilewright._core.compilation import CacheEntry, IrSpec, Lowered

_stock_cache_manager = compiler.get_cache_manager


class _Duplicate(Exception):
    pass


class _ParsedSource(ASTSource):  # type: ignore[misc]
    """It hashes as the caller's source does, so the result lands under the caller's cache key."""

    def __init__(self, spec: IrSpec) -> None:
        self._spec = spec
        self.name = spec.name
        self.language = Language.GLUON if spec.gluon else Language.TRITON
        self.ext = "ttgir" if spec.gluon else "ttir"

    def hash(self) -> str:
        return self._spec.source_hash

    def make_ir(self, *arguments: Any) -> Any:
        with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
            file.write(self._spec.ir)
            file.flush()
            module = ir.parse_mlir_module(file.name, arguments[-1])
        module.context = arguments[-1]
        return module


def warm_up() -> None:
    """This does once what each worker's first compilation would."""
    from triton.compiler import code_generator  # noqa: F401

    with suppress(Exception):
        backend = compiler.make_backend(GPUTarget("cuda", 90, 32))
        backend.hash()
        backend.get_codegen_implementation(options := backend.parse_options({}))
        options.hash()


def build_cache_entry(spec: IrSpec, is_first: Callable[[Lowered], bool]) -> CacheEntry | None:
    """The result is None if another worker has the same code, as an idle `num_stages` gives."""
    start = time.perf_counter()
    # Nothing reads num_stages once the loops are pipelined.
    later_options = {name: value for name, value in spec.options.items() if name != "num_stages"}
    context = repr((later_options, spec.target, spec.cache_folder, spec.environment))

    def watched_cache_manager(key: str) -> Any:
        manager = _stock_cache_manager(key)
        stock_put = manager.put

        def put(data: Any, filename: str, binary: bool = True) -> Any:
            if filename.endswith(".ttgir"):
                data = str(data)
                if not is_first(Lowered(hashlib.sha256((context + data).encode()).hexdigest())):
                    raise _Duplicate
            return stock_put(data, filename, binary)

        manager.put = put
        return manager

    os.environ.clear()
    os.environ.update(spec.environment)
    cache.triton_key = lambda: spec.triton_key
    compiler.get_cache_manager = watched_cache_manager
    try:
        kernel = triton.compile(_ParsedSource(spec), GPUTarget(*spec.target), spec.options)
    except _Duplicate:
        return None
    finally:
        compiler.get_cache_manager = _stock_cache_manager
    return CacheEntry(kernel.hash, dict(kernel.metadata_group), time.perf_counter() - start)
