"""Triton is identified without importing it, which would delay the compile workers."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tilewright._core.errors import NoKernelError


@cache
def triton_build() -> str:
    """The compiler's size tells apart builds that share a version."""
    spec = find_spec("triton")
    if spec is None or spec.origin is None:
        raise NoKernelError("Triton is not installed")
    package = Path(spec.origin)
    version = re.findall(r"__version__ = ['\"](.+)['\"]", package.read_text())[0]
    size = sum(library.stat().st_size for library in package.parent.glob("_C/libtriton*.so"))
    return f"{version}+{size:x}"
