"""Calls the library at each width that is given, to tune it or to check it."""

import sys

import torch
from kernels import rms_norm

device, rows = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 1)
for width in map(int, sys.argv[1:]):
    x = torch.randn(rows, width, device=device)
    torch.testing.assert_close(rms_norm(x), torch.nn.functional.rms_norm(x, [width], eps=1e-6))
