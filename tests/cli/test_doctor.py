"""`doctor` names what would keep tuned results from being used."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import operands, run_python

import tilewright
from tilewright import ops
from tilewright._cli import doctor
from tilewright._core import settings
from tilewright._core.patches import PATCHES
from tilewright._core.store import catalogue

pytestmark = pytest.mark.private_api


@pytest.fixture
def problems(command, monkeypatch):
    """Leaves out the slow checks, of the compiler and of the patches."""
    monkeypatch.setattr(doctor, "_card_and_compiler", list)
    monkeypatch.setattr(doctor, "_patches", list)

    def run():
        status, out, _ = command("doctor --json")
        found = [
            f"{f['check']}: {f['detail']}" for f in json.loads(out) if f["status"] == "problem"
        ]
        assert status == bool(found)
        return found

    return run


def test_a_sound_installation():
    done = run_python("-m", "tilewright", "doctor")
    assert done.returncode == 0 and "a test kernel compiled" in done.stdout, done.stdout
    assert f"all {len(PATCHES)} work" in done.stdout


def test_a_damaged_entry(problems, store):
    store.mkdir()
    (store / f"{'0' * 32}.json").write_text("{")
    (problem,) = problems()
    assert problem.startswith("store")


def test_a_bundle_must_hold_something_for_this_card(problems, command, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_BUNDLE", str(bundle := tmp_path / "bundle"))
    command(f"cache export {bundle}")
    assert problems() == [f"bundle: {bundle} is empty"]
    with tilewright.settings(effort="quick"):
        ops.mm(*operands(16, 16, 16))
    command(f"cache export {bundle}")
    assert problems() == []
    (entry,) = catalogue.entries(bundle)
    for other in ({"device": entry.key["device"] | {"name": "Another"}}, {"triton": "3.0.0"}):
        bundle.unlink()
        catalogue.merge(theirs := tmp_path / str(*other), [replace(entry, key=entry.key | other)])
        catalogue.export(theirs, bundle, bool)
        (problem,) = problems()
        assert "has results only for" in problem


@pytest.mark.parametrize("variable", ["TILEWRIGHT_MOD", "tilewright_mode"])
def test_a_misspelt_variable(problems, monkeypatch, variable):
    monkeypatch.setenv(variable, "serve")
    (problem,) = problems()
    assert variable in problem and "did you mean TILEWRIGHT_MODE?" in problem


def test_it_knows_every_variable_that_is_read():
    texts = (file.read_text() for file in Path(tilewright.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"TILEWRIGHT_([A-Z_]+)", "".join(texts))) == set(settings.VARIABLES)
