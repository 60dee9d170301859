"""Spares Triton's interpreter the work that changes no result, which is most of its time.

The processes that tests start run it as it comes.
"""

from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def install():
    _skip_unread_overflow_checks()
    _patch_once_a_launch()
    _build_each_shape_once()
    _look_each_type_up_once()


def _skip_unread_overflow_checks():
    """Without `debug`, it computes them and drops the assertion."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_a_launch():
    """Each call of a helper patches again those modules of the language that its globals hold."""
    stock_patch, stock_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    @cache
    def modules_of(function):
        return frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)

    def patch(function):
        if (modules := modules_of(function)) in patched:
            return None
        patched.add(modules)
        return stock_patch(function)

    def launch(*args, **kwargs):
        patched.clear()
        return stock_launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def _build_each_shape_once():
    """Each operation checks its shape and spells it out, for its type and again for its tensor."""
    stock_type, stock_tensor = tl.block_type.__init__, tl.tensor.__init__
    types, tensors = {}, {}

    def sizes_of(shape):
        return tuple([size.value if type(size) is tl.constexpr else size for size in shape])

    def make_type(self, element_ty, shape):
        sizes = sizes_of(shape)
        key = (type(shape), str(element_ty), sizes, *map(type, sizes))
        if key not in types:
            stock_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def make_tensor(self, handle, type):
        key = sizes_of(type.shape) if type.is_block() else ()
        if key not in tensors:
            stock_tensor(self, handle, type)
            tensors[key] = dict(vars(self), handle=None)
        vars(self).update(tensors[key], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = make_type, make_tensor


def _look_each_type_up_once():
    """It builds its whole table of NumPy's types for each look-up."""
    stock, found = interpreter._get_np_dtype, {}

    def numpy_type(dtype):
        if (name := dtype.scalar.name) not in found:
            found[name] = stock(dtype)
        return found[name]

    interpreter._get_np_dtype = numpy_type
