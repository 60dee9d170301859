"""The files that `tilewright tune` takes."""

import json
import sys

import pytest
import torch
from every_config import Forced
from helpers import FIXTURES

from tilewright import ArgumentError, ops
from tilewright._cases.options import Options
from tilewright._core.device import DEVICES
from tilewright._workloads import files

CLEAN = "M,N,K,op,dtype\n16,4096,512,mm,bf16\n1000,64,32,linear,fp16\n"
LLAMA = json.loads((FIXTURES / "llama-3-8b-config.json").read_text())


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = json.dumps(content, indent=2) if isinstance(content, dict) else content
        (path := tmp_path / "workload").write_bytes(getattr(content, "encode", lambda: content)())
        return files.read(path, Options(**options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " , ").replace("\n", "\r"),
        CLEAN.replace(",", "  "),
        CLEAN.replace("4096", "4.096E+03").replace("1000", "1.00000e3") + "# a remark",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper().replace("BF16", "torch.bfloat16").replace("FP16", "Float16"),
        CLEAN.replace("\n", "\n,,,,\n\n") + CLEAN,
        "Shapes (M, N, K) of our café, 2026\nM, N, K\nsep=,\n\n".encode("cp1252") + CLEAN.encode(),
        ',dtype,"k",notes,N,Op,m\n0,,512.0,"a,\nb",4096,,16\n1,half,32,,64,linear,1000',
        '{"M": 16, "N": 4096, "K": 512}\n\n'
        '{"m":"1000","n":64,"k":32.0,"op":"linear","dtype":"fp16"}',
    ],
)
def test_a_list_as_people_save_it(read, content):
    found = [(case.op, case.sizes, case.dtype) for case in read(content)]
    assert found == [("mm", (16, 4096, 512), "bf16"), ("linear", (1000, 64, 32), "fp16")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("title\nM,N,K\n\n8,8,8\n8,big,8", "row 5: N must .* 'big'"),
        ("M;N;K\n8;4.000;8", "row 2: N must .* '4.000'"),
        ('M,N,K\n8,"4,096",8', "row 2: N must .* '4,096'"),
        ("M,N,K\n8,4,096,8", "row 2 has more cells"),
        ("M,N,K\n8,8,4.1E+03", "row 2: K"),
        ("M,N,K\n0,8,8", "row 2: M"),
        ("M,N,K\n#REF!,8,8", "row 2: M"),
        ("M,N,K\n1.05E+01,8,8", "row 2: M"),
        ("M,N,K\n8,8", "row 2: K is missing"),
        ("M,N,K\nbig,small,none\n8,8,8", "row 2: M"),
        ("M,N,K,m\n8,8,8,9", "row 1 has two columns named m"),
        ("M,N,K,dtype\n8,8,8,int3", "row 2: dtype .* 'int3'"),
        ("M,N,K,op\n8,8,8,bmm", "row 2: .* batch"),
        ('{"M":8,"N":8,"K":8}\n{"M":true,"N":8,"K":8}', "row 2: M"),
        ('{"M":8,"N":8,"K":8}\n{"M":8,\n', "row [23] is not JSON"),
        ('{"M":8,"N":8,"K":8,"k":9}', "row 1: .* twice"),
        ('{"tilewright_workload":2}', "row 1: it has format 2"),
        ('{"tilewright_workload":1,"op":"matmul","problem":{}}', "row 1"),
        ("rows,columns\n8,8", "columns M, N and K"),
        ("M,N,K\n", "holds no problems"),
        (LLAMA | {"hidden_size": "wide"}, "hidden_size must be"),
        ({"model_type": "unheard_of"}, "gives no hidden_size, and .* knows no model_type"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is over the limit"),
    ],
)
def test_what_is_wrong_is_named(read, content, cause):
    with pytest.raises(ArgumentError, match=cause):
        read(content)


def test_a_huge_file_is_refused_at_once(command, tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(2**40)
    status, _, error = command(f"tune {file.name}")
    assert status == 2 and "32 MiB" in error


def test_a_problem_too_large_for_the_card_is_reported_and_skipped(command, tmp_path):
    (path := tmp_path / "shapes.csv").write_text("M,N,K\n900000,900000,64\n64,64,64\n")
    status, out, _ = command(f"tune {path} --device a100 --json")
    huge, small = json.loads(out)["problems"]
    assert status == 0 and (huge["source"], small["source"]) == ("skipped", "predicted")
    assert "too large" in huge["note"] and "80.0 GiB" in huge["note"]


def weights(items):
    return {item.label: (item.problem().n, item.problem().k) for item in items}


@pytest.mark.parametrize("kind", ["llama", "unheard_of"])
def test_a_dense_model(read, kind, caplog):
    items = read(LLAMA | {"model_type": kind}, tokens="1, 300", tensor_parallel=2)
    assert [item.sizes[0] for item in items] == [1] * 5 + [300] * 5
    assert weights(items) == {
        "qkv": (3072, 4096),
        "out": (4096, 2048),
        "up": (14336, 4096),
        "down": (4096, 7168),
        "head": (64128, 4096),
    }
    assert ("a guess" in caplog.text) == (kind != "llama")
    apart = weights(read({"text_config": LLAMA}, tensor_parallel=16, is_fused=False))
    assert (apart["q"], apart["k, v"], apart["up"]) == ((256, 4096), (128, 4096), (896, 4096))
    for options, cause in (({"tensor_parallel": 3}, "does not divide"), ({"tokens": "0"}, "'0'")):
        with pytest.raises(ArgumentError, match=cause):
            read(LLAMA, **options)


def test_a_model_from_before_gating(read):
    items = read({"n_embd": 768, "n_head": 12, "n_inner": None, "vocab_size": 50257}, tokens="8")
    assert [(item.op, *item.sizes[1:]) for item in items] == [
        ("linear", 2304, 768),
        ("linear", 768, 768),
        ("linear", 3072, 768),
        ("linear", 768, 3072),
        ("mm", 50257, 768),
    ]


@pytest.mark.parametrize("kind", ["mixtral", "unheard_of"])
def test_a_mixture_of_experts_poses_what_grouped_mm_does(read, kind):
    experts = {"model_type": kind, "num_local_experts": 8, "num_experts_per_tok": 2}
    items = read(LLAMA | experts, tokens="50")
    assert [*weights(items)] == ["qkv", "out", "router", "experts up", "experts down", "head"]
    x, w = (
        torch.empty(s, dtype=torch.bfloat16, device="meta") for s in ((100, 4096), (8, 28672, 4096))
    )
    offs = torch.empty(8, dtype=torch.int32, device="meta")
    called = Forced.of(ops.grouped_mm, x, w.mT, offs, device=DEVICES["h100"]).task
    assert items[3].task(DEVICES["h100"]).key() == called.key()


@pytest.mark.parametrize("kind", ["deepseek_v3", "unheard_of"])
def test_latent_attention_and_shared_experts(read, kind):
    attention = {"q_lora_rank": 1536, "kv_lora_rank": 512, "num_attention_heads": 128}
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    experts = {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
    others = {"model_type": kind, "num_key_value_heads": 128}
    others |= {"hidden_size": 7168, "first_k_dense_replace": 3, "num_experts_per_tok": 8}
    found = weights(read(LLAMA | attention | heads | experts | others, tensor_parallel=8))
    assert found["q"] == (3072, 1536) and found["kv down"] == (576, 7168)
    assert found["shared up"] == found["experts up"] == (512, 7168) and found["up"] == (3584, 7168)


GEMMA_3_12B = {
    "model_type": "gemma3",
    "vision_config": {"model_type": "siglip_vision_model"},
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
GEMMA_3_4B = GEMMA_3_12B | {"text_config": {"hidden_size": 2560, "intermediate_size": 10240}}
KINDS = ["llama4", "ernie4_5_moe", "qwen3_next", "gpt_oss", "phi", "t5", "mpt", "gpt2", "jamba"]


@pytest.mark.parametrize(
    "config", [GEMMA_3_12B, GEMMA_3_4B, *({"model_type": kind} for kind in KINDS)], ids=str
)
def test_the_layers_are_those_that_transformers_builds(read, config, tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(config))
    built = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        if built.is_encoder_decoder:
            model = transformers.AutoModelForSeq2SeqLM.from_config(built)
        else:
            model = transformers.AutoModelForCausalLM.from_config(built.get_text_config())
    expected, named = set(), dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in named.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if tensor.dim() == 3 and "experts" in name:
            expected.add((len(tensor), *sorted(tensor.shape[1:]), False))
        elif tensor.dim() == 2 and name.endswith("weight") and "Embed" not in type(owner).__name__:
            expected.add((1, *sorted(tensor.shape), name.replace("weight", "bias") in named))
    problems = [item.problem() for item in read(config, tokens="4", is_fused=False)]
    assert {(p.b.shape[0], *sorted((p.n, p.k)), bool(p.bias)) for p in problems} == expected


def test_a_token_chooses_as_many_experts_as_the_model_has_it(read):
    text = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "num_hidden_layers": 1}
    config = {"model_type": "gemma4", "text_config": text | {"moe_intermediate_size": 704}}
    for kind, chosen in ((config, 8), ({"model_type": "nllb-moe"}, 2)):
        rows = {i.problem().m for i in read(kind, tokens="5") if i.label.startswith("experts")}
        assert rows == {5 * chosen}


def test_layers_that_a_checkpoint_leaves_alone_are_tuned_in_their_own_type(read):
    four = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": four}}
    scheme["ignore"] = ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4, "quantization_config": scheme}
    quantised = {
        label for i in read(config, tokens="1") if i.op == "mixed" for label in i.label.split(", ")
    }
    assert quantised == {"experts up", "experts down", "shared up", "shared down"}
    assert {"q", "kv", "out", "up"} <= {item.label for item in read(config, tokens="1")} - quantised


@pytest.mark.parametrize(("dtype", "of_down"), [("fp16", "fp32"), ("bf16", "bf16")])
def test_t5_keeps_its_down_projection_in_fp32_beside_fp16(read, dtype, of_down):
    items = read({"model_type": "t5"}, tokens="4", dtype=dtype)
    assert {item.label: item.dtype for item in items}["down"] == of_down
    assert {item.dtype for item in items if item.label != "down"} == {dtype}


def test_a_head_size_that_is_left_to_the_class(read):
    pytest.importorskip("transformers")
    found = weights(read(GEMMA_3_12B))
    assert (found["qkv"], found["out"]) == (((16 + 2 * 8) * 256, 3840), (3840, 16 * 256))


def test_without_transformers_the_layers_are_called_a_guess(read, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert weights(read(LLAMA))["qkv"] == (6144, 4096)
    assert "a guess" in caplog.text and "transformers is not installed" in caplog.text


def test_layers_of_a_scheme_that_we_do_not_run_are_said_not_to_be_tuned(command, tmp_path):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "vocab_size": 64}
    config = LLAMA | small | {"quantization_config": {"quant_method": "hqq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, error = command(f"tune {tmp_path} --tokens 1 --mode predict --json")
    assert status == 0 and json.loads(out)["problems"]
    assert "method 'hqq'" in error and "quantised layers are not tuned" in error


@pytest.mark.parametrize(
    "content",
    [
        "layer,M,N,K\nup,16,64,32\ndown,8,32,64\nTotal,24,96,96\n",
        ",M,N,K\n0,16,64,32\n1,8,32,64\n TOTAL: ,24.0,96.0,96.0\n",
        "M,N,K,calls\n16,64,32,1\n8,32,64,2\nGrand total,,,3\n",
        "M;N;K\n16;64;32\n8;32;64\n24;96;96;Summe\n",
        "name,M,N,K\nup,16,64,32\nSubtotal,16,64,32\nb,8,32,64\nSubtotal,8,32,64\nTotal,24,96,96",
        '{"M":16,"N":64,"K":32}\n{"M":8,"N":32,"K":64}\n{"label":"Total","M":24,"N":96,"K":96}',
    ],
)
def test_a_row_of_totals_is_skipped_with_a_line(read, content, caplog):
    assert [case.sizes for case in read(content)] == [(16, 64, 32), (8, 32, 64)]
    assert "skipping row" in caplog.text


def test_a_layer_may_be_called_sum(read, caplog):
    assert len(read("name,M,N,K\nup,16,64,32\nsum,8,32,64\n")) == 2 and not caplog.records
