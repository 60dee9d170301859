"""One edit to a checkpoint gives the reference's logits or our refusal, and nothing else.

`CHECKPOINT_EDITS=all` tries every edit, in place of a seeded sample.
"""

import copy
import os
import random

import pytest
import torch
from checkpoints import FOLDER, NAMES, contents, error_of, loaded, saved, tolerance
from helpers import WHERE

from tilewright import ArgumentError

pytestmark = pytest.mark.private_api

SAMPLE = 40  # edits of each checkpoint
TYPES = [torch.float16, torch.float32, torch.int32, torch.int64, torch.int8, torch.uint8]
TYPES += [torch.float8_e4m3fn, torch.float8_e5m2]
ROLES = ["weight", "bias", "qweight", "qzeros", "scales", "scale", "g_idx", "weight_packed"]
ROLES += ["weight_scale", "weight_scale_inv", "weight_scale_2", "weight_zero_point", "weight_g_idx"]
ROLES += ["input_scale", "input_zero_point", "output_scale", "lora_A.weight"]
NEW_FIELDS = {"weight_scale_semantics": "inverse", "rotation": "hadamard", "expert_dtype": "fp4"}
NEW_FIELDS |= {"kv_cache_scheme": {"num_bits": 8}, "novel": True}
# With one of these dropped, a config describes another model, which has logits of its own.
OF_THE_MODEL = {"rms_norm_eps", "rope_parameters", "rope_theta", "norm_topk_prob", "hidden_act"}


def tensor_edits(tensors):
    """Each is a description, and the tensors to set, where None drops one."""
    for key, tensor in tensors.items():
        layer, _, role = key.rpartition(".")
        yield f"drop {key}", {key: None}
        others = [f"{layer}.{other}" for other in ROLES if f"{layer}.{other}" not in tensors]
        for other in [*others, f"{layer}x.{role}", key.replace(".0.", ".7."), f"spare.{key}"]:
            if other != key:
                yield f"rename {key} to {other}", {key: None, other: tensor}
                yield f"add {other} like {key}", {other: tensor}
        for dtype in TYPES:
            if dtype is not tensor.dtype:
                yield f"retype {key} to {dtype}", {key: tensor.to(dtype)}


def field_edits(fields, path=()):
    """Each is a description, the path of an object, and the fields to set in it."""
    for name, value in NEW_FIELDS.items():
        yield f"add {name} to {path}", path, {name: value}
    for name, value in fields.items():
        if name in OF_THE_MODEL or name == "meta":
            continue
        yield f"drop {name} from {path}", path, {name: ...}
        yield f"rename {name} in {path}", path, {name: ..., f"{name}_2": value}
        others = [str(value), [value], {"value": value}]
        others += [float(value)] if isinstance(value, int) else []
        for other in others:
            if type(other) is not type(value):
                yield f"retype {name} in {path} to {other!r:.40}", path, {name: other}
        if isinstance(value, dict):
            yield from field_edits(value, (*path, name))


def edited_checkpoints(name):
    config, tensors = contents(FOLDER / name)
    of_tensors, of_fields = list(tensor_edits(tensors)), list(field_edits(config))
    if os.environ.get("CHECKPOINT_EDITS") != "all":
        draw = random.Random(name).sample
        of_tensors, of_fields = draw(of_tensors, SAMPLE // 2), draw(of_fields, SAMPLE // 2)
    for description, changes in of_tensors:
        yield description, config, {k: t for k, t in (tensors | changes).items() if t is not None}
    for description, path, changes in of_fields:
        fields = whole = copy.deepcopy(config)
        for step in path:
            fields = fields[step]
        fields.update(changes)
        for dropped in [field for field, value in changes.items() if value is ...]:
            del fields[dropped]
        yield description, whole, tensors


@pytest.mark.parametrize("name", NAMES)
def test_an_edit_gives_the_references_logits_or_a_refusal(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    if WHERE.type == "cpu":
        monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    faults, outcomes = [], set()
    for description, config, tensors in edited_checkpoints(name):
        try:
            model = loaded(name, saved(tmp_path, config, tensors))
        except ArgumentError:
            outcomes.add("refused")
            continue
        except Exception as error:
            faults.append(f"{description}: {error!r:.200}")
            continue
        outcomes.add("loaded")
        # A narrower type rounds the tensor, and that may flip the rounding of an activation.
        is_rounded = description.startswith("retype") and description.endswith("torch.float16")
        if not (error := error_of(model, name)) < max(tolerance(name), 0.06 * is_rounded):
            faults.append(f"{description}: {error:.2%} off")
    assert not faults, "\n".join(faults)
    assert outcomes == {"refused", "loaded"}
