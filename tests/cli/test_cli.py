import json

import pytest
from helpers import run_python


def test_without_a_gpu_the_main_job_compiles_for_an_h100(store):
    done = run_python("-m", "tilewright", "tune", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if " us " in line]
    assert len(rows) == 16 and all("predicted" in row and "KiB" in row for row in rows)
    assert "H100" in done.stdout and "sm_90" in done.stdout and not store.exists()


@pytest.mark.parametrize(
    "problem",
    [
        "mm 512x4096x4096 --dtype bfloat16",
        "bmm 4x64x64x64",
        "linear 8x512x512 --activation gelu",
        "conv2d 8x64x56x56,128x3x3,s2,p1,bias --activation relu --layout nchw",
        "conv1d 4x64x300,64x3,s2,g2,input_grad",
        "conv3d 1x16x4x6x6,16x1x3x3,weight_grad",
    ],
)
def test_tune_one_problem_as_json(command, problem):
    status, out, _ = command(f"tune {problem} --device a100 --backends triton --json")
    report = json.loads(out)
    (row,) = report["problems"]
    assert (status, report["device"], row["source"]) == (0, "A100", "predicted")
    assert row["resources"]["registers"] > 0 and 0 < row["roofline_share"] < 1


@pytest.mark.parametrize(
    ("problem", "title", "rule"),
    [
        ("conv_transpose2d 8x64x16x16,32x4x4,s2,p1", "conv_transpose2d 8x64x16x16 to 32", "phases"),
        (
            "conv2d 64x64x28x28,64x3x3,p1,weight_grad",
            "weight gradient of conv2d 64x64x28x28",
            "a tap",
        ),
        ("conv1d 8x96x900,96x3,g2,input_grad", "conv_transpose1d 8x96x898 to 96 k3 g2", "a group"),
    ],
)
def test_explain_knows_every_form_of_convolution(command, problem, title, rule):
    status, out, _ = command(f"explain {problem} --device h100 --backends triton")
    assert status == 0 and out.startswith(title) and rule in out.partition("Rejected")[2]


@pytest.mark.parametrize("problem", ["mm 512x4096x4096", "conv2d 64x64x28x28,64x3x3,p1,g64"])
def test_explain_shows_the_ranking_and_its_breakdown(command, problem):
    status, out, _ = command(f"explain {problem} --device h100 --top 3")
    title, header, _, *rows, _ = out.splitlines()
    assert status == 0 and "H100" in title and "(predicted)" in title
    assert all(word in header for word in ("compute", "load", "store", "bound by", "GPU full"))
    assert [row.split()[0] for row in rows] == ["1", "2", "3"]


@pytest.mark.gpu
def test_explain_puts_measured_times_beside_predicted(command):
    report = json.loads(command("explain mm 64x512x512 --backends triton --measure --json")[1])
    assert report["source"] == "measured" and report["choice"]["measured_us"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("problem", ["mm 64x512x512", "conv2d 2x64x14x14,64x3x3,p1"])
def test_tune_measures_once(command, problem):
    rows = [json.loads(command(f"tune {problem} --json")[1])["problems"][0] for _ in range(2)]
    assert [row["source"] for row in rows] == ["measured", "stored"]
    assert rows[0]["choice"] == rows[1]["choice"] and rows[0]["torch_us"] > 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune mm", "needs sizes"),
        ("tune conv2d", "64x64x56x56,128x3x3"),
        ("tune conv2d 8x8x8", "NxCxHxW"),
        ("tune conv3d 1x8x8x8,8x3x3", "NxCxDxHxW"),
        ("tune conv1d", "16x80x3000"),
        ("tune conv1d 1x8x8,8x3,input_grad,weight_grad", "twice"),
        ("tune conv1d 1x8x8,8x3,bias,weight_grad", "neither"),
        ("tune conv2d 1x8x8x8,8x3x3,q2", "NxCxHxW"),
        ("tune conv2d 1x8x8x8,8x3x3,s1,s2", "twice"),
        ("tune conv2d 1x8x8x8,8x3x3,g3", "groups"),
        ("tune conv2d 1x8x8x8,8x3x3,s0", "stride"),
        ("tune conv2d 1x8x2x2,8x3x3", "too small"),
        ("tune conv2d 1x8x8x8,8x3x3 --layout nt", "nhwc"),
        ("tune conv2d 99999999999x99999999999x8x8,8x3x3", "too large"),
        ("tune mm 512x512", "MxNxK"),
        ("tune mm 0x8x8", "positive"),
        ("tune mm 8xbigx8", "8xbigx8"),
        ("tune mm 8x8x8 --dtype int3", "int3"),
        ("tune mm 8x8x8 --activation relu", "only linear"),
        ("tune mm 8x8x8 --device voodoo", "voodoo"),
        ("tune mm 8x8x8 --device t4 --backends triton", "no Triton kernel"),
        ("tune --effort heroic", "heroic"),
        ("tune gpt-9", "gpt-9"),
        ("tune --fast", "--fast"),
        ("bench everything", "everything"),
        ("polish", "polish"),
        ("explain mm", "issing argument"),
        ("explain conv 8x8x8", "conv"),
        ("explain mm 8x8x8 --device voodoo", "voodoo"),
        ("explain mm 8x8x8 --device h100 --measure", "no --device"),
        ("record mm 8x8x8", "--output"),
        ("record mm 8x8x8 -o no/such/folder.jsonl", "cannot write"),
        ("replay nothing.jsonl", "nothing.jsonl"),
        ("calibrate --device h100", "--from"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, line, cause):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_bench_needs_a_gpu(command, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, _, err = command("bench")
    assert status == 2 and "needs a GPU" in err
