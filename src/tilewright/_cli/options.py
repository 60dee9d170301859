"""Several commands share these arguments and options."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_WORKLOAD = "llama-3-8b"
OP_NAMES = "mm, bmm, addmm, linear, conv1d, conv2d, conv3d or conv_transpose2d"
SIZES = "MxNxK; BxMxNxK for bmm; for a convolution, as in 64x64x56x56,128x3x3,s2,p1,bias."

Workload = Annotated[str, typer.Argument(help=f"{DEFAULT_WORKLOAD}, or an op: {OP_NAMES}.")]
Sizes = Annotated[list[str] | None, typer.Argument(help=f"For an op, one or more: {SIZES}")]
Dtype = Annotated[str, typer.Option(help="bf16, fp16, fp32 or tf32.")]
Layout = Annotated[
    str | None,
    typer.Option(
        help="Of a and b, where n is row-major and t transposed: nt by default. For a convolution, "
        "nhwc "
        "(the default) or nchw."
    ),
]
Activation = Annotated[
    str | None, typer.Option(help="For linear and convolutions: relu, gelu, gelu_tanh or silu.")
]
Card = Annotated[str | None, typer.Option(help="A built-in card, such as h100 or mi300x.")]
Backends = Annotated[str | None, typer.Option(help="triton, torch or triton,torch.")]
Effort = Annotated[str | None, typer.Option(help="quick, default or exhaustive.")]
StoreFolder = Annotated[Path | None, typer.Option(help="The folder of tuning results.")]
Source = Annotated[
    Path | None, typer.Option("--store", help="The folder of tuning results, or a bundle.")
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="[ADDRESS]",
        help="Use every GPU of the Ray cluster at ADDRESS, or with no address of a local one.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
