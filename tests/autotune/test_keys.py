"""A kernel's stored results follow its code, and not its comments or docstrings."""

import importlib.util
import itertools

import pytest
from user_kernels import blocks, cover, zeros

import tilewright

pytestmark = pytest.mark.private_api

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def step(x):
    return x + 1

@triton.heuristics({"EVEN": lambda given: given["n"] % 2 == 0})
@triton.jit
def kernel(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(BLOCK > 1, "# no comment")
    tl.store(x + at, step(tl.load(x + at, at < n)), at < n)
"""
_numbers = itertools.count()


def launch(folder, source):
    (path := folder / f"kernels_{next(_numbers)}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    tilewright.autotune(blocks(16, 32), ["n"])(module.kernel)[cover(40)](zeros(40), 40)


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("    at = ", "    # Eine Erklärung.\n\n    at = ", True),
        ("    at = ", '    """A docstring,\n\n    of three lines."""\n    at = ', True),
        ("x + 1", "x + 1  # in a helper", True),
        ("(x):\n", "(x):\n    'A docstring of the helper.'\n", True),
        ("== 0})", "== 0})  # beside a heuristic", True),
        ("x + 1", "x + 2", False),
        ("% 2", "% 4", False),
        ("# no comment", "# still none", False),
    ],
)
def test_an_edit(old, new, is_kept, tmp_path):
    assert SOURCE.count(old) == 1
    launch(tmp_path, SOURCE)
    with tilewright.settings(mode="frozen"):
        if is_kept:
            launch(tmp_path, SOURCE.replace(old, new))
        else:
            with pytest.raises(tilewright.NotTunedError, match="source"):
                launch(tmp_path, SOURCE.replace(old, new))
