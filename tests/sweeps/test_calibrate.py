"""Recording, replaying and calibrating, through the commands."""

import gzip
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import DEVICE, FIXTURES, dense_problem

from tilewright._core.device import DEVICES
from tilewright._core.model import calibration
from tilewright._core.model.fit import Timed, fit
from tilewright._core.model.price import Price
from tilewright._sweeps import files as sweep_files
from tilewright.ops._matmul.task import MatmulTask

H100 = DEVICES["h100"]
HEADER = "M,N,K,BLOCK_M,BLOCK_N,BLOCK_K,num_warps,num_stages,time_us\n"


def first_lines(count):
    with gzip.open(FIXTURES / "sweeps" / "h200_fit.jsonl.gz", "rt") as file:
        return [next(file) for _ in range(count)]


@pytest.mark.parametrize("name", ["times.jsonl", "times.jsonl.gz"])
def test_what_is_recorded_can_be_added_to_and_replayed(command, tmp_path, name):
    path = tmp_path / name
    for sizes in ("16x16x32", "16x32x32"):
        status, out, err = command(f"record mm {sizes} --dtype fp16 -o {path} --json")
        assert status == 0 and json.loads(out)["problems"][0]["failed"] == 0, err
    offered = MatmulTask(dense_problem(16, 32, 32, "fp16"), DEVICE).rank(("triton",), "default")
    assert set(sweep_files.read(path)[1].timed) == {estimate.candidate for estimate in offered}
    status, out, _ = command(f"replay {path} --json")
    rows = json.loads(out)["rows"]
    assert status == 0 and [row["problem"][7:15] for row in rows] == ["16x16x32", "16x32x32"]


@pytest.mark.parametrize("gradient", ["input_grad", "weight_grad"])
def test_a_convolutions_gradient_can_be_recorded_and_replayed(command, tmp_path, gradient):
    path = tmp_path / "times.jsonl"
    assert command(f"record conv2d 1x8x4x4,8x2x2,{gradient} --dtype fp16 -o {path}")[0] == 0
    status, out, err = command(f"replay {path} --json")
    assert status == 0, err
    (row,) = json.loads(out)["rows"]
    assert ("weight gradient" in row["problem"]) == (gradient == "weight_grad") and row["configs"]


def test_record_adds_to_no_other_kind_of_file(command, tmp_path):
    for name, text in {"notes.txt": "mine", "h100.csv": HEADER + "1,1,1,16,16,16,4,2,5\n"}.items():
        (path := tmp_path / name).write_text(text)
        assert command(f"record mm 16x16x32 -o {path}")[0] == 2 and path.read_text() == text


def test_replay_scores_by_the_recorded_times(command, tmp_path):
    """One config cannot hide its latency, so the model takes the other, which here is slower."""
    path = tmp_path / "mine.csv"
    path.write_text(HEADER + "64,64,8192,64,64,32,4,2,30\n64,64,8192,64,64,128,4,5,40\n")
    (row,) = json.loads(command(f"replay {path} --device h100 --json")[1])["rows"]
    assert (row["first_pick_speed"], row["best_of_8_speed"]) == (0.75, 1)
    status, _, err = command(f"replay {path}")
    assert status == 2 and "--device" in err


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_a_table_may_come_from_a_spreadsheet(tmp_path, delimiter):
    text = "kernel," + HEADER.upper() + "Pointer ,8,8,8,16,16,16,4,2,5.5\ncublas,8,8,8,,,,,,4\n"
    path = tmp_path / "H200 times.csv"
    path.write_text(text.replace(",", delimiter), encoding="utf-8-sig", newline="\r\n")
    (sweep,) = sweep_files.read(path)
    assert (sweep.device.name, sweep.problem.k, [*sweep.times_us()]) == ("H200", 8, [5.5])


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: "",
        lambda line: line[: len(line) // 2],
        lambda line: line.replace('"format":2', '"format":99'),
        lambda line: line.replace('"block_m":', '"block_x":'),
        lambda line: line.replace('"block_m":', '"block_m":-'),
        lambda line: line.replace('"pointer"', '"other"'),
        lambda line: line.replace('"bf16"', '"bf17"'),
        lambda line: line.replace('"triton"', '"Triton"', 1),
        lambda line: "M,N\n1,2\n",
        lambda line: HEADER + "64,64,64,16,16\n",
        lambda line: "kernel," + HEADER + "pointr,64,64,64,16,16,16,4,2,5\n",
    ],
)
def test_a_damaged_recording_gets_one_line(command, tmp_path, damage):
    (path := tmp_path / "times.jsonl").write_text(damage(*first_lines(1)))
    status, out, err = command(f"replay {path}")
    assert (status, out, err.count("\n")) == (2, "", 1) and "times.jsonl" in err


def test_a_fit_finds_the_constants_of_a_card_that_differs():
    truth = replace(H100.constants, start_us=2.5, dram_efficiency=0.7, clock_ratio=0.9)
    problems = []
    for sizes in ((128, 128, 128), (16, 8192, 8192), (512, 2048, 4096), (4096, 4096, 2048)):
        task = MatmulTask(dense_problem(*sizes), H100)
        work = task.work([estimate.candidate for estimate in task.rank(("triton",), "default")])
        problems.append(Timed(work, Price(work, H100, truth).time_us))
    found = fit({H100: problems})[H100]
    errors = [Price(work, H100, found).time_us / times_us - 1 for work, times_us, _ in problems]
    assert np.median(abs(np.concatenate(errors))) < 0.02
    assert found.dram_efficiency == pytest.approx(0.7, rel=0.15)


def test_a_calibration_is_saved_and_then_used(command, tmp_path, store):
    """An H200's times, passed off as an A100's."""
    lines = (
        "".join(first_lines(72)[::6])
        .replace("NVIDIA H200", "A100")
        .replace('"arch":90', '"arch":80')
    )
    (path := tmp_path / "times.jsonl").write_text(lines.replace('"sm_count":132', '"sm_count":108'))
    explain = "explain mm 2048x2048x2048 --device a100 --backends triton --json"
    before = json.loads(command(explain)[1])
    report = json.loads(command(f"calibrate --from {path} --json")[1])
    built_in, calibrated = (row["median_error"] for row in report["accuracy"])
    assert calibrated < min(0.15, built_in / 2) and Path(report["file"]).parent == store / "models"
    after = json.loads(command(explain)[1])
    assert after["constants"] == "calibrated"
    assert after["choice"]["predicted_us"] < before["choice"]["predicted_us"]


@pytest.mark.gpu
@pytest.mark.alone
def test_calibrating_this_card(command):
    report = json.loads(command("calibrate --json")[1])
    assert report["accuracy"][1]["median_error"] < 0.1
    assert calibration.constants_for(DEVICE).origin == "calibrated"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        '{"format": 2, "constants": {}}',
        '{"format": 1, "constants": {"start_us": -1}}',
    ],
)
def test_a_bad_calibration_is_ignored_with_one_warning(text, caplog):
    (path := calibration.path_for(H100)).parent.mkdir(parents=True)
    path.write_text(text)
    assert [calibration.constants_for(H100) for _ in range(2)] == [H100.constants] * 2
    assert len(caplog.records) == 1


def test_a_calibration_of_format_1_opens_whole(store):
    (saved,) = shutil.copytree(FIXTURES / "calibration-format-1", store / "models").iterdir()
    constants = calibration.constants_for(replace(H100, name="NVIDIA H100 80GB HBM3"))
    for name, value in json.loads(saved.read_text())["constants"].items():
        assert getattr(constants, name) == value


ROW = "64,64,4096,16,16,16,4,2,5.5\n"


@pytest.mark.parametrize(
    "content",
    [
        (HEADER + ROW.replace("4096", "4096.0").replace(",4,", ",4.0,")).encode(),
        ("Times of 3 runs, café\n\n" + HEADER + ROW).encode("cp1252"),
        ("sep=;\n" + (HEADER + ROW).replace(",", ";").replace(".", ",")).encode(),
        (HEADER + ",,,,,,,,\n" + ROW + "Total,,,,,,,,5.5").replace(",", "\t").encode("utf-16"),
    ],
)
def test_times_are_read_as_a_list_of_shapes_is(tmp_path, content):
    (path := tmp_path / "h100.csv").write_bytes(content)
    (sweep,) = sweep_files.read(path)
    assert (sweep.problem.k, [*sweep.times_us()]) == (4096, [5.5])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + ROW.replace("4096", "4.096"), "row 2: K must be"),
        (HEADER + ROW.replace("5.5", "fast"), "row 2: time_us must be"),
        (HEADER + ROW.replace("5.5", '"1,250"'), "row 2: time_us .* 1.250 or 1250"),
        (HEADER.replace("num_warps", "warps") + ROW, "no column named num_warps"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(command, tmp_path, content, cause):
    (path := tmp_path / "h100.csv").write_text(content)
    for line in (f"replay {path}", f"calibrate --from {path}"):
        status, _, error = command(line)
        assert status == 2 and re.search(cause, error)
