"""`best_layout` finds the memory format that suits one layer."""

from dataclasses import replace

import torch

from tilewright._gpu.probe import probe
from tilewright._tuner.buckets import recall, start_early
from tilewright.ops._conv.call import ConvCall
from tilewright.ops._conv.problem import Conv, Images
from tilewright.ops._conv.task import ConvTask
from tilewright.ops._framework.inspection import checked, rewritten

FORMATS = {False: torch.contiguous_format, True: torch.channels_last}


def best_layout(given: ConvCall) -> torch.memory_format:
    call = checked(given)
    where = call.values[0].device
    device = probe(where)
    if device is None or not call.has_kernels or call.is_trivial:
        return FORMATS[given.channels_last]
    conv = rewritten(call).task(device).problem
    # The two are compared, so each needs a time even if it has only one candidate.
    tasks = {is_last: ConvTask(_laid_out(conv, is_last), device) for is_last in FORMATS}
    for task in tasks.values():
        task.times_sole_candidate = True
        start_early(task)
    times_us = {is_last: recall(task, where).time_us for is_last, task in tasks.items()}
    return FORMATS[min(times_us, key=times_us.__getitem__)]


def _laid_out(conv: Conv, channels_last: bool) -> Conv:
    x, weight, out = (
        Images.dense(o.dtype, o.shape, channels_last) for o in (conv.x, conv.weight, conv.out)
    )
    return replace(conv, x=x, weight=weight, out=out, channels_last=channels_last)
