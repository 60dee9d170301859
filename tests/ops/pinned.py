"""An op's stored results hold for its keys, its launches and its kernels, which are pinned here.

When `test_pinned.py` fails, one of those has changed:

- If a kernel now computes or launches differently, give its op a new `version`, which drops that
  op's stored results. Then run this file: `PYTHONPATH=src:tests python tests/ops/pinned.py`. If the
  edit is in shared code, and the other ops' bits are as they were, add `--keep-results`.
- If the code was only rearranged, run this file with `--same-code`. It checks the machine code.
- If a kernel was only made faster, and each config gives the bits that it gave, run this file with
  `--keep-results`. Users' bundles then keep working. It checks that the pinned configs still exist.
"""

import ast
import hashlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from every_config import Forced
from helpers import FIXTURES

import tilewright
from tilewright import ops
from tilewright._core.device import DEVICES
from tilewright._core.launch import Descriptor, Float, Int, Pointer, leaves
from tilewright._core.store.entry import candidate_to_json
from tilewright._core.trial import Candidate
from tilewright._gpu.program import start_compiling, wait_for_binaries
from tilewright._triton.source import _without_comments
from tilewright.ops._conv.functions import WEIGHT_GRADIENT, weight_gradient
from tilewright.ops._framework.inspection import task_of
from tilewright.ops._framework.registry import OPS
from tilewright.ops._grouped import contiguous

FILE = FIXTURES / "pinned.json"
SOURCE = Path(tilewright.__file__).parent
H100 = DEVICES["h100"]
TRITON = "3.6.0"  # which the machine code is that of
GLUON_HELPERS = ("gluon", "ptx", "im2col", "clusters", "narrow")


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def last(*shape):
    return meta(*shape).to(memory_format=torch.channels_last)


def linear(m, n, k, activation, dtype=torch.float16):
    x, weight, bias, residual = (meta(*s, dtype=dtype) for s in ((m, k), (n, k), (n,), (m, n)))
    return ops.linear, (x, weight, bias), {"activation": activation, "residual": residual}


FP8, OFFSETS = meta(512, 4096, dtype=torch.float8_e4m3fn), meta(8, dtype=torch.int32)
INT8, ONE, ROWS = FP8.view(torch.int8), meta(1).float(), meta(2048, dtype=torch.int32)
HEADS, MASK = meta(2, 8, 1024, 128), meta(2, 1, 1024, 1024, dtype=torch.bool)
RESNET = {"activation": "add_relu", "residual": last(8, 64, 26, 26)}
# A function with its arguments, by position and by name.
SAMPLES = {
    "gelu": linear(200, 4096, 8192, "gelu"),
    "gelu in fp32": linear(16, 16, 16, "gelu", torch.float32),
    "gelu_tanh": linear(16, 16, 16, "gelu_tanh"),
    "silu": linear(16, 16, 16, "silu"),
    "relu": linear(16, 16, 16, "relu"),
    "addmm": (ops.addmm, (meta(16), meta(16, 16), meta(16, 16)), {"alpha": 2, "beta": 3}),
    "swapped": (ops.mm, (meta(900, 4096), meta(4096, 4096).T), {}),
    "paired": (ops.mm, (meta(4096, 4096), meta(4096, 4096).T), {}),
    "sliding": (ops.conv2d, (last(8, 64, 28, 28), meta(64, 1, 5, 5), None, 1, 2, 1, 64), {}),
    "unaligned": (ops.bmm, (meta(3, 1005, 1001).mT, meta(3, 1005, 1003)), {}),
    "fp8": (ops.scaled_mm, (FP8, FP8.T, meta(512, 32).float(), meta(32, 4).float()), {}),
    "int8": (ops.int8_mm, (INT8, INT8.T, ONE, ONE), {"bias": meta(512)}),
    "int4": (
        ops.mixed_mm,
        (meta(16, 4096), meta(1024, 4096, dtype=torch.int16), meta(32, 4096)),
        {"bias": meta(4096)},
    ),
    "zero points": (
        ops.mixed_mm,
        (meta(16, 4096), meta(1024, 4096, dtype=torch.int16), meta(32, 4096)),
        {"zero": meta(32, 4096, dtype=torch.int8)},
    ),
    "fp8 weights": (ops.mixed_mm, (meta(16, 4096), FP8.T, meta(512)), {"zero": meta(512)}),
    "fp8 experts": (
        ops.grouped_mm,
        (FP8, meta(8, 1024, 4096, dtype=FP8.dtype).mT, OFFSETS),
        {"scale_a": meta(512, 32).float(), "scale_b": meta(8, 32, 8).float()},
    ),
    "by rows": (ops.grouped_mm, (meta(2048, 512), meta(8, 1024, 512).mT, OFFSETS), {}),
    "along k": (ops.grouped_mm, (meta(2048, 512).T, meta(2048, 1024), OFFSETS), {}),
    "conv": (ops.conv2d, (last(8, 64, 28, 28), last(64, 64, 3, 3), meta(64)), RESNET),
    "stem": (ops.conv2d, (meta(8, 3, 64, 64), meta(64, 3, 7, 7), None, 2, 3), {}),
    "depthwise": (ops.conv2d, (meta(8, 64, 28, 28), meta(64, 1, 3, 3), None, 1, 1, 1, 64), {}),
    "transposed": (ops.conv_transpose2d, (last(8, 128, 28, 28), last(128, 64, 4, 4), None, 2), {}),
    "weights' gradient": (
        weight_gradient,
        (last(8, 64, 28, 28), last(8, 128, 28, 28), (3, 3), (1, 1), (1, 1), (1, 1), 1),
        {"channels_last": True},
    ),
    "gate": (
        ops.gated_linear,
        (meta(200, 4096), meta(2048, 4096), meta(2048, 4096), meta(2048)),
        {},
    ),
    "attention": (ops.attention, (HEADS, HEADS[:, :2], HEADS[:, :2], MASK), {}),
    "decoding": (ops.attention, (HEADS[:, :, :1], HEADS, HEADS, MASK[:, :, :1].half()), {}),
    "gathered": None,
}


def task_for(sample):
    if SAMPLES[sample] is None:
        name, tables = "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl", (ROWS, ROWS)
        tensors = (meta(700, 512), meta(8, 1024, 512), meta(2048, 1024))
        kind, name, options, *values = contiguous.by_rows(name, 128, *tensors, tables)
        return Forced(kind(name, options, values), H100).task
    function, args, kwargs = SAMPLES[sample]
    given = inspect.signature(function).bind(*args, **kwargs)
    given.apply_defaults()
    name = WEIGHT_GRADIENT if function is weight_gradient else function.__name__
    return task_of(name, given.arguments, H100)[0]


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def plan_digest(plan):
    """Covers what a launch is given at run time. Its constants show in the machine code."""
    kinds = (Pointer, Descriptor, Int, Float)
    launches = []
    for launch in plan.launches:
        given = (x for x in leaves(tuple(launch.args.values())) if isinstance(x, kinds))
        launches.append((launch.kernel.partition(":")[2], launch.grid, {**launch.options}, *given))
    return digest((launches, plan.scratch, plan.uses_counters))


def code_digest(binaries):
    """Covers the instructions, and not the names or line numbers that a binary also holds."""
    listings = []
    for binary in binaries:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.image)
            command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-raw", file.name]
            lines = subprocess.check_output(command, text=True).splitlines()
        listings.append([line.split() for line in lines if line.lstrip().startswith("/*")])
    assert all(listings)
    return digest(listings)


def describe(task, candidates):
    """The candidates are as the store has them."""
    plans = [
        task.plan(Candidate(c["backend"], c["family"], tuple(sorted(c["params"].items()))))
        for c in candidates
    ]
    jobs = [start_compiling(plan, H100) for plan in plans]
    codes = [code_digest(wait_for_binaries(futures, H100)) for futures in jobs]
    return {"key": task.key(), "plans": [*map(plan_digest, plans)], "code": codes}


def leaders(task):
    """Gives the model's first pick of each family; for a tiny problem, of all."""
    ranking = task.rank(("triton",), "default")
    picks = {
        e.candidate.family: e.candidate
        for e in reversed(ranking[: 1 if task.problem.flops < 2**14 else None])
    }
    return [*map(candidate_to_json, picks.values())]


def definitions(source=SOURCE):
    """Gives a digest of each definition that a kernel may use, without comments or docstrings."""
    files = [source / "_triton" / f"{name}.py" for name in GLUON_HELPERS]
    found = {}
    for file in sorted([*files, *source.glob("ops/*/kernels/*.py")]):
        text, digests = file.read_text(), {}
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
                name = getattr(node, "name", None) or ast.unparse(node.targets[0])
                digests[name] = digest(_without_comments(ast.get_source_segment(text, node)))[:6]
        found[str(file.relative_to(source))] = digests
    return found


def edited(before, now):
    """Names the definitions that have changed or gone. A new one is harmless until it is used."""
    return [
        f"{file}: {name}"
        for file, digests in before.items()
        for name, known in digests.items()
        if now.get(file, {}).get(name) != known
    ]


def lacks_a_new_version(edit, before):
    """Code outside an op's own folder may be that of any op."""
    folders = {name: f"ops/_{re.sub('_(weight|gradients|spans)$', '', name)}/" for name in before}
    owners = [name for name in before if edit.startswith(folders[name])] or before
    return any(name in OPS and OPS[name].version == before[name] for name in owners)


def pin_anew(is_same_code, keeps_results):
    before, samples = json.loads(FILE.read_text()), {}
    edits = [] if is_same_code or keeps_results else edited(before["definitions"], definitions())
    faults = [edit for edit in edits if lacks_a_new_version(edit, before["versions"])]
    for sample in SAMPLES:
        task, pin = task_for(sample), before["samples"].get(sample)
        is_kept = pin and pin["key"]["source"] == task.version
        candidates = pin["candidates"] if is_kept else leaders(task)
        samples[sample] = {"candidates": candidates, **describe(task, candidates)}
        if is_kept and samples[sample] != pin:
            print(f"{sample} has changed")
            space = [candidate_to_json(e.candidate) for e in task.rank(("triton",), "default")]
            is_usable = task.key() == pin["key"] and all(c in space for c in candidates)
            faults += [sample] * (not (keeps_results and is_usable))
    if faults:
        sys.exit(f"These have changed, but their ops' versions have not: {faults}")
    versions = {name: spec.version for name, spec in OPS.items()}
    parts = {"versions": versions, "samples": samples, "definitions": definitions()}
    lines = {
        n: ",\n".join(json.dumps({k: v})[1:-1] for k, v in part.items())
        for n, part in parts.items()
    }
    FILE.write_text("{" + ",\n".join(f'"{n}": {{\n{body}\n}}' for n, body in lines.items()) + "}\n")


if __name__ == "__main__":
    pin_anew("--same-code" in sys.argv, "--keep-results" in sys.argv)
