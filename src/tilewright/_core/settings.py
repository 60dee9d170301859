"""Reads the settings. A `with` block overrides the environment, and that the defaults."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilewright._core.errors import ArgumentError

MODES = ("tune", "predict", "background", "frozen", "serve")
BACKENDS = ("triton", "torch")
EFFORTS = ("quick", "default", "exhaustive")
# Each variable is TILEWRIGHT_ and one of these.
VARIABLES = ["MODE", "BACKENDS", "EFFORT", "STORE", "BUNDLE", "BUCKETS", "EXPLORE"]
VARIABLES += ["BITWISE", "BATCH_INVARIANT", "CHECK"]
VARIABLES += ["LOOK_AHEAD", "PRINT_JSON", "PRINT_TABLE", "RECORD", "RECORDER"]
TRUTHS = {"1": True, "true": True, "0": False, "false": False}

AnyPath = str | os.PathLike[str]
# Pairs of a name and a value. Every call of an op hashes them, and a frozenset keeps its hash.
Overrides = frozenset[tuple[str, Any]]


@dataclass(frozen=True)
class Settings:
    mode: str
    backends: tuple[str, ...]
    effort: str
    store: Path
    bundle: tuple[Path, ...] = ()  # the first that holds a key decides it
    buckets: bool | None = None  # None leaves it to the mode
    explore: bool | None = None  # None explores only the kernels that Inductor generates
    bitwise: bool = False
    batch_invariant: bool = False
    varying: str = ""  # the axes of the problem in hand whose sizes change from call to call
    row_axis: str = ""  # where it has the caller's rows, if not in its op's usual place
    calibrated: bool = True  # whether the model takes the store's calibration of the card


_overrides: ContextVar[Overrides] = ContextVar("tilewright", default=frozenset())


@contextmanager
def settings(
    *,
    mode: str | None = None,
    backends: str | Iterable[str] | None = None,
    effort: str | None = None,
    store: AnyPath | None = None,
    bundle: AnyPath | Sequence[AnyPath] | None = None,
    buckets: bool | None = None,
    explore: bool | None = None,
    bitwise: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Override settings for this thread or task. None keeps the value in force.

    mode: "tune" measures a new problem; "predict" never times anything; "background" predicts
        until the candidates have compiled, and then measures; "frozen" raises NotTunedError;
        "serve" runs PyTorch's own op, and counts a miss.
    backends: "triton", "torch" or both, as a list or separated by a comma.
    effort: "quick", "default" or "exhaustive".
    store: the folder of tuning results.
    bundle: a file from `tilewright cache export`, or several, to be read ahead of the store.
    buckets: whether an op's row count, and the integers in a kernel's key, are sizes that vary.
        By default, only in "serve" mode.
    explore: whether to look for faster configs than a kernel's author has listed. By default, only
        for the kernels that Inductor generates under our backend.
    bitwise: whether a config of a user's may win only if it gives the first working one's bits.
    batch_invariant: whether a row of a product must have the same bits in any batch.
    """
    given: dict[str, Any] = {"mode": mode, "backends": backends, "effort": effort}
    given |= {"store": store, "bundle": bundle, "buckets": buckets, "explore": explore}
    given |= {"bitwise": bitwise, "batch_invariant": batch_invariant}
    parsed = {name: _parse(name, value, name) for name, value in given.items() if value is not None}
    with overriding(**parsed):
        yield


def overrides() -> dict[str, Any]:
    """Give the blocks' settings, for `overriding` to take to another thread, such as autograd's."""
    return dict(_overrides.get())


@contextmanager
def overriding(**values: Any) -> Iterator[None]:
    token = _overrides.set(frozenset((overrides() | values).items()))
    try:
        yield
    finally:
        _overrides.reset(token)


def current() -> Settings:
    folder = ""
    if _has_relative_path(raw_variable(b"TILEWRIGHT_STORE"), raw_variable(b"TILEWRIGHT_BUNDLE")):
        with suppress(OSError):
            folder = os.getcwd()  # a system call, which is slow in a sandbox
    homes = raw_variable(b"XDG_CACHE_HOME"), raw_variable(b"HOME")
    return _read((fingerprint(), raw_variable(b"TILEWRIGHT_EXPLORE"), homes, folder))


@lru_cache
def _has_relative_path(*variables: bytes | None) -> bool:
    paths = [path for text in variables if text for path in os.fsdecode(text).split(os.pathsep)]
    return not all(map(os.path.isabs, paths))


@lru_cache(maxsize=64)  # one miss asks many times
def _read(circumstances: Hashable) -> Settings:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    values: dict[str, Any] = {
        "mode": "tune",
        "backends": BACKENDS,
        "effort": "default",
        "store": Path(cache, "tilewright"),
        "bundle": (),
        "buckets": None,
        "explore": None,
        "bitwise": False,
        "batch_invariant": False,
    }
    given = overrides()
    for name in values.keys() - given.keys():
        variable = f"TILEWRIGHT_{name.upper()}"
        if text := os.environ.get(variable):
            values[name] = _parse(name, text, variable)
    return Settings(**values | given)


# os.environ.get takes a microsecond for an unset name: too slow for every call of an op.
raw_variable = os.environ._data.get  # type: ignore[attr-defined]


def fingerprint() -> Hashable:
    """Make a value that changes with the settings of a search, and is cheap enough for a memo."""
    return (
        _overrides.get(),
        raw_variable(b"TILEWRIGHT_MODE"),
        raw_variable(b"TILEWRIGHT_BACKENDS"),
        raw_variable(b"TILEWRIGHT_EFFORT"),
        raw_variable(b"TILEWRIGHT_STORE"),
        raw_variable(b"TILEWRIGHT_BUNDLE"),
        raw_variable(b"TILEWRIGHT_BUCKETS"),
        raw_variable(b"TILEWRIGHT_BITWISE"),
        raw_variable(b"TILEWRIGHT_BATCH_INVARIANT"),
    )


def explores() -> bool:
    """Whether `explore` is on and `bitwise` is not, cheaply enough for every launch."""
    return _explores(
        _overrides.get(), raw_variable(b"TILEWRIGHT_EXPLORE"), raw_variable(b"TILEWRIGHT_BITWISE")
    )


def is_bitwise() -> bool:
    """Read the `bitwise` setting, cheaply enough for every launch."""
    return _is_on("bitwise", _overrides.get(), raw_variable(b"TILEWRIGHT_BITWISE"))


@lru_cache
def _explores(given: Overrides, explore: bytes | None, bitwise: bytes | None) -> bool:
    return _is_on("explore", given, explore) and not _is_on("bitwise", given, bitwise)


@lru_cache
def _is_on(name: str, given: Overrides, variable: bytes | None) -> bool:
    value = dict(given).get(name)
    if value is None and variable:
        value = _parse(name, os.fsdecode(variable), f"TILEWRIGHT_{name.upper()}")
    return bool(value)


def is_switched_on(variable: str) -> bool:
    """Read a switch for the whole process, which is on unless it is 0 or false."""
    return TRUTHS[_one_of((*TRUTHS,), os.environ.get(variable) or "1", variable)]


def _parse(name: str, value: Any, source: str) -> Any:
    if name == "store":
        return _path(value, source)
    if name == "bundle":
        return tuple(_path(each, source) for each in _bundles(value))
    if name in ("buckets", "explore", "bitwise", "batch_invariant"):
        return TRUTHS[_one_of((*TRUTHS,), value, source)]
    if name == "backends":
        words = value.split(",") if isinstance(value, str) else value
        words = list(words) if isinstance(words, Iterable) else [words]
        chosen = {_one_of(BACKENDS, word, source) for word in words or [""]}
        return tuple(backend for backend in BACKENDS if backend in chosen)
    return _one_of(MODES if name == "mode" else EFFORTS, value, source)


def _path(value: Any, source: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ArgumentError(f"{source} must be a path, not {value!r}")
    return Path(os.path.expanduser(value)).absolute()


def _bundles(value: Any) -> Iterable[Any]:
    """Split a text as PATH is split, unless it is the name of one file."""
    if isinstance(value, str) and not os.path.exists(os.path.expanduser(value)):
        return [part for part in value.split(os.pathsep) if part] or [value]
    return value if isinstance(value, list | tuple) else [value]


def _one_of(choices: tuple[str, ...], value: Any, source: str) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ArgumentError(f"{source} must be one of {', '.join(choices)}, not {value!r}")
    return word
