"""`tilewright.space` lists configs from the values that each knob may take."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import triton

from tilewright._core.errors import ArgumentError

CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")


class Point(dict[str, Any]):
    """A point has one value of each knob, by attribute or by name."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the space has no knob {name!r}, only {', '.join(self)}")
        return self[name]


def space(*, where: Callable[[Any], bool] | None = None, **knobs: Any) -> list[triton.Config]:
    """The result has a Config for every combination of the knobs' values that `where` accepts.

    A knob has a list of values, or a single one. num_warps, num_stages, num_ctas, maxnreg and
    pre_hook go to the Config, and the rest to the kernel. `where` reads `c.BLOCK` or `c["BLOCK"]`.
    """
    choices = {}
    for name, values in knobs.items():
        several = isinstance(values, Iterable) and not isinstance(values, str)
        choices[name] = list(dict.fromkeys(values)) if several else [values]
        if not choices[name]:
            raise ArgumentError(f"the knob {name} has no values")
    configs = []
    for combination in product(*choices.values()):
        point = dict(zip(choices, combination, strict=True))
        if where is None or where(Point({"num_warps": 4, "num_stages": 3} | point)):
            fields = {name: point.pop(name) for name in CONFIG_FIELDS if name in point}
            configs.append(triton.Config(point, **fields))
    if not configs:
        raise ArgumentError("`where` rejects every config of the space")
    return configs
