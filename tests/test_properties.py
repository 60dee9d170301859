"""Any input gives the right result or our own error. The examples are the same in every run."""

import copy
import json
from dataclasses import replace
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from helpers import WHERE
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.nn import functional

import tilewright
from tilewright import ArgumentError, ops
from tilewright._cases.options import Options
from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store, entry_id
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._sweeps import files as sweep_files
from tilewright._workloads import files

FIXTURES = Path(__file__).parent / "fixtures"
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

scalars = st.sampled_from([None, True, 0, -1, 1, 3, 2**63, 10**400, 0.5, 1e999, "", "x", "bf16"])
junk = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner)
)


def places(value):
    """Every container in a document of JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 3)):
            yield value, key
            yield from places(value[key])


@st.composite
def damaged(draw, documents):
    """One value is replaced by any other, or is gone."""
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    found = list(places(document))
    container, key = found[draw(st.integers(0, len(found) - 1))]
    if draw(st.integers(0, 4)):
        container[key] = draw(junk)
    else:
        del container[key]
    return document


def lines_of(name):
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


def written(folder, content, name="file"):
    (path := Path(folder, name)).write_bytes(
        content if type(content) is bytes else content.encode()
    )
    return path


# Workloads

shapes = st.lists(st.tuples(*[st.integers(1, 2**20)] * 3), min_size=1, max_size=5, unique=True)


@seeded
@given(
    shapes,
    st.permutations(range(4)),
    st.sampled_from([",", ";", "\t", ", ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "Layers of 2 models", "sep=;"]),
    st.sampled_from(["{}", "{}.0", '"{}"', "{} "]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.booleans(),
)
def test_a_list_reads_alike_however_it_is_saved(sizes, order, comma, end, title, form, code, sums):
    rows = [("café", *sizes) for sizes in sizes]
    rows += [("Total", *map(sum, zip(*sizes, strict=True)))] * sums
    table = [("layer", "M", "n", "K"), *((row[0], *map(form.format, row[1:])) for row in rows)]
    text = end.join([title, *(comma.join(row[i] for i in order) for row in table)])
    with TemporaryDirectory() as folder:
        found = files.read(written(folder, text.encode(code)), Options())
    assert [case.sizes for case in found] == sizes


words = st.sampled_from([*'MNK,;\n\r"\t {}[]:#\0.-é', "M,N,K\n", "8", "1e5", "Total", "op", "bmm"])


@seeded
@given(st.binary(max_size=20) | st.lists(words, max_size=25).map("".join))
def test_any_text_is_a_table_or_is_refused(content):
    with TemporaryDirectory() as folder:
        path = written(folder, content, "h100.csv")
        for read in (lambda: files.read(path, Options()), lambda: sweep_files.read(path)):
            try:
                assert read()
            except ArgumentError as error:
                assert str(path) in str(error)


CONFIG = json.loads((FIXTURES / "llama-3-8b-config.json").read_text()) | {"num_hidden_layers": 1}


@settings(seeded, max_examples=300)
@given(damaged([*lines_of("workload-format-1.jsonl"), CONFIG, CONFIG | {"model_type": "other"}]))
def test_a_damaged_workload_gives_whole_problems_or_is_refused(line):
    with TemporaryDirectory() as folder:
        try:
            items = files.read(written(folder, json.dumps(line)), Options(tokens="2"))
        except ArgumentError:
            return
    for item in items:
        assert item.shape
        if item.op != "kernel":
            assert item.problem().flops > 0
            task = item.task(tilewright._core.device.DEVICES["h100"])
            assert all(e.time_us > 0 for e in task.rank(("triton", "torch"), "quick")[:1])


# Store entries and bundles

CANDIDATES = [Candidate("triton", "config", (("BLOCK", size),)) for size in (16, 32, 64)]
SCOPES = [Scope(("triton",), effort, "offer") for effort in ("quick", "default")]


@st.composite
def records(draw, names=("a", "b", "../c")):
    key = {"op": "kernel", "kernel": draw(st.sampled_from(names)), "arguments": {}}
    trials = {}
    for candidate in draw(st.lists(st.sampled_from(CANDIDATES), min_size=1, unique=True)):
        status = draw(st.sampled_from(Status)) if trials else Status.OK
        samples = st.lists(st.integers(1, 99).map(float), min_size=1, max_size=2).map(tuple)
        trials[candidate] = Trial(candidate, status, draw(st.text(max_size=3)), draw(samples))
    working = st.sampled_from([c for c, trial in trials.items() if trial.status is Status.OK])
    record = Entry(key, trials, draw(st.dictionaries(st.sampled_from(SCOPES), working, min_size=1)))
    return replace(record, disputed=draw(st.frozensets(st.sampled_from([*record.winners]))))


@seeded
@given(records(["a"]), records(["a"]))
def test_a_merge_loses_no_trial_and_no_doubt_and_can_be_read_back(old, new):
    merged = old.overlaid(new)
    assert merged.trials.keys() == old.trials.keys() | new.trials.keys()
    assert new.winners.items() <= merged.winners.items() and merged.overlaid(new) == merged
    for scope, winner in merged.winners.items():
        doubted = any(scope in r.disputed and r.winners[scope] == winner for r in (old, new))
        assert (scope in merged.disputed) == doubted
    assert Entry.from_json(json.loads(json.dumps(merged.to_json()))) == merged


@settings(seeded, max_examples=50)
@given(st.lists(records(), min_size=1, max_size=5), st.data())
def test_a_bundle_holds_its_store_and_any_cut_is_refused(given, data):
    names = sorted({entry_id(record.key) for record in given})
    expected = [reduce(Entry.overlaid, [r for r in given if entry_id(r.key) == n]) for n in names]
    with TemporaryDirectory() as folder:
        catalogue.merge(Path(folder, "store"), given)
        catalogue.export(Path(folder, "store"), path := Path(folder, "bundle"), bool)
        assert list(Bundle(path)) == expected == [Bundle(path).find(name) for name in names]
        content = path.read_bytes().rstrip()
        ends = [place + 1 for place, byte in enumerate(content) if byte == ord("\n")]
        path.write_bytes(
            content[: data.draw(st.sampled_from(ends) | st.integers(0, len(content) - 1))]
        )
        with pytest.raises(ArgumentError):
            list(Bundle(path))


HEADER, *ENTRIES = lines_of("bundle-format-1.jsonl")
HEADER |= {"entries": 1, "last": ENTRIES[0]["id"]}


@pytest.fixture
def run(command):
    """A command ends well, or with one line of ours."""

    def run(line):
        status, _, error = command(line)
        assert status == 0 or (status == 2 and error.splitlines()[-1].startswith("tilewright: "))

    return run


@seeded
@given(damaged([[HEADER, ENTRIES[0]]]))
def test_a_damaged_bundle_is_read_or_refused(run, lines):
    with TemporaryDirectory() as folder:
        path = written(folder, "\n".join(map(json.dumps, lines)))
        run(f"cache list --store {path}")
        run(f"cache import {path} --store {folder}/store")


@settings(seeded, max_examples=200)
@given(damaged(ENTRIES))
def test_a_damaged_entry_is_read_or_passed_over(run, entry):
    with TemporaryDirectory() as folder:
        key = entry["key"] if isinstance(entry.get("key"), dict) else {}
        (path := Store(Path(folder)).path(key)).write_text(json.dumps(entry))
        record = Store(Path(folder)).load(key)
        assert all(record.trials[winner].time_us > 0 for winner in record.winners.values())
        for line in ("list", f"show {path.stem}", f"export {folder}/bundle", "prune --stale"):
            run(f"cache {line} --store {folder}")


# The ops' arguments

FLOATS = (torch.float32, torch.half, torch.bfloat16)
FP8 = torch.float8_e4m3fn
extents = st.sampled_from([0, 1, 1, 2, 3, 3, 8, 8, 17])


@st.composite
def tensors(draw, shape, dtype):
    """Of small integers, so that every sum is exact. Now and then its shape or type is wrong."""
    match draw(st.integers(0, 23)):
        case 21:
            shape = draw(st.lists(extents, max_size=4))
        case 22:
            dtype = draw(st.sampled_from([*FLOATS, FP8, torch.int8, torch.int32, torch.bool]))
        case 23:
            shape = [size + (axis == len(shape) - 1) for axis, size in enumerate(shape)]
    strides, covered = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = covered * draw(st.sampled_from([1, 1, 1, 2, 0]))
        covered = max(covered, strides[axis] * shape[axis])
    offset = draw(st.integers(0, 1))
    memory = torch.randint(-1, 2, (offset + covered,), generator=torch.Generator().manual_seed(0))
    return memory.to(WHERE).to(dtype).as_strided(shape, strides, offset)


def optional(shape, dtype):
    return st.none() | tensors(shape, dtype)


def groups_of(a, b, offs):
    ends = offs.clamp(0, len(a)).cummax(0).values
    owners = torch.bucketize(torch.arange(len(a), device=WHERE), ends, right=True)
    return torch.einsum("mk,mkn->mn", a, torch.cat([b, b.new_zeros(1, *b.shape[1:])])[owners])


def scaled(a, b, scale_a, scale_b, bias):
    scale_a, scale_b = (a.new_ones(1) if s is None else s for s in (scale_a, scale_b))
    by_row = scale_a.flatten()[:, None] if a.dim() > 1 else scale_a.flatten()
    result = a @ b * by_row * scale_b.flatten()
    return result if bias is None else result + bias


def dequantised(a, b, scale, bias, group_size):
    if scale is not None and scale.dim() == 2 and len(scale) != 1:
        scale = scale.repeat_interleave(group_size or len(b) // max(len(scale), 1), 0)[: len(b)]
    return scaled(a, b if scale is None else b * scale, None, None, bias)


def convolved(x, weight, **knobs):
    """PyTorch's result has no channels if the input has none, so a channel of zeros is added."""
    return functional.conv2d(*(functional.pad(t, (0, 0, 0, 0, 0, 1)) for t in (x, weight)), **knobs)


def fused(product):
    def function(*args, bias, residual, **kwargs):
        result = product(*args, **kwargs)
        if bias is not None:
            result = result + (bias if product is functional.linear else bias[:, None, None])
        return result.relu() if residual is None else result.relu() + residual

    return function


@st.composite
def calls(draw, name):
    """The arguments by position and by name, and a function of them in PyTorch's operations."""
    (g, m, n, k), dtype = draw(st.tuples(*[extents] * 4)), draw(st.sampled_from(FLOATS))
    a, b, bias = tensors((m, k), dtype), tensors((k, n), dtype), optional((n,), dtype)
    args, kwargs, reference = (a, b), {}, getattr(torch, name, None)
    if name == "bmm":
        args = (tensors((g, m, k), dtype), tensors((g, k, n), dtype))
    elif name == "addmm":
        args = (tensors(draw(st.sampled_from([(n,), (m, n), (m, 1), ()])), dtype), a, b)
        kwargs = dict.fromkeys(("alpha", "beta"), st.sampled_from([0, 1, -2]))
    elif name == "linear":
        args, reference = (
            (tensors((g, m, k), dtype), tensors((n, k), dtype)),
            fused(functional.linear),
        )
        kwargs = {"bias": bias, "residual": optional((m, n), dtype)}
    elif name in ("scaled_mm", "int8_mm"):
        narrow, scale = (FP8, tensors) if name == "scaled_mm" else (torch.int8, optional)
        args = (tensors((m, k), narrow), tensors((k, n), narrow))
        args += (scale((m, 1), torch.float32), scale((n,), torch.float32))
        kwargs, reference = {"bias": bias}, scaled
    elif name == "mixed_mm":
        group = draw(st.sampled_from([None, 2, 8]))
        scale = optional((-(-k // group) if group else 1, n), torch.half)
        args = (tensors((m, k), torch.half), tensors((k, n), torch.int8), scale)
        kwargs, reference = {"bias": bias, "group_size": st.just(group)}, dequantised
    elif name == "grouped_mm":
        ends = st.lists(st.integers(0, m), min_size=g, max_size=g).map(sorted)
        offs = ends.map(lambda ends: torch.tensor(ends, dtype=torch.int32, device=WHERE))
        args, reference = (a, tensors((g, k, n), dtype), offs), groups_of
    elif name == "conv2d":
        taps = draw(st.tuples(*[st.integers(1, 2)] * 2))
        args = (tensors((min(g, 2), k, m, 3), dtype), tensors((n, k, *taps), dtype))
        kwargs = dict.fromkeys(("stride", "dilation"), st.sampled_from([1, 1, 1, 2, (2, 1), 0]))
        kwargs |= {"padding": st.sampled_from([0, 1, "valid"]), "bias": bias}
        kwargs, reference = kwargs | {"residual": optional((1,), dtype)}, fused(convolved)
    return draw(st.tuples(*args)), draw(st.fixed_dictionaries(kwargs)), reference


def exactly(value):
    is_values = torch.is_tensor(value) and (value.dtype is not torch.int32 or value.dim() != 1)
    return value.double() if is_values else value


NAMES = ["mm", "bmm", "addmm", "linear", "scaled_mm", "int8_mm", "mixed_mm", "grouped_mm", "conv2d"]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", NAMES)
@settings(seeded, max_examples=60)
@given(st.data())
def test_an_op_gives_the_right_result_or_names_the_argument(name, backend, new_compiler, data):
    args, kwargs, reference = data.draw(calls(name))
    activation = {"activation": "relu"} if name in ("linear", "conv2d") else {}
    try:
        with tilewright.settings(mode="predict", backends=backend):
            found = getattr(ops, name)(*args, **kwargs, **activation)
    except ArgumentError as error:
        assert str(error).startswith(f"{name}: `")
    except tilewright.NoKernelError:
        assert args[0].dtype not in FLOATS
    else:
        expected = reference(*map(exactly, args), **{n: exactly(v) for n, v in kwargs.items()})
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "dtype"), [("linear", torch.bool), ("bmm", FP8), ("conv2d", FP8)])
def test_a_type_that_pytorch_cannot_multiply_either_is_named(name, dtype):
    shape = (2,) * {"linear": 2, "bmm": 3, "conv2d": 4}[name]
    with pytest.raises(ArgumentError, match=str(dtype)):
        getattr(ops, name)(*torch.ones(2, *shape, device=WHERE).to(dtype))
