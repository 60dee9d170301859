"""A fused product is checked against its plain form in fp64, on the dense products' lattice."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.ops._fused import vendor
from tilewright.ops._fused.plan import EPS
from tilewright.ops._fused.problem import BIASES, HEAD_NORMS, WEIGHTS, Fused
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.reference import LATTICE_STEP, SUM_TOLERANCE, compare, exact_product

# A sum's error is multiplied by another value of a few times the typical size. A norm rounds too.
ERROR_GROWTH = 8
KINK = 0.1  # this close to where a slope jumps, a right sum may land on either side
STATISTICS_TOLERANCE = 1e-4
STATISTICS_ELEMENTS = 2**22  # checked at a time


def find_fault(problem: Fused, given: list[Any], results: tuple[Tensor, ...]) -> str | None:
    tolerance = SUM_TOLERANCE[problem.precision]
    tolerance *= ERROR_GROWTH if problem.fusion.derived or problem.norm or problem.kept else 1
    for value, (index, half) in enumerate(problem.places):
        out = results[index].chunk(problem.outputs[index].shape[0], -1)[half]
        if fault := compare({"out": out[None]}, partial(_exact, problem, given, value), tolerance):
            return fault
    return _check_statistics(problem.cap, *results) if problem.fusion.has_statistics else None


def _exact(problem: Fused, given: list[Any], value: int, _: slice, rows: slice, cols: slice) -> Any:
    fusion, named = problem.fusion, vendor.by_name(given, problem.options)
    x = given[0][rows]
    if problem.norm:
        x = vendor.normalised(x.double(), named["norm"], given[EPS])

    def summed(index: int, cols: slice) -> Tensor:
        weight, bias = named[WEIGHTS[index]], named[BIASES[index]]
        product = exact_product(x[None], weight[cols].T[None])
        return product if bias is None else product + bias[cols]

    if fusion.rotates and value < len(HEAD_NORMS):
        tables, norm = (named["cos"][rows], named["sin"][rows]), named[HEAD_NORMS[value]]
        whole = summed(value, slice(None))
        return vendor.rotated(whole, *tables, norm, given[EPS], problem.options)[..., cols]
    if not fusion.derived:
        return summed(value, cols)
    sums = [summed(index, cols) for index in range(len(problem.weights))]
    found = activation_named(problem.activation)
    if fusion.is_paired and fusion.uses_slope and found and not found.is_smooth:
        sums[1] = sums[1].where(sums[0].abs() > KINK, torch.nan)  # which is not compared
    kept = [named[name][None, rows, cols].double() for name in problem.kept]
    return vendor.values_of(fusion, problem.activation, sums, kept)[value]


def _check_statistics(cap: float | None, logits: Tensor, *found: Tensor) -> str | None:
    """They are those of the logits as they were stored."""
    rows = torch.arange(len(logits) - 1, -1, -LATTICE_STEP, device=logits.device)
    is_right = torch.ones((), dtype=torch.bool, device=logits.device)
    for some in rows.split(max(STATISTICS_ELEMENTS // logits.shape[1], 1)):
        for ours, exact in zip(found, vendor.statistics(logits[some].double(), cap), strict=True):
            margin = STATISTICS_TOLERANCE if cap else 0  # whose error does not shrink near zero
            is_right &= ours[some].double().isclose(exact, STATISTICS_TOLERANCE, margin).all()
    return None if is_right else "the rows' statistics differ from the fp64 reference"
