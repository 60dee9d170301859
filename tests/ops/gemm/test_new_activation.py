"""A new activation is one definition, which this adds to a copy of the package."""

from helpers import WHERE, copy_of_the_package, run_python

DEFINITION = """

@activation(lambda torch, x: x * (1.702 * x).sigmoid())
@triton.jit
def quick_gelu(x, OUT_TYPE: tl.constexpr):
    return x / (1.0 + tl.exp(-1.702 * x))
"""
USES = f"""
import torch, tilewright
from torch.fx.experimental.proxy_tensor import make_fx
from tilewright import ops
from tilewright._compiler.activations import find_activation

x, weight, residual = torch.randn(3, 16, 16, device="{WHERE}")
sums = x.double() @ weight.double().T
exact = (sums / (1 + (-1.702 * sums).exp()) + residual).float()
for backend in ("triton", "torch"):
    with tilewright.settings(backends=backend):
        found = ops.linear(x, weight, activation="quick_gelu", residual=residual)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4)
images = (x.view(16, 4, 4), weight[..., None, None])
print(tilewright.explain(ops.conv2d, *images, activation="quick_gelu", device="h100").problem)
graph = make_fx(lambda x: x * torch.sigmoid(1.702 * x))(x).graph
print(find_activation(next(iter(graph.nodes)))[0])
"""


def test_it_reaches_the_kernels_pytorchs_candidate_the_model_and_the_backend(tmp_path):
    copy, variables = copy_of_the_package(tmp_path)
    with open(copy / "ops/_gemm/kernels/activations.py", "a") as file:
        file.write(DEFINITION)
    done = run_python("-c", USES, TILEWRIGHT_EFFORT="quick", **variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("conv2d+quick_gelu ") and done.stdout.endswith("\nquick_gelu\n")
