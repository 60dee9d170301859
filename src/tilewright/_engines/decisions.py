"""Asks an engine's own code what it will do with a model's experts, under its default settings."""

import ast
import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._engines.excerpt import MISREAD, Excerpt, MissingError, Module
from tilewright._engines.experts import Experts
from tilewright._engines.stand_ins import Off, stand_ins

ORACLES = "vllm.model_executor.layers.fused_moe.oracle"
TRITON_BACKEND = ["--moe-backend", "triton"]

SGLANG_UTILS = "sglang.srt.layers.moe.utils"
ABOUT_FUSION = re.compile(r"shared_expert")
DECIDES_FUSION = re.compile(r"shared_experts?_fusion|fused_shared_experts")
GATE, METHOD = "shared_experts_fusion_disable_reason", "determine_num_fused_shared_experts"
# Each of these gives an object of settings, all of which are off.
SETTINGS = ["get_flags", "get_moe_a2a_backend", "get_moe_runner_backend", "get_server_args"]
ANSWERED_NO = ["is_cpu", "is_musa", "is_npu", "is_sbo_enabled", "is_tbo_enabled", "use_aiter"]
ANSWERED_NO += ["is_shared_experts_fusion_disabled", "log_info_on_rank0", "uses_cutedsl_ar_fusion"]


def refined_block(
    folder: Path, block: tuple[int, int], width: int, hidden: int, tp: int, device: Device
) -> tuple[int, int] | None:
    """The smaller blocks into which vLLM splits fp8 scales that a rank's width would cut."""
    layer = SimpleNamespace(intermediate_size_per_partition=width, hidden_dim=hidden, tp_size=tp)
    with suppress(*MISREAD, KeyError):  # an older release has no such step
        oracle = Excerpt(folder, stand_ins(device)).module(f"{ORACLES}.fp8")
        if refined := oracle["refine_fp8_moe_block_shape"](layer, list(block)):
            return refined[0], refined[1]
    return None


@cache  # each batch size asks, and the answer takes parsing several files
def server_arguments(folder: Path, device: Device, experts: Experts) -> list[str]:
    """The options that make sure that the engine runs the kernel that we tune."""
    options = folder / "engine" / "arg_utils.py"
    if experts.engine != "vllm" or not options.exists():
        return []
    if TRITON_BACKEND[0] not in options.read_text():  # an older release, whose default it is
        return []
    with suppress(*MISREAD, KeyError):
        if _preferred_backend(folder, device, experts) == "TRITON":
            return []
    return TRITON_BACKEND


def fused_shared_experts(
    folder: Path, device: Device, config: Mapping[str, Any], quantisation: Any, tp: int, ep: int
) -> int:
    """How many shared experts SGLang runs as routed ones. Raises MISREAD if it cannot be asked.

    `quantisation` stands for SGLang's own object, and is None for a 16-bit model.
    """
    architecture, hf_config = config["architectures"][0], _as_attributes(config)
    file = _file_of_class(folder / "srt" / "models", architecture)
    overrides = (f.read_text() for f in folder.glob("srt/arg_groups/model_overrides/*.py"))
    if any(f'"{architecture}"' in text and DECIDES_FUSION.search(text) for text in overrides):
        raise MissingError("its server's arguments decide for this model")
    outline = _Outline(folder, _sglang_surroundings(device, tp, ep))
    module = outline.module(".".join(["sglang", *file.relative_to(folder).with_suffix("").parts]))
    kind = module[architecture]
    for statement in module.body:  # some classes are given their hooks after their definition
        if isinstance(statement, ast.For) and GATE in ast.unparse(statement):
            module.run(statement)
    utils = outline.module(SGLANG_UTILS)
    if "resolve_shared_experts_config" in utils.statements:
        layout = utils["resolve_shared_experts_config"](kind, hf_config, quantisation)
        return int(layout.num_fused_shared_experts)
    # Releases before 1.0 decide in a method of the model, or in its layers.
    if hasattr(kind, GATE) and getattr(kind, GATE)(hf_config, quantisation):
        return 0
    if hasattr(kind, METHOD):
        model = kind()
        model.config, model.quant_config = hf_config, quantisation
        model.num_fused_shared_experts = 0
        getattr(model, METHOD)()
        return int(model.num_fused_shared_experts)
    if DECIDES_FUSION.search(file.read_text()):
        raise MissingError("this release decides while it builds the layers")
    return 0


def _preferred_backend(folder: Path, device: Device, experts: Experts) -> str:
    keys = {"kFp8Static128BlockSym": "blocks", "kFp8Dynamic128Sym": "blocks"}
    others = {"MoEActivation": Off(), "prioritize_humming": list}  # which reorders only later ones
    excerpt = Excerpt(folder, stand_ins(device) | keys | others)
    ranks = (experts.total - experts.shared) // (experts.count - experts.shared)
    parallel = SimpleNamespace(ep_size=ranks, dp_size=1, use_deepep_v2_kernels=False)
    layer = SimpleNamespace(moe_parallel_config=parallel, activation=None)
    if not experts.is_fp8:
        order = excerpt.module(f"{ORACLES}.unquantized")["_get_priority_backends"](layer)
    else:
        key = "blocks" if experts.block == (128, 128) else "other"
        order = excerpt.module(f"{ORACLES}.fp8")["_get_priority_backends"](layer, key, key)
    return str(order[0].name)


class _Outline(Excerpt):
    """An excerpt whose classes keep only their members about shared experts."""

    def class_statement(self, module: Module, statement: ast.ClassDef) -> ast.ClassDef:
        outline = copy.copy(statement)
        outline.decorator_list, outline.keywords, outline.body = [], [], []
        outline.bases = [base for base in statement.bases if _is_engines(module, base)]
        for member in statement.body:
            if isinstance(member, ast.FunctionDef) and ABOUT_FUSION.search(member.name):
                outline.body.append(member)
            elif isinstance(member, ast.Assign) and ABOUT_FUSION.search(
                ast.unparse(member.targets[0])
            ):
                module.define_all_in(member.value)
                outline.body.append(member)
        outline.body.append(ast.copy_location(ast.Pass(), statement))
        return outline


def _is_engines(module: Module, base: ast.expr) -> bool:
    """Whether a base class is one of the engine's own, and so may hold a hook."""
    if not isinstance(base, ast.Name) or base.id not in module.statements:
        return False
    statement = module.statements[base.id]
    if isinstance(statement, ast.ImportFrom):
        return bool(statement.level) or str(statement.module).startswith("sglang.")
    return isinstance(statement, ast.ClassDef)


def _file_of_class(models: Path, name: str) -> Path:
    definition = re.compile(rf"^class {re.escape(name)}\b".encode(), re.MULTILINE)
    for file in sorted(models.rglob("*.py")):
        if definition.search(file.read_bytes()):
            return file
    raise MissingError(f"it has no model {name[:60]}")


def _sglang_surroundings(device: Device, tp: int, ep: int) -> dict[str, Any]:
    capability = divmod(device.capability, 10)
    cuda = SimpleNamespace(get_device_capability=lambda *_: capability)
    parallel = SimpleNamespace(tp_size=tp, moe_ep_size=ep, moe_tp_size=tp // ep, moe_dp_size=1)
    return {
        **stand_ins(device),
        **dict.fromkeys(SETTINGS, Off),
        **dict.fromkeys(ANSWERED_NO, Off()),
        "SharedExpertsConfig": SimpleNamespace,
        "get_moe_expert_parallel_world_size": lambda: ep,
        "get_parallel": lambda: parallel,
        "torch": SimpleNamespace(**vars(torch) | {"cuda": cuda}),
    }


def _as_attributes(config: Mapping[str, Any]) -> SimpleNamespace:
    inner = {n: _as_attributes(v) for n, v in config.items() if n == "text_config" and v}
    return SimpleNamespace(**{"encoder_only": False, "language_only": False, **config, **inner})
