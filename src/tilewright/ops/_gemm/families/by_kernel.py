"""An op has a kernel for each family that it takes, and may have limits and costs of its own there.

It keeps those in its `families.py`, in one class for each kernel, and asks them as it does a
family: for one config, or for a table's columns. An inherited method is asked only once here too.
"""

from typing import TYPE_CHECKING, Generic, TypeVar

from tilewright._core.columns import Column
from tilewright.ops._gemm.families.base import Family

if TYPE_CHECKING:
    from tilewright.ops._gemm.config import Config

T = TypeVar("T")
Rules = dict[str, Column]  # which configs obey each, by its name


class ByKernel(Generic[T]):
    def __init__(self, pointer: T, **others: T) -> None:
        """Each of the others is named for a kernel, or for a single family."""
        self._pointer, self._others = pointer, others

    def of(self, c: "Config") -> T:
        found: T = c.family.map(self._for_family)
        return found

    def _for_family(self, family: Family) -> T:
        return self._others.get(family.name, self._others.get(family.kernel, self._pointer))
