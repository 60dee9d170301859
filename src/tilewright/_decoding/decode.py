"""`decode` takes a request of `generate`, or hands it back to transformers' own loop."""

import logging
import threading
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from tilewright._core import ledger
from tilewright._core.errors import NotTunedError
from tilewright._core.log import warn_once
from tilewright._core.patches import GENERATION
from tilewright._decoding import internals
from tilewright._decoding.loop import Loop
from tilewright._decoding.request import (
    NotUnderstoodError,
    Request,
    check_model,
    check_options,
    require,
)
from tilewright._decoding.sampler import Sampler
from tilewright._decoding.stepper import Steppers

logger = logging.getLogger("tilewright")


@dataclass
class _Kept:
    """What outlives a model's requests."""

    steppers: Steppers = field(default_factory=Steppers)
    turn: Any = field(default_factory=threading.RLock)
    failure: str = ""  # of a compilation, which is too slow to try for every request


_kept: WeakKeyDictionary[Any, _Kept] = WeakKeyDictionary()


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Generate with the step, the sampling and the stopping test in one replayed CUDA graph.

    Use it as `model.generate(**inputs, custom_generate=tilewright.decode)`. The arguments and the
    results are transformers' own. What it does not understand runs in transformers' loop, and one
    line says why.
    """
    withheld, config = internals.withheld_arguments(model), generation_config
    kept = _kept.setdefault(model, _Kept())
    on_its_gpu = torch.cuda.device(model.device if model.device.type == "cuda" else -1)
    with kept.turn, on_its_gpu:
        try:
            with GENERATION.guard():
                internals.check()
            require(not GENERATION.fault, "this release of transformers is not understood")
            check_options(config, withheld)
            check_model(model)
            request = Request(model, input_ids, stopping_criteria, config, model_kwargs)
            sampler = Sampler(logits_processor, config.do_sample, input_ids)
            loop = _prepared(model, kept, request, sampler, input_ids)
        except NotUnderstoodError as refusal:
            _say_why(str(refusal))
        else:
            logits = internals.prefill(model, input_ids, config, model_kwargs)
            sequences = loop.run(logits, withheld.streamer)
            if withheld.streamer is not None:
                withheld.streamer.end()
            return _output(sequences, request) if config.return_dict_in_generate else sequences
    rules = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
    return internals.run_own_loop(
        model, input_ids, withheld, generation_config=config, **rules, **model_kwargs
    )


def _prepared(model: Any, kept: _Kept, request: Request, sampler: Sampler, prompts: Tensor) -> Loop:
    require(not kept.failure, kept.failure)
    try:
        return Loop(model, kept.steppers, request, sampler, prompts)
    except (NotUnderstoodError, NotTunedError):
        raise
    except torch.OutOfMemoryError:
        kept.steppers = Steppers()
        raise NotUnderstoodError("the GPU has no room for a static cache") from None
    except Exception as error:
        logger.debug("a decoding step cannot be captured", exc_info=True)
        cause = str(error).strip().partition("\n")[0][:200]
        kept.failure = f"a step of {type(model).__name__} cannot be one graph ({cause})"
        raise NotUnderstoodError(kept.failure) from None


def _output(sequences: Tensor, request: Request) -> Any:
    names = {each.name for each in fields(GenerateDecoderOnlyOutput)}
    name = next(name for name in internals.CACHE_NAMES if name in names)
    return GenerateDecoderOnlyOutput(sequences=sequences, **{name: request.cache})


def _say_why(reason: str) -> None:
    ledger.note(ledger.LEFT, f"a request of generate, as {reason}")
    if not GENERATION.fault:  # which has had its line
        warn_once(f"decode leaves this request to transformers' own loop, as {reason}")
