"""The report's plots are data URIs. No text from a store is drawn in them."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewright._report.findings import Finding

GREY = "#6b7280"
COLOURS = {"16-bit": "#2563eb", "8-bit": "#059669", "tf32": "#d97706", "fp32": "#9333ea"}


def roofline(findings: Sequence[Finding]) -> str | None:
    """The findings must be of one card."""
    priced = [finding for finding in findings if finding.device]
    if not priced or (device := priced[0].device) is None:
        return None
    axes = _axes("FLOP per byte of DRAM traffic", "TFLOP/s")
    intensities = [finding.flops / finding.dram_bytes for finding in priced]
    span = np.geomspace(min(*intensities, 10) / 2, max(*intensities, 1000) * 2, 200)
    for precision, colour in COLOURS.items():
        if points := [
            (intensity, finding.flops / finding.time_us / 1e6)
            for intensity, finding in zip(intensities, priced, strict=True)
            if finding.precision == precision
        ]:
            roof = np.minimum(span * device.dram_bytes_per_us, device.peak_flops_per_us(precision))
            axes.plot(span, roof / 1e6, color=colour, linewidth=1, alpha=0.6)
            axes.plot(*zip(*points, strict=True), "o", color=colour, markersize=4, label=precision)
    axes.legend(frameon=False, loc="lower right")
    return _uri(axes)


def predicted_against_measured(findings: Sequence[Finding]) -> str | None:
    pairs = np.array([pair for finding in findings for pair in finding.predicted_and_measured_us])
    if not len(pairs):
        return None
    axes, ends = _axes("predicted, us", "measured, us"), (pairs.min() / 1.3, pairs.max() * 1.3)
    axes.plot(ends, ends, color=GREY, linewidth=1)
    axes.plot(*pairs.T, "o", color=COLOURS["16-bit"], markersize=3, alpha=0.35, markeredgewidth=0)
    return _uri(axes)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.6), layout="constrained").add_subplot()
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def _uri(axes: Axes) -> str:
    """A bitmap's size does not grow with the number of points."""
    figure, image = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
