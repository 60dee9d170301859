"""`tilewright moe`. The tests that need an engine find its files in `$ENGINES_FOLDER`."""

import json
import os
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, TESTS, WHERE, edit, run_python

from tilewright import ArgumentError
from tilewright._core.device import named
from tilewright._engines import files, tuning
from tilewright._engines.decisions import server_arguments
from tilewright._engines.engines import MODULES, Engine, folder_of
from tilewright._engines.experts import BATCH_SIZES, Experts
from tilewright._engines.layer import Layer
from tilewright._engines.model import experts_of
from tilewright._engines.routing import assign, route
from tilewright._engines.space import grouped, promising_tiles, tile_of, whole_space
from tilewright._triton.interpreter import install_fixes

ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1}
MIXTRAL = ATTENTION | {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "bfloat16"}
TINY = MIXTRAL | {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
QWEN = ATTENTION | BLOCKS | {"model_type": "qwen3_moe", "hidden_size": 2048}
QWEN |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
DEEPSEEK = BLOCKS | {"model_type": "deepseek_v3", "hidden_size": 7168, "num_hidden_layers": 4}
DEEPSEEK |= {"moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1}
DEEPSEEK |= {"num_experts_per_tok": 8}
FLOATS = {"type": "float", "num_bits": 8}
BY_CHANNEL = {"weights": FLOATS | {"strategy": "channel"}, "input_activations": FLOATS}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": BY_CHANNEL}}
ONLY_ATTENTION = BLOCKS["quantization_config"] | {"modules_to_not_convert": ["block_sparse_moe"]}
ALGORITHMS = {"self_attn.q_proj": "FP8", "block_sparse_moe.experts.0.w2": "W4A16_NVFP4"}
ALGORITHMS |= {"mlp.experts": "W4A16_NVFP4"}
FP4_EXPERTS = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
FP4_EXPERTS["config_groups"] = {"group_0": BY_CHANNEL}
FP4_EXPERTS["quantized_layers"] = {
    f"model.layers.0.{name}": {"quant_algo": algorithm} for name, algorithm in ALGORITHMS.items()
}
GEMMA_4 = {"model_type": "gemma4", "text_config": {"hidden_size": 2816, "num_hidden_layers": 1}}
GEMMA_4["text_config"] |= {"enable_moe_block": True, "moe_intermediate_size": 704}
GEMMA_4["text_config"] |= {"num_experts": 128, "top_k_experts": 8}
DEEPSEEK_V4 = BLOCKS | {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]}
DEEPSEEK_V4 |= {"hidden_size": 4096, "moe_intermediate_size": 2048, "n_routed_experts": 256}
DEEPSEEK_V4 |= {"num_experts_per_tok": 6, "num_attention_heads": 64, "n_shared_experts": 1}
SHARED = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_shared_experts": 1}
GLM = SHARED | {"model_type": "glm4_moe", "n_routed_experts": 160, "num_experts_per_tok": 8}
CONFIG = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
CONFIG |= {"num_warps": 4, "num_stages": 3}
H100 = replace(named("h100"), name="NVIDIA H100 80GB HBM3")
H200 = replace(named("h200"), name="NVIDIA H200")


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, monkeypatch):
    if folder := os.environ.get("ENGINES_FOLDER"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    if not find_spec(request.param):
        pytest.skip(f"needs the files of {request.param}")
    return request.param


def saved(folder, document):
    (folder / "config.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize(
    ("document", "options", "expected"),
    [
        (MIXTRAL, {"tp": 2}, (8, 8, 2, 14336, 7168, "bf16")),
        (MIXTRAL, {"tp": 4, "ep": 4, "dtype": "fp8_w8a8"}, (2, 8, 2, 28672, 14336, "fp8")),
        (MIXTRAL, {"engine": "sglang", "tp": 4, "ep": 2}, (4, 8, 2, 14336, 7168, "bf16")),
        (MIXTRAL | {"quantization_config": COMPRESSED}, {}, (8, 8, 2, 28672, 14336, "fp8_channel")),
        (QWEN, {"dtype": "fp8"}, (128, 128, 8, 1536, 768, "fp8_block")),
        (QWEN, {"ep": 8, "dtype": "bfloat16"}, (16, 128, 8, 1536, 768, "bf16")),
        (DEEPSEEK, {"tp": 8}, (256, 256, 8, 512, 256, "fp8_block")),
        (GEMMA_4, {}, (128, 128, 8, 1408, 704, "bf16")),
        (DEEPSEEK_V4 | {"model_type": "deepseek_ref"}, {}, (256, 256, 6, 4096, 2048, "fp8_block")),
        (
            DEEPSEEK_V4 | {"expert_dtype": "fp4"},
            {"dtype": "bf16"},
            (256, 256, 6, 4096, 2048, "bf16"),
        ),
        (MIXTRAL | {"quantization_config": ONLY_ATTENTION}, {}, (8, 8, 2, 28672, 14336, "bf16")),
    ],
)
def test_a_rank_gets_the_experts_that_the_engine_gives_it(document, options, expected):
    e = experts_of(document, **{"engine": "vllm"} | options)
    assert (e.count, e.total, e.chosen, e.up_width, e.width, e.dtype) == expected
    assert e.hidden == document.get("text_config", document)["hidden_size"] and bool(e.block) == (
        e.dtype == "fp8_block"
    )


@pytest.mark.parametrize(
    ("document", "options", "cause"),
    [
        (MIXTRAL, {"tp": 3}, "--tp 3 does not divide"),
        (MIXTRAL, {"tp": 0}, "must be positive"),
        (MIXTRAL, {"ep": 3}, "--ep 3 does not divide"),
        (MIXTRAL, {"tp": 4, "ep": 2}, "vLLM spreads"),
        (MIXTRAL, {"engine": "sglang", "tp": 2, "ep": 4}, "SGLang needs"),
        (MIXTRAL, {"dtype": "int4"}, "--dtype must be"),
        (MIXTRAL, {"fuses_shared": True}, "--fuse-shared is for"),
        (MIXTRAL | {"quantization_config": {"quant_method": "awq"}}, {}, "quantised by 'awq'"),
        (MIXTRAL | {"model_type": "llama"}, {}, "no mixture of experts"),
        (QWEN, {"engine": "sglang", "tp": 4}, "splits the fp8 blocks"),
        (DEEPSEEK_V4 | {"expert_dtype": "fp4"}, {}, "experts of the type 'fp4'"),
        (MIXTRAL | {"quantization_config": FP4_EXPERTS}, {}, "ModelOpt's 'W4A16_NVFP4'"),
        (MIXTRAL | {"model_type": "unheard_of"}, {}, "not known, as .* no model_type"),
    ],
)
def test_what_no_engine_would_run_is_refused(document, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        experts_of(document, **{"engine": "vllm"} | options)


@pytest.mark.parametrize(("tokens", "block", "local"), [(1, 16, 8), (37, 4, 8), (37, 16, 3)])
def test_each_block_holds_one_experts_tokens(tokens, block, local):
    choices = route(Experts("vllm", local, 8, 2, 64, 64, 32, "bf16"), tokens)
    flat, places, owners = choices.flatten().tolist(), [], []
    for expert in range(local):
        own = [place for place, chosen in enumerate(flat) if chosen == expert]
        places += own + [len(flat)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    found = [part.tolist() for part in assign(choices, block, local, 256)]
    assert found[0] == places + [len(flat)] * (256 - len(places))
    assert found[1][: len(owners)] == owners and found[2] == [len(places)] and owners


def test_the_space_is_the_engines_and_keeps_the_configs_that_they_ship(engine):
    own, experts = Engine(engine, folder_of(engine), H100), experts_of(MIXTRAL, engine, tp=2)
    assert len(whole_space(experts)) == 1920
    for tokens in BATCH_SIZES:
        config, origin = own.own_config(experts, tokens)
        tiles = promising_tiles(experts, tokens, H100.smem_bytes)
        assert origin == "shipped" and tile_of(config) in tiles and len(tiles) < 400
        assert grouped(tile_of(config), config["GROUP_SIZE_M"]) == config


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
@pytest.mark.parametrize(
    ("document", "options", "count", "shared"),
    [
        (DEEPSEEK, {}, 257, 1),
        (DEEPSEEK, {"ep": 8}, 32, 0),
        (DEEPSEEK, {"fuses_shared": False}, 256, 0),
        (DEEPSEEK | {"n_routed_experts": 384}, {}, 384, 0),
        (DEEPSEEK_V4, {}, 256, 0),
        (GLM, {}, 161, 1),
        (GLM | {"model_type": "glm4_moe_lite", "n_routed_experts": 64}, {}, 65, 1),
        (GLM | {"model_type": "glm_moe_dsa", "n_routed_experts": 256}, {}, 257, 1),
        ({"model_type": "qwen3_next", "num_hidden_layers": 1}, {}, 513, 1),
        ({"model_type": "qwen3_next", "num_hidden_layers": 1}, {"ep": 8}, 65, 1),
        ({"model_type": "qwen3_5_moe", "text_config": {"num_hidden_layers": 1}}, {}, 256, 0),
    ],
)
def test_sglang_says_whether_it_fuses_the_shared_expert(engine, document, options, count, shared):
    experts = experts_of(document, engine, tp=8, **options)
    assert (experts.count, experts.shared) == (count, shared)
    if shared:
        assert (route(experts, 5) == count - 1).any(1).all()


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_where_sglang_cannot_be_asked_the_user_is(engine):
    document = DEEPSEEK | {"architectures": ["UnheardOfForCausalLM"]}
    with pytest.raises(ArgumentError, match=r"cannot be asked .* --fuse-shared"):
        experts_of(document, engine)
    assert experts_of(document, engine, fuses_shared=True).count == 257


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
@pytest.mark.parametrize(("tp", "block"), [(4, 128), (8, 64), (16, 32)])
def test_vllm_refines_blocks_that_a_rank_would_split(engine, tp, block):
    experts = experts_of(QWEN | {"moe_intermediate_size": 1536}, engine, tp=tp)
    name = Engine(engine, folder_of(engine), H100).file_names(experts)[0]
    assert f"N={1536 // tp}," in name and name.endswith(f"block_shape=[{block},{block}].json")
    assert max(config["BLOCK_SIZE_K"] for config in whole_space(experts)) == block


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
@pytest.mark.parametrize(
    ("options", "is_default"),
    [
        ({}, True),
        ({"ep": 8}, False),
        *(({"dtype": dtype}, False) for dtype in ("bf16", "fp8_channel")),
    ],
)
def test_vllm_says_whether_it_runs_this_kernel_by_default(engine, options, is_default):
    arguments = server_arguments(folder_of(engine), H200, experts_of(QWEN, engine, **options))
    assert "vllm" not in sys.modules
    assert arguments == ([] if is_default else ["--moe-backend", "triton"])


def test_a_shipped_file_for_the_down_projection_cannot_overrule_the_pick(engine, tmp_path):
    own, experts = Engine(engine, folder_of(engine), H200), experts_of(DEEPSEEK, engine, tp=8)
    assert own.own_config(experts, 1024)[0]["down"]["USE_TMA"] and own.ships_down_file(experts)
    paths = [tmp_path / name for name in own.file_names(experts)]
    assert files.write(paths, {1024: CONFIG}, {}, own.ships_down_file(experts)) == paths
    assert paths[1].name in {path.name for path in folder_of(engine).rglob("*_down.json")}
    assert json.loads(paths[1].read_text()) == {"1024": CONFIG}


@pytest.mark.gpu
def test_the_down_projection_on_sorted_rows_agrees_with_the_reference(engine):
    """Both engines can hand the rows from one projection to the next in their sorted order."""
    experts = Experts(engine, 8, 8, 2, 4096, 256, 128, "fp8_block", (128, 128))
    layer = Layer(Engine(engine, folder_of(engine), DEVICE), experts, 64, WHERE)
    config, expected = CONFIG | {"down": CONFIG | {"USE_TMA": True}}, layer.reference()
    layer(config)
    middle, _ = layer._in_sorted_order(len(places := layer._assignments[16].sorted_token_ids))
    is_real = places < 128
    first = expected[0].flatten(0, 1)[places[is_real]]
    torch.testing.assert_close(middle.flatten(1)[is_real], first, rtol=0.02, atol=0.02)
    (inner,) = (inner for _, inner in layer._sorted.values())
    plain = layer._inputs[1]
    inner.values.view(torch.uint8)[is_real] = plain.values.view(torch.uint8)[places[is_real]]
    inner.scales[is_real] = plain.scales[places[is_real]]
    torch.testing.assert_close(layer(config)[1], expected[1], rtol=0.02, atol=0.02)


def test_the_files_are_named_as_the_engine_names_its_own(engine):
    experts = experts_of(DEEPSEEK, engine, tp=8)
    name = Path(Engine(engine, folder_of(engine), H200).file_names(experts)[0]).name
    assert name in {path.name for path in folder_of(engine).rglob("E=*.json")}


@pytest.mark.parametrize(
    ("dtype", "count", "tokens"),
    [("bf16", 8, 1), ("fp16", 8, 3), ("fp8", 2, 5), ("fp8_channel", 8, 2), ("fp8_block", 8, 2)],
)
def test_the_engines_kernel_agrees_with_the_reference(engine, dtype, count, tokens):
    install_fixes()
    block = (128, 128) if dtype == "fp8_block" else None
    experts = Experts(engine, count, 8, 2, 256, 256, 128, dtype, block)
    layer = Layer(Engine(engine, folder_of(engine), DEVICE), experts, tokens, WHERE)
    for found, expected in zip(layer(CONFIG), layer.reference(), strict=True):
        assert expected.abs().max() > 0.1
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


def test_the_command_resumes_and_writes_what_the_engine_loads(
    engine, command, tmp_path, monkeypatch
):
    out = tmp_path / "tuned"
    line = f"moe {saved(tmp_path, TINY)} --engine {engine} -o {out} --tokens 2,1 --max-trials 2"
    stock = tuning.Layer

    def interrupted(engine, experts, tokens, where):
        if tokens == 2:
            raise KeyboardInterrupt
        return stock(engine, experts, tokens, where)

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "Layer", interrupted)
        assert command(line)[0] != 0
    report = json.loads(command(f"{line} --json")[1])
    rows = report["batch_sizes"]
    assert [(row["tokens"], row["source"]) for row in rows] == [(1, "stored"), (2, "measured")]
    assert all(row["time_us"] <= 1.002 * row["engine_us"] for row in rows)
    (file,) = out.rglob("E=4,N=64,*.json")
    configs = json.loads(file.read_text())
    assert report["files"] == [str(file)] and file.name.startswith("E=4,N=64,device_name=")
    assert list(configs) == list(map(str, BATCH_SIZES))
    assert all(configs[str(row["tokens"])] == row["config"] for row in rows)
    assert all(list(config) == list(CONFIG) for config in configs.values())
    status, table, _ = command(line)
    assert status == 0 and f"export {files.VARIABLES[engine]}={out}" in table and "default" in table
    assert ("--moe-backend triton" in table) == (engine == "vllm") == bool(report["arguments"])
    # SGLang looks nowhere else, so it must find its own files there too.
    shipped = {path.name: path for path in folder_of(engine).rglob("triton_3_4_0/E=*.json")}
    copies = {path.name: path for path in out.glob("configs/triton_3_4_0/*.json")}
    assert copies.keys() == shipped.keys() and bool(shipped) == (engine == "sglang")
    assert all(copies[name].read_text() == shipped[name].read_text() for name in shipped)


@pytest.mark.alone
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_it_tunes_over_ray(engine, tmp_path, store):
    pytest.importorskip("ray")
    line = f"moe {saved(tmp_path, TINY)} --ray --engine sglang -o {tmp_path} --tokens 1,2 --json"
    done = run_python("-m", "tilewright", *line.split(), "--max-trials", "1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [row["tokens"] for row in report["batch_sizes"]] == [1, 2]
    assert Path(report["files"][0]).exists() and len([*store.rglob("*.json")]) == 6


def test_the_kernels_compile_for_hopper_and_only_their_outputs_are_saved(engine, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
sys.path[:0] = {[str(TESTS), str(Path(__file__).parent)]}
import compile_only
from test_moe import *
from tilewright._autotune.builds import Builder
from tilewright._autotune.function.calls import Calls
from tilewright._tuner.memory import Memory

experts = Experts({engine!r}, 8, 8, 2, 256, 512, 256, "fp8_block", (128, 128))
layer = Layer(Engine({engine!r}, folder_of({engine!r}), H100), experts, 16, WHERE)
layer(config := CONFIG | {{"USE_TMA": True}})  # which allocates what TMA needs
with Memory(WHERE, "layer") as memory:
    calls = Calls(memory, [], Builder())
    written = [o.tensor for o in memory.run(lambda _: calls.run(lambda: layer(config))).outputs]
print([tensor.shape[-1] for tensor in written], {{tensor.dtype for tensor in written}})
""")
    done = run_python(str(tmp_path / "script.py"), TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert done.stdout == "[512, 256] {torch.bfloat16}\n", done.stderr


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def fused_moe_kernel(", "def moe_kernel(", "it has no fused_moe_kernel"),
        (
            "def invoke_fused_moe_triton_kernel(",
            "def invoke_fused_moe_triton_kernel(novel,",
            "missing 1 required positional argument: 'novel'",
        ),
    ],
)
def test_an_unknown_version_gets_one_line(engine, old, new, cause, command, tmp_path, monkeypatch):
    file = Path(*MODULES[engine][0].split(".")).with_suffix(".py")
    (copy := tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / engine / "__init__.py").write_text("raise SystemExit('it is never imported')")
    edit(shutil.copy(folder_of(engine).parent / file, copy), old, new)
    monkeypatch.syspath_prepend(tmp_path)
    line = f"moe {saved(tmp_path, TINY)} --engine vllm -o {tmp_path} --max-trials 1"
    status, _, error = command(line)
    assert status == 2 and "is not one that tilewright knows" in error and cause in error
    assert error.count("\n") == 1


@pytest.mark.skipif(bool(find_spec("vllm")), reason="needs vLLM to be missing")
def test_a_missing_engine_gets_one_line(command, tmp_path):
    status, _, error = command(f"moe {saved(tmp_path, TINY)} --engine vllm -o {tmp_path}/out")
    assert (status, error.count("\n")) == (2, 1) and "vLLM is not installed" in error
    assert "--engine must be vllm or sglang" in command("moe x --engine tgi -o y")[2]


def test_a_file_keeps_the_batch_sizes_that_were_not_tuned(tmp_path):
    paths = [tmp_path / "up.json", tmp_path / "down.json"]
    own = dict.fromkeys((1, 2, 4), CONFIG)
    wide, tma = CONFIG | {"BLOCK_SIZE_N": 256}, CONFIG | {"USE_TMA": True}
    assert files.write(paths, {1: wide}, own) == paths[:1]
    assert files.write(paths, {2: CONFIG | {"down": tma}}, own) == paths
    files.write(paths, {8: wide}, own)
    ups, downs = (json.loads(path.read_text()) for path in paths)
    assert ups == {"1": wide, "2": CONFIG, "4": CONFIG, "8": wide} and downs == ups | {"2": tma}
    paths[0].write_text("{")
    with pytest.raises(ArgumentError, match="is not a file of configs"):
        files.write(paths, {1: CONFIG}, own)
    assert paths[0].read_text() == "{"
