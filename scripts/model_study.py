"""Reproduces docs/performance-model.md from the sweeps, with no GPU.

model_study.py fit       the built-in constants
model_study.py folds     accuracy on problems left out of the fit
model_study.py plot      docs/performance-model.png; needs matplotlib
model_study.py nvidia    the comparison; needs nvidia-matmul-heuristics
"""

import sys
from ctypes import byref
from dataclasses import replace
from math import log2, sqrt
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from tilewright._core.device import DEVICES
from tilewright._core.model.constants import PER_CARD, TUNABLE
from tilewright._core.model.fit import Timed, fit
from tilewright._core.model.price import Price
from tilewright._sweeps import files as sweep_files
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES

ROOT = Path(__file__).parents[1]
# The weight of each problem. The H200's sweeps cover only the default space, or its leaders.
FITTED = {"h100_fit": 0.6, "h200_fit": 0.3, "h200_leaders": 1.5}
FITTED |= {"h100_plain_gemm": 0.8, "h200_plain_gemm": 0.8}
FOLDS = 3


def load(name):
    (path,) = (ROOT / "tests" / "fixtures" / "sweeps").glob(f"{name}.*")
    return [replace(sweep, device=DEVICES[name[:4]]) for sweep in sweep_files.read(path)]


def fit_to(by_file):
    cards = {DEVICES["h100"]: [], DEVICES["h200"]: []}
    for name, sweeps in by_file.items():
        for sweep in sweeps:
            cards[sweep.device].append(Timed(sweep.work(), sweep.times_us(), FITTED[name]))
    return fit(cards, ridge=0.015, held=("clock_ratio",))


def predict_us(sweep, constants=None):
    return Price(sweep.work(), sweep.device, constants or sweep.device.constants).time_us


def report(label, pairs):
    """`pairs` has each problem's predicted and measured times."""
    ranked = [measured[predicted.argsort(kind="stable")] for predicted, measured in pairs]
    first, eight = ([t.min() / t[:count].min() for t in ranked] for count in (1, 8))
    error = np.median(
        np.concatenate([abs(predicted / measured - 1) for predicted, measured in pairs])
    )
    print(
        f"{label}: {len(pairs)} problems, first pick {geometric_mean(first):.3f} "
        f"(worst {min(first):.2f}), best of 8 {geometric_mean(eight):.4f}, median error {error:.1%}"
    )


def print_constants():
    h100, h200 = fit_to({name: load(name) for name in FITTED}).values()
    for constants, names in ((h100, TUNABLE), (h200, PER_CARD)):
        print(constants.origin, *(f"{n}={getattr(constants, n):.3g}" for n in names), sep="\n  ")


def cross_validate():
    by_file, pairs = {name: load(name) for name in FITTED}, {name: [] for name in FITTED}
    for fold in range(FOLDS):
        kept = {n: [s for i, s in enumerate(v) if i % FOLDS != fold] for n, v in by_file.items()}
        fitted = fit_to(kept)
        for name, sweeps in by_file.items():
            pairs[name] += [
                (predict_us(s, fitted[s.device]), s.times_us()) for s in sweeps[fold::FOLDS]
            ]
    for name in FITTED:
        report(name, pairs[name])
    for name in ("h100_held_out", "h200_held_out"):
        report(name, [(predict_us(s), s.times_us()) for s in load(name)])


def plot():
    from matplotlib import pyplot

    sweeps = load("h100_held_out")
    predicted, measured = (
        np.concatenate([f(s) for s in sweeps]) for f in (predict_us, sweep_files.Sweep.times_us)
    )
    families = np.array([candidate.family for sweep in sweeps for candidate in sweep.timed])
    figure, axes = pyplot.subplots(figsize=(6, 5), layout="constrained")
    for family in (family.name for family in FAMILIES):
        mine = families == family
        axes.scatter(measured[mine], predicted[mine], s=2, alpha=0.3, linewidths=0, label=family)
    axes.axline((10, 10), (100, 100), color="black", linewidth=0.7)
    axes.set(xscale="log", yscale="log", xlabel="measured (us)", ylabel="predicted (us)")
    axes.set_title(f"H100: {len(measured):,} configs of {len(sweeps)} held-out problems")
    for handle in axes.legend(markerscale=5, frameon=False).legend_handles:
        handle.set_alpha(1)
    figure.savefig(ROOT / "docs" / "performance-model.png", dpi=110)


def compare_with_nvidia():
    import nvMatmulHeuristics as nv

    layout = nv.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR
    flags = nv.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING
    library = nv.NvMatmulHeuristicsInterface(nv.NvMatmulHeuristicsTarget.TRITON, "TST", None, flags)
    for card in ("H100", "H200"):
        gpu = library.createHardwareDescriptor()
        library.setHardwarePredefinedGpu(gpu, nv.NvMatmulHeuristicsNvidiaGpu[f"{card}_SXM"])
        library.loadInternalDiscoverySet(layout, gpu)
        pairs, speeds = [], []
        for sweep in load(f"{card.lower()}_plain_gemm"):
            p, times_us = sweep.problem, sweep.times_us()
            problem = library.makeNvMatmulHeuristicsProblem(p.m, p.n, p.k, layout)
            configs = [*map(Config.of, sweep.timed)]
            guesses_s = [nvidia_estimate_s(library, problem, config, gpu) for config in configs]
            # It often gives every stage count one time, and the deepest is the better guess.
            tie_break = np.array([1e-6 * config.stages for config in configs])
            pairs.append((1e6 * np.array(guesses_s) - tie_break, times_us))
            suggested = library.get(problem, 8, gpu)[0]["nvmmhKernelConfiguration"].cta
            gaps = abs(np.log2(np.array([c[1:4] for c in configs]) / suggested)).sum(axis=1)
            speeds.append(times_us.min() / times_us[gaps == gaps.min()].min())
        report(f"{card}, ranked by its estimates", pairs)
        print(
            f"{card}, the best config of the recorded tile nearest its first suggestion: "
            f"{geometric_mean(speeds):.3f} (worst {min(speeds):.2f})"
        )


def nvidia_estimate_s(library, problem, c, gpu):
    """With the warps laid out as its own suggestions have them: in patches that are near square."""
    down = min(
        2 ** round(log2(max(sqrt(c.warps * c.block_m / c.block_n), 1))), c.warps, c.block_m // 16
    )
    warp = (c.block_m // down, max(c.block_n * down // c.warps, 8), c.block_k)
    kernel = library.nvmmhKernelConfiguration(c[1:4], warp, (16, 8, 16), 1, c.stages, 8, 1, (1, 1))
    # The C function, since the Python wrapper's estimateSiliconMetric crashes in 0.1.0.27.
    arguments = (library.handle, b"TST", int(library.target), byref(problem), byref(kernel), gpu)
    return library.nvMatmulHeuristicsEstimateRuntime(*arguments)


if __name__ == "__main__":
    jobs = {
        "fit": print_constants,
        "folds": cross_validate,
        "plot": plot,
        "nvidia": compare_with_nvidia,
    }
    if len(sys.argv) != 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]]()
