"""This arithmetic serves one config and a whole space of them alike.

A formula written with these takes numbers or NumPy arrays, and gives plain numbers for numbers.
"""

from typing import Any

import numpy as np
from numpy import ndarray

Column = Any  # a number, or an array with one for each config


def cdiv(numerator: Column, denominator: Column) -> Column:
    return (numerator - 1) // denominator + 1


def pick(condition: Column, if_true: Column, if_false: Column) -> Column:
    if isinstance(condition, ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def least(a: Column, b: Column) -> Column:
    return np.minimum(a, b) if ndarray in (type(a), type(b)) else min(a, b)


def most(a: Column, b: Column) -> Column:
    return np.maximum(a, b) if ndarray in (type(a), type(b)) else max(a, b)


def nearest_int(x: Column) -> Column:
    return np.rint(x).astype(np.int64) if isinstance(x, ndarray) else round(x)


def power_of_two_in(x: Column) -> Column:
    """The result is the largest that does not exceed x, which must be positive."""
    if isinstance(x, ndarray):
        return np.int64(1) << (np.frexp(x)[1] - 1)
    return 1 << (x.bit_length() - 1)
