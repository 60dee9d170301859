"""The errors that callers may catch."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument or setting. Also a RuntimeError, which is what PyTorch raises for these."""


class NoKernelError(RuntimeError):
    """None of the allowed backends can run this problem."""


class NotTunedError(NoKernelError):
    """The mode is "frozen", and the store has no result for this problem."""
