"""Callers may catch these errors."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArgumentError(ValueError, RuntimeError):
    """An argument or a setting is bad. This is also a RuntimeError, as PyTorch's would be."""


class NoKernelError(RuntimeError):
    """None of the allowed backends can run this problem."""


class NotTunedError(NoKernelError):
    """The mode is "frozen", and the store has no result for this problem."""


@contextmanager
def naming(place: object) -> Iterator[None]:
    """An ArgumentError from inside starts with the place, such as a file or a row."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from None
