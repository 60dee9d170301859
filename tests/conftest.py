import os
import sys
from pathlib import Path

import pytest
import torch

from tilewright._cli.app import main
from tilewright._compiler import undo
from tilewright._core.patches import PATCHES
from tilewright.ops._gemm.activation import activations

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # spares half a minute of probing the compiler
    sys.path.append(startup := str(Path(__file__).parent / "startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), startup]))

    import quick_collector  # noqa: F401
    import quick_interpreter  # imports Triton, which reads its variable then

    quick_interpreter.install()
    activations()  # these read it too, and some tests take it away before they name one


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Every test starts from the default settings and an empty store."""
    for name in ("MODE", "BACKENDS", "EFFORT"):
        monkeypatch.delenv(f"TILEWRIGHT_{name}", raising=False)
    monkeypatch.setenv("TILEWRIGHT_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def _nothing_is_lost():
    """A broken patch or rewrite only warns, so a test that did not expect one must fail."""
    yield
    lost = [str(patch) for patch in PATCHES.values() if patch.fault] + sorted(undo._failed)
    for patch in PATCHES.values():
        patch.fault = None
    undo._failed.clear()
    assert not lost


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def ours(monkeypatch):
    """Ops run the model's first pick among our kernels."""
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "triton")
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line, and gives its status, stdout and stderr."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tilewright", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def new_compiler():
    """With no graphs from other tests, and with strict fp32 in convolutions as in products."""
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True
