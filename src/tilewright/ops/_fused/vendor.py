"""These are the unfused forms of a fused product. Each takes the values of `plan.py`'s slots."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._tuner.task import Route
from tilewright.ops._fused.fusions import Fusion, Options
from tilewright.ops._fused.plan import EPS, FIRST_OUT, PassPlanner
from tilewright.ops._fused.problem import BIASES, HEAD_NORMS, INPUTS, WEIGHTS, Fused
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.vendor import apply_epilogue

# What a compiler would make of it: cuBLAS, and one pass of ours for all that comes before or after.
UNFUSED = Candidate("torch", "unfused")
EAGER = Candidate("torch", "eager")


def plain(fusion: Fusion, options: Options, *given: Any) -> Any:
    named = by_name(given, options)
    x = given[0] if named["norm"] is None else normalised(given[0], named["norm"], given[EPS])
    pairs = ((named[weight], named[bias]) for weight, bias in zip(WEIGHTS, BIASES, strict=True))
    sums = [functional.linear(x, weight, bias) for weight, bias in pairs if weight is not None]
    for index, name in enumerate(HEAD_NORMS if fusion.rotates else ()):
        tables = named["cos"], named["sin"]
        sums[index] = rotated(sums[index], *tables, named[name], given[EPS], options)
    values = values_of(fusion, options.activation, sums, (named["gate"], named["up"]))
    if options.gate_half is not None:
        values[-2:] = [torch.cat(values[:-3:-1] if options.gate_half else values[-2:], -1)]
    if fusion.has_statistics:
        values += statistics(sums[0].float(), options.cap)
    return values[0] if len(values) == 1 else tuple(values)


def by_name(given: Any, options: Options) -> dict[str, Any]:
    """Name the inputs. A norm's weight becomes all that it multiplies by."""
    named = dict(zip(INPUTS, given, strict=False))
    for name in ("norm", *HEAD_NORMS) if options.norm_adds_one else ():
        if named[name] is not None:
            named[name] = named[name].to(torch.promote_types(named[name].dtype, torch.float32)) + 1
    return named


def normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return functional.rms_norm(wide, x.shape[-1:], weight.to(wide.dtype), eps).to(x.dtype)


def rotated(
    sums: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, options: Options
) -> Tensor:
    sizes = [cos.shape[-1], options.unrotated]
    heads = sums.unflatten(-1, (-1, sum(sizes)))
    own, rest = (heads if norm is None else normalised(heads, norm, eps)).split(sizes, -1)
    if options.interleaved:
        crossed = torch.stack([-own[..., 1::2], own[..., ::2]], -1).flatten(-2)
    else:
        low, high = own.chunk(2, -1)
        crossed = torch.cat([-high, low], -1)
    turned = own * cos[..., None, :] + crossed * sin[..., None, :]
    return (torch.cat([turned, rest], -1) if options.unrotated else turned).flatten(-2)


def values_of(fusion: Fusion, activation: str | None, sums: list[Tensor], kept: Any) -> list[Any]:
    found = activation_named(activation)
    sloped = partial(found.slope.pytorch, torch) if found and found.slope else lambda grad, _: grad
    act = partial(apply_epilogue, activation=activation)
    derived = fusion.pytorch(act, sloped, *sums, *(kept if fusion.reads_kept else ()))
    return [*derived, *(sums if fusion.keeps_sums else ())]


def statistics(logits: Tensor, cap: float | None) -> list[Tensor]:
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    largest = logits.amax(-1, keepdim=True)
    return [largest, (logits - largest).exp().sum(-1, keepdim=True)]


def unfused(problem: Fused, device: Device, where: torch.device) -> Route:
    planner, fusion = PassPlanner(problem, device), problem.fusion
    before, after = (program.load(p, device, where) for p in (planner.before(), planner.after()))
    (_, m, k), widths = problem.a.shape, problem.widths
    shapes = [(halves, n) for halves, _, n in (out.shape for out in problem.outputs)]

    def run(*given: Any) -> Any:
        x, values = given[0], list(given)
        outs = [x.new_empty(*x.shape[:-1], halves * n) for halves, n in shapes]
        outs += [x.new_empty(m, 1, dtype=torch.float32) for _ in range(2 * fusion.has_statistics)]
        values[FIRST_OUT : FIRST_OUT + len(outs)] = outs
        values.append(x.new_empty(m, k) if problem.norm else x.view(m, k))
        before(values)
        if fusion.keeps_sums:
            places = problem.places[fusion.derived :]
            sums = [outs[index].view(m, *shapes[index])[:, half] for index, half in places]
        else:
            sums = [x.new_empty(m, n) for n in widths]
        for out, weight, bias in zip(sums, given[1:4], given[4:7], strict=False):
            if bias is None:
                torch.mm(values[-1], weight.T, out=out)
            else:
                torch.addmm(bias, values[-1], weight.T, out=out)
        after(values + sums)
        return outs[0] if len(outs) == 1 else tuple(outs)

    return run
