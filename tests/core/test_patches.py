"""Each patch is broken in turn. Results stay right, with one warning, and `doctor` sees it."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import TESTS, run_python
from patch_breakages import BREAKAGES

import tilewright
from tilewright._core import patches

HERE = Path(__file__).parent
COMPILING = ("hopper_ops", "compiled_kernel", "layer")  # even without a GPU


def test_each_patch_has_a_home_a_trial_and_a_breakage():
    from tilewright._cli.patch_trials import TRIALS

    listed = set(patches.PATCHES.values())
    assert set(TRIALS) == {getattr(patches, name) for name, *_ in BREAKAGES.values()} == listed
    package = Path(tilewright.__file__).parent
    assert all((package / f"{patch.where.replace('.', '/')}.py").exists() for patch in listed)


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_patch(breakage, tmp_path):
    name, _, _, program = BREAKAGES[breakage]
    (tmp_path / "sitecustomize.py").write_text(
        "import quick_collector, patch_breakages; patch_breakages.break_one()"
    )
    folders = [tmp_path, HERE, TESTS, TESTS / "autotune", TESTS / "startup"]
    folders += [Path(tilewright.__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    interprets = name == "INTERPRETER_FIXES" or not (
        torch.cuda.is_available() or program in COMPILING
    )
    done = run_python(
        str(HERE / "patch_runner.py"),
        name,
        program,
        BREAKAGE=breakage,
        PYTHONPATH=os.pathsep.join(map(str, folders)),
        TRITON_CACHE_DIR=str(tmp_path / "triton"),
        TRITON_INTERPRET=str(int(interprets)),
    )
    assert done.returncode == 0, done.stderr
    patch, (of_doctor, of_program) = (
        getattr(patches, name),
        map(json.loads, done.stdout.splitlines()),
    )
    for (warning,) in (of_doctor, of_program):
        assert patch.name in warning and patch.loss in warning
