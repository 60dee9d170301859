"""Marked PTX is rewritten between Triton's code generator and the assembler."""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from triton.experimental.gluon._runtime import GluonASTSource

from tilewright._core.trial import PatchError
from tilewright._triton import clusters, im2col, narrow

# Triton's key covers the source of `@jit` functions, and none of the plain Python in these.
UNSEEN_MODULES = ("clusters", "gluon", "im2col", "narrow", "ptx", "rewriting")
MARK = re.compile(r"/\* (\w+ begins|narrow to \d+) \*/")
STAMP = "// rewritten by tilewright\n"


class Source(GluonASTSource):  # type: ignore[misc]
    """A kernel of ours, whose place in Triton's cache depends on the rewriters too."""

    def hash(self) -> str:
        return hashlib.sha256(super().hash().encode() + _unseen_code()).hexdigest()


@cache
def install() -> None:
    """PTX without marks passes unchanged. If this fails, `check` refuses the kernels with marks."""
    with suppress(ImportError, AttributeError):
        from triton.backends.nvidia.compiler import CUDABackend

        stock = CUDABackend.make_ptx
        CUDABackend.make_ptx = lambda *args, **kwargs: _rewritten(stock(*args, **kwargs))


def check(kernel: Any) -> None:
    """A marked kernel that has not been rewritten may assemble, and compute something else."""
    if MARK.search(kernel.asm["ttgir"]) and STAMP not in kernel.asm["ptx"]:
        raise PatchError("a kernel's marks did not reach the rewriters")


def _rewritten(ptx: str) -> str:
    try:
        edited = narrow.rewrite(clusters.rewrite(im2col.rewrite(ptx)))
    except Exception as error:
        raise PatchError(str(error)) from None
    return ptx if edited == ptx else f"{edited}\n{STAMP}"


@cache
def _unseen_code() -> bytes:
    files = (Path(__file__).with_name(f"{name}.py") for name in UNSEEN_MODULES)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
