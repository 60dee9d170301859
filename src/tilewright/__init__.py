"""An autotuner for Triton GPU kernels, with tuned matrix multiplications built on it."""

from tilewright import ops
from tilewright._core.errors import ArgumentError, NoKernelError
from tilewright._core.settings import settings

__version__ = "0.1.0"
__all__ = ["ArgumentError", "NoKernelError", "ops", "settings"]
