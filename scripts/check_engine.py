"""Checks that an installed engine's own loader reads the files of `tilewright moe`.

    check_engine.py vllm|sglang

It needs no GPU: the kernel is tuned in Triton's interpreter, and the engine is told the card's
name. Installing an engine takes some gigabytes, so CI does not run this.
"""

import importlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tilewright._core.device import named
from tilewright._workloads.moe import files
from tilewright._workloads.moe.engines import Engine, folder_of
from tilewright._workloads.moe.experts import BATCH_SIZES
from tilewright._workloads.moe.model import experts_of

MODEL = {
    "model_type": "mixtral",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
DTYPES = ("bf16", "fp8", "fp8_channel", "fp8_block")
CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200 NVL", "NVIDIA A100-SXM4-80GB")


@contextmanager
def loader_of(engine, card):
    if engine == "vllm":
        module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
        module.get_device_name_as_file_name.cache_clear()
        module.get_moe_configs.cache_clear()
        with patch.object(module.current_platform, "get_device_name", lambda *_: card):
            yield module.try_get_optimal_moe_config
    else:
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as module
        from sglang.srt.runtime_context import get_context

        module.get_moe_configs.cache_clear()
        with (
            patch.object(module, "get_device_name", lambda: card),
            get_context().override_server_args(),
        ):
            yield module.try_get_optimal_moe_config


def check(experts, card, configs):
    """Each config must come back, for both projections."""
    w1 = (experts.count, experts.up_width, experts.hidden)
    w2 = (experts.count, experts.hidden, experts.width)
    options = {"block_shape": experts.block and list(experts.block)}
    if experts.engine == "sglang":
        options |= {"per_channel_quant": experts.dtype == "fp8_channel", "return_down_config": True}
    with loader_of(experts.engine, card) as load:
        for tokens, config in configs.items():
            found = load(w1, w2, 2, "fp8_w8a8" if experts.is_fp8 else None, tokens, **options)
            up = {name: value for name, value in config.items() if name != "down"}
            if experts.engine == "sglang":
                found, (down, _) = found
                assert down == config.get("down", up), (tokens, down)
            assert found == up, (tokens, found, up)
    print(f"ok: {experts}, on {card}")


def check_the_command(experts, scratch, folder):
    (scratch / "config.json").write_text(json.dumps(MODEL))
    line = f"moe {scratch} --engine {experts.engine} --tp 2 --dtype {experts.dtype} -o {folder}"
    done = subprocess.run(
        [sys.executable, "-m", "tilewright", *f"{line} --tokens 2 --max-trials 2 --json".split()],
        env=os.environ | {"TRITON_INTERPRET": "1", "TILEWRIGHT_STORE": str(scratch / "store")},
        stdout=subprocess.PIPE,
        check=True,
    )
    (row,) = json.loads(done.stdout)["batch_sizes"]
    check(experts, row["device"], {2: row["config"]})


def check_a_card(experts, card, folder):
    """No engine has these configs of its own, so they can only have come from the file."""
    engine = Engine(experts.engine, folder_of(experts.engine), replace(named("h100"), name=card))
    configs = {n: engine.own_config(experts, n)[0] | {"GROUP_SIZE_M": 7 * n} for n in BATCH_SIZES}
    if experts.engine == "sglang":
        configs[8] |= {"down": configs[8] | {"USE_TMA": True}}
    files.write([folder / name for name in engine.file_names(experts)], configs, {})
    check(experts, card, configs)


def main(engine):
    with TemporaryDirectory() as name:
        scratch, folder = Path(name), Path(name, "configs")
        os.environ[files.VARIABLES[engine]] = str(folder)
        for dtype in DTYPES:
            experts = experts_of(MODEL, engine, tp=2, dtype=dtype)
            check_the_command(experts, scratch, folder)
            for card in CARDS:
                check_a_card(experts, card, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
