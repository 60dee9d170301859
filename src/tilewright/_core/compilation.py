"""A compilation of someone else's kernel travels to a worker as plain data.

Such a kernel may not be importable or picklable, so its front end runs in the caller's process and
a worker gets the IR.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright._core.launch import Target


@dataclass(frozen=True)
class IrSpec:
    """This compilation's result goes into Triton's cache, where the launch will look for it."""

    cache_hash: str
    cache_folder: str
    name: str = field(compare=False)
    ir: str = field(compare=False, repr=False)
    gluon: bool = field(compare=False)
    source_hash: str = field(compare=False)
    triton_key: str = field(compare=False, repr=False)
    target: Target = field(compare=False)
    options: dict[str, Any] = field(compare=False, repr=False)
    environment: dict[str, str] = field(compare=False, repr=False)


class Lowered(NamedTuple):
    """A worker sends this a fifth of the way in, to ask if anyone is compiling the same code."""

    digest: str


class Loss(NamedTuple):
    """A worker sends this ahead of its reply, for each patch that it has found not to work."""

    patch: str
    cause: str


class Failure(NamedTuple):
    reason: str
    blames_patch: bool  # rather than the kernel


@dataclass(frozen=True)
class CacheEntry:
    cache_hash: str  # another spec's, if that one lowered to the same code
    files: dict[str, str]
    compile_s: float
