"""An op's keys, launches and machine code are those that its stored results were measured with."""

import json

import pinned
import pytest
import triton

PINS = json.loads(pinned.FILE.read_text())


@pytest.mark.parametrize("sample", pinned.SAMPLES)
def test_keys_launches_and_machine_code_have_not_moved(sample):
    pin = PINS[sample]
    found = pinned.describe(pinned.task_for(sample), pin["candidates"])
    assert (found["key"], found["plans"]) == (pin["key"], pin["plans"])
    assert found["code"] == pin["code"] or triton.__version__ != pinned.TRITON
