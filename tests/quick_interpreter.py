"""Spares Triton 3.6's interpreter the work that changes no result, which is most of its time.

Other versions, and the processes that tests start, run it as it comes.
"""

from dataclasses import replace

import triton
from triton.runtime import interpreter


def install():
    if triton.__version__ == "3.6.0":
        _skip_unread_overflow_checks()
        _patch_once_a_launch()


def _skip_unread_overflow_checks():
    """Without `debug`, it computes them and drops the assertion."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_a_launch():
    """Each call of a helper patches the language again, in a way that depends on its globals."""
    stock_patch, stock_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return stock_patch(function)

    def launch(*args, **kwargs):
        patched.clear()
        return stock_launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch
