"""Callers may catch these errors."""


class ArgumentError(ValueError, RuntimeError):
    """An argument or a setting is bad. This is also a RuntimeError, as PyTorch's would be."""


class NoKernelError(RuntimeError):
    """None of the allowed backends can run this problem."""


class NotTunedError(NoKernelError):
    """The mode is "frozen", and the store has no result for this problem."""
