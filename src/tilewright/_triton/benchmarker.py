"""Our timer steps in for `triton.testing.do_bench` inside a caller's wrapper of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import triton.testing

from tilewright._core.patches import BENCHMARKER

_stock = triton.testing.do_bench


@contextmanager
def intercepting(call: Callable[[], Any], time_ms: Callable[[], float]) -> Iterator[None]:
    """Meanwhile, the stock benchmarker answers with `time_ms()` if it is asked about `call`.

    Wrappers hold the function itself, in imports, partials and closures, so it is its code that
    is swapped. Only one thread may do so at a time.
    """
    if not isinstance(_stock, FunctionType) or _stock.__closure__:
        BENCHMARKER.lose("do_bench is not a plain function")
        yield
        return
    code, keyword_defaults = _stock.__code__, _stock.__kwdefaults__
    original = FunctionType(code, _stock.__globals__, argdefs=_stock.__defaults__)
    original.__kwdefaults__ = keyword_defaults

    def detour(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if fn is not call:
            return original(fn, *args, **kwargs)
        given = dict(zip(code.co_varnames[1:], args, strict=False)) | kwargs
        count = len(given.get("quantiles") or ())
        is_list = count > 1 or (not count and given.get("return_mode") == "all")
        return [time_ms()] * max(count, 1) if is_list else time_ms()

    _stock.__kwdefaults__ = (keyword_defaults or {}) | {"detour": detour}
    _stock.__code__ = _trampoline.__code__
    try:
        yield
    finally:
        _stock.__code__, _stock.__kwdefaults__ = code, keyword_defaults


def _trampoline(fn: Any, *args: Any, detour: Any, **kwargs: Any) -> Any:
    return detour(fn, *args, **kwargs)
