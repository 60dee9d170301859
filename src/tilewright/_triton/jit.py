"""These find what a launch of a `@triton.jit` function would compile, and ready it for a worker."""

import copy
import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton._C import libtriton
from triton.compiler import make_backend
from triton.runtime import JITFunction, cache as triton_cache, driver
from triton.runtime.autotuner import Heuristics

from tilewright._core.compilation import CacheEntry, IrSpec
from tilewright._core.launch import Target
from tilewright._triton.launches import Arguments


def innermost(kernel: Any) -> Any:
    """The JITFunction, or the interpreter's substitute for one, lies inside all the decorators."""
    while hasattr(kernel.fn, "run"):
        kernel = kernel.fn
    return kernel


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(innermost(kernel), JITFunction)


def heuristics_of(tuner: Any) -> list[dict[str, Any]]:
    """List the tables of the `triton.heuristics` that lie right under an autotuner."""
    tables, kernel = [], tuner.fn
    while isinstance(kernel, Heuristics):
        tables.append(kernel.values)
        kernel = kernel.fn
    return tables


def constexprs_of(kernel: Any) -> list[str]:
    """Name the parameters that a `@triton.jit` function is compiled for."""
    if isinstance(kernel, JITFunction):
        return [parameter.name for parameter in kernel.params if parameter.is_constexpr]
    return [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]


def default_assembler_options() -> str | None:
    """Give what the environment adds to every run of ptxas."""
    options: str | None = knobs.nvidia.ptxas_options
    return options


def do_bench_of(tuner: Any) -> Any:
    """Give the caller's own `do_bench`, whether it was passed or assigned, or else None."""
    return tuner.__dict__.get("do_bench", tuner._do_bench)


def grid_of(grid: Any, values: dict[str, Any]) -> tuple[int, ...]:
    """Give a launch's three counts of programs. The grid may be a function of its values."""
    return (*(grid(values) if callable(grid) else grid), 1, 1)[:3]


def compiler_options() -> set[str]:
    """These keywords of a launch configure the compiler, on the current GPU."""
    return set(vars(make_backend(driver.active.get_current_target()).parse_options({})))


def cache_folder() -> str:
    return str(knobs.cache.dir)


def targets_cuda() -> bool:
    return bool(driver.active.get_current_target().backend == "cuda")


def device_properties() -> Any:
    return driver.active.utils.get_device_properties(driver.active.get_current_device())


def answer_device_properties(properties: Any) -> None:
    """A forked process cannot ask the GPU, so it is told what its parent found."""
    driver.active.utils.get_device_properties = lambda device: properties


def tell_listener(tuner: Any, key: Any, winner: Any, took_s: float | None) -> None:
    """Triton 3.9 has one for its autotuner's results. `took_s` is None for a stored one."""
    if listener := getattr(knobs.autotuning, "listener", None):
        listener(
            fn=innermost(tuner),
            key=key,
            best_config=winner,
            configs_timings=tuner.configs_timings,
            duration=took_s,
            cache_hit=took_s is None,
        )


def through_heuristics(kernel: Any, arguments: Arguments) -> Arguments | None:
    """The JITFunction gets these arguments. They are None if something unknown stands between."""
    args, kwargs = arguments
    while type(kernel).run is Heuristics.run:
        relay = copy.copy(kernel)
        relay.fn = SimpleNamespace(run=lambda *args, **kwargs: (args, kwargs))
        (args, kwargs), kernel = relay.run(*args, **kwargs), kernel.fn
    return (args, kwargs) if isinstance(kernel, JITFunction) else None


def by_name(jit: Any, arguments: Arguments) -> dict[str, Any]:
    """Defaults are filled in, and the compiler's options left out."""
    defaults = {p.name: p.default for p in getattr(jit, "params", ()) if p.has_default}
    given = defaults | dict(zip(jit.arg_names, arguments[0], strict=False)) | arguments[1]
    return {name: given[name] for name in jit.arg_names if name in given}


def values_under(tuner: Any, arguments: Arguments) -> dict[str, Any]:
    """Give the values that an autotuner's kernel gets, with heuristics and defaults filled in."""
    return by_name(innermost(tuner), through_heuristics(tuner.fn, arguments) or arguments)


@dataclass(frozen=True)
class Compilation:
    source: Any
    options: Any
    target: Any

    @property
    def cache_hash(self) -> str:
        backend, variables = make_backend(self.target), libtriton.get_cache_invalidating_env_vars()
        key = triton_cache.get_cache_key(self.source, backend, self.options, variables)
        return hashlib.sha256(key.encode()).hexdigest()

    @property
    def metadata_name(self) -> str:
        return f"{self.source.name[:150]}.json"

    def is_on_disk(self) -> bool:
        manager = triton_cache.get_cache_manager(self.cache_hash)
        return self.metadata_name in (manager.get_group(self.metadata_name) or {})

    def is_missed_by(self, kernel: Any) -> bool:
        """Whether Triton has compiled this very source, and filed it under another key."""
        return bool(kernel.hash != self.cache_hash and kernel.src.hash() == self.source.hash())

    def adopt(self, entry: CacheEntry) -> None:
        """This files another config's identical binary under this one's key."""
        cache_hash = self.cache_hash
        if entry.cache_hash == cache_hash:
            return
        manager = triton_cache.get_cache_manager(cache_hash)
        with suppress(OSError):  # then the launch compiles it
            contents = {name: Path(path).read_bytes() for name, path in entry.files.items()}
            metadata = json.loads(contents[self.metadata_name])
            metadata |= {"hash": cache_hash, "num_stages": self.options.num_stages}
            contents[self.metadata_name] = json.dumps(metadata).encode()
            files = {name: manager.put(data, name) for name, data in contents.items()}
            manager.put_group(self.metadata_name, files)


def _copy_of(jit: Any) -> Any:
    jit.device_caches[driver.active.get_current_device()]  # its first use completes the original
    return copy.copy(jit)


def missing_compilation(jit: Any, arguments: Arguments) -> Compilation | None:
    """A launch would compile this. It is None if the function has the kernel in memory."""
    missing = []

    def note(_: Any, signature: Any, device: Any, constants: Any, options: Any, *rest: Any) -> None:
        source = jit.ASTSource(jit, signature, constants, rest[0])
        missing.append(Compilation(source, options, jit.device_caches[device][2]))

    if not hasattr(jit, "_do_compile"):  # the probe would compile, with no one the wiser
        raise AttributeError("a JITFunction has no _do_compile")
    probe = _copy_of(jit)  # the original may be launching on another thread
    probe._do_compile, probe.pre_run_hooks = note, []
    probe.run(*arguments[0], **arguments[1] | {"warmup": True})
    return missing[0] if missing else None


def compiled_kernel(jit: Any, arguments: Arguments) -> Any:
    hookless = _copy_of(jit)
    hookless.pre_run_hooks = []
    return hookless.run(*arguments[0], **arguments[1] | {"warmup": True})


class FrontEnd:
    """It runs once for all the configs that differ only in options that it does not read."""

    def __init__(self) -> None:
        self._done: dict[str, list[tuple[dict[str, Any], str]]] = {}

    def spec(self, compilation: Compilation) -> IrSpec:
        source, options, target = compilation.source, compilation.options, compilation.target
        return IrSpec(
            compilation.cache_hash,
            cache_folder(),
            source.name,
            self._ir(compilation),
            source.fn.is_gluon(),
            source.hash(),
            triton_cache.triton_key(),
            Target(target.backend, target.arch, target.warp_size),
            dict(vars(options)),
            os.environ | {"TRITON_CACHE_DIR": cache_folder(), "TRITON_INTERPRET": "0"},
        )

    def _ir(self, compilation: Compilation) -> str:
        source, options = compilation.source, compilation.options
        earlier = self._done.setdefault(source.hash(), [])
        for read, text in earlier:
            if all(getattr(options, name) == value for name, value in read.items()):
                return text
        backend, watched = make_backend(compilation.target), _WatchedOptions(options)
        context = new_context(backend)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        text = str(source.make_ir(compilation.target, watched, *helpers, context))
        earlier.append((watched.read, text))
        return text


class _WatchedOptions:
    def __init__(self, options: Any) -> None:
        self._options = options
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return self.read.setdefault(name, getattr(self._options, name))


def new_context(backend: Any) -> Any:
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def pointer_arguments(kernel: Any, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A compiled kernel takes these as pointers or descriptors, in order. Each has its name."""

    def walk(kind: Any, value: Any) -> Iterator[Any]:
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from walk(*pair)
        elif kind.startswith(("*", "tensordesc")):
            yield value

    kinds = kernel.src.signature.items()
    return [(name, leaf) for name, kind in kinds for leaf in walk(kind, values.get(name))]


def in_background(work: Callable[[], Any]) -> threading.Thread:
    """The work must only fill a cache: if it fails, whoever needs the result meets the error."""

    def run() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=run, name="tilewright", daemon=True)
    thread.start()
    return thread


@cache
def start_hashing_triton() -> threading.Thread:
    """Triton's cache keys hash a 400 MB library first, which needs no GIL."""
    return in_background(lambda: triton_cache.triton_key())


_launchers: dict[tuple[str, ...], threading.Thread] = {}


def start_building_launcher(
    signature: dict[str, Any], target: Any, options: dict[str, Any]
) -> threading.Thread:
    """Before Triton 3.7, each signature's first launch waits most of a second for a C compiler."""
    kinds = [str(kind) for kind in signature.values()]
    if (key := (cache_folder(), *(kind[:10] for kind in kinds))) not in _launchers:
        # A launcher's source depends on the binary only through its descriptors' presence.
        descriptors: list[Any] = [{}] * sum(kind.startswith("tensordesc") for kind in kinds)
        has_tma = target.backend == "cuda" and target.arch >= 90
        metadata = SimpleNamespace(tensordesc_meta=descriptors if has_tma else None, **options)
        source = SimpleNamespace(signature=signature)
        _launchers[key] = in_background(lambda: driver.active.launcher_cls(source, metadata))
    return _launchers[key]
