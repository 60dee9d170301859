"""What releases have stored still hits: their stores, a bundle and a workload, in `frozen` mode."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TESTS, edit, run_python

from tilewright._core.store import catalogue
from tilewright._core.store.folder import entry_id
from tilewright._tuner.keys import builds_key

RELEASED = TESTS / "fixtures" / "released"
FROZEN = {"TILEWRIGHT_MODE": "frozen", "TILEWRIGHT_BACKENDS": "triton"}
FROZEN |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def for_these_builds(text):
    """A result holds for one torch and Triton, so the fixtures are given the installed ones."""
    entry = json.loads(text)
    entry["key"] |= builds_key()
    return entry, entry_id(entry["key"])


def copy_store(release, store):
    for path in catalogue.paths(RELEASED / release).values():
        entry, name = for_these_builds(path.read_text())
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / f"{name}.json").write_text(json.dumps(entry))


def run_frozen(*args, **variables):
    done = run_python(*map(str, args), **FROZEN | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PARTS = {
    "957478a": "dense",
    "fc77fb8": "dense others kernel",
    "500625e": "dense others kernel fused function",
}


@pytest.mark.parametrize("release", PARTS)
def test_a_released_store_hits(release, store):
    copy_store(release, store)
    run_frozen(TESTS / "released_program.py", *PARTS[release].split())


def test_a_released_bundle_hits_for_its_program_and_for_its_workload(tmp_path):
    header, *lines = (RELEASED / "fc77fb8-bundle.jsonl").read_text().splitlines()
    entries = [json.dumps(entry | {"id": name}) for entry, name in map(for_these_builds, lines)]
    (bundle := tmp_path / "bundle.jsonl").write_text("\n".join([header, *entries]))
    program = shutil.copy(TESTS / "released_program.py", tmp_path)
    run_frozen(program, "dense", "others", "kernel", TILEWRIGHT_BUNDLE=str(bundle))

    recorded = (RELEASED / "fc77fb8-workload.jsonl").read_text()
    (workload := tmp_path / "work.jsonl").write_text(recorded.replace("/app", str(tmp_path)))
    out = run_frozen("-m", "tilewright", "tune", workload, "--json", TILEWRIGHT_BUNDLE=str(bundle))
    assert [row["source"] for row in json.loads(out)["problems"]] == ["stored"] * 11


def test_a_released_kernels_result_outlives_its_comments_once_it_has_been_used(store, tmp_path):
    copy_store("fc77fb8", store)
    program = Path(shutil.copy(TESTS / "released_program.py", tmp_path))
    assert not run_frozen(program, "kernel", TILEWRIGHT_MODE="tune", TRITON_PRINT_AUTOTUNING="1")
    for comment in ("# A config names", "# one block", "Doubles x", "Returns the right"):
        edit(program, comment, f"{comment} (edited)")
    run_frozen(program, "kernel")


def test_a_released_kernels_result_outlives_its_torch_once_it_has_been_used(
    store, command, tmp_path
):
    copy_store("500625e", store)
    program = TESTS / "released_program.py"
    assert not run_frozen(program, "kernel", TILEWRIGHT_MODE="tune", TRITON_PRINT_AUTOTUNING="1")
    assert command(f"cache export {tmp_path}/tuned.jsonl")[0] == 0
    upgraded = f"import runpy, torch; torch.__version__ = '9.0'; runpy.run_path({str(program)!r})"
    bundled = {
        "TILEWRIGHT_BUNDLE": f"{tmp_path}/tuned.jsonl",
        "TILEWRIGHT_STORE": f"{tmp_path}/new",
    }
    run_frozen("-c", f"{upgraded}['kernel']()", **bundled)
