"""An op's keys, launches and machine code are those that its stored results were measured with."""

import json
import shutil

import pinned
import pytest
import triton

PINS = json.loads(pinned.FILE.read_text())


@pytest.mark.parametrize("sample", pinned.SAMPLES)
def test_keys_launches_and_machine_code_have_not_moved(sample):
    pin = PINS["samples"][sample]
    found = pinned.describe(pinned.task_for(sample), pin["candidates"])
    assert (found["key"], found["plans"]) == (pin["key"], pin["plans"]), pinned.__doc__
    assert found["code"] == pin["code"] or triton.__version__ != pinned.TRITON, pinned.__doc__


def test_no_kernel_has_been_edited_without_a_decision_on_its_stored_results():
    assert not pinned.edited(PINS["definitions"], pinned.definitions()), pinned.__doc__


def test_that_check_sees_code_and_not_comments(tmp_path):
    source = shutil.copytree(
        pinned.SOURCE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    file = source / "ops/_gemm/kernels/slices.py"
    text = file.read_text()
    file.write_text(text.replace("# one thread", "# a thread").replace('"""', '"""Yes. ', 1))
    assert file.read_text() != text
    assert not pinned.edited(PINS["definitions"], pinned.definitions(source))

    file.write_text(text.replace("slices.value - 1", "slices.value - 2"))
    (edit,) = pinned.edited(PINS["definitions"], pinned.definitions(source))
    assert edit.endswith("slices.py: hand_in")
    assert pinned.lacks_a_new_version(edit, PINS["versions"])
    assert not pinned.lacks_a_new_version(edit, dict.fromkeys(PINS["versions"], "older"))
