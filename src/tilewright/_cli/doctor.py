"""`tilewright doctor` checks the installation."""

import os
import platform
import re
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import typer

import tilewright
from tilewright._cli.options import AsJson, StoreFolder
from tilewright._cli.output import print_json, print_table
from tilewright._core import settings
from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.folder import UNREADABLE, builds_of, card_name, holds_on, read_entry

OLDEST_VERSIONS = {"torch": (2, 11), "triton": (3, 6), "numpy": (1, 26)}


class Finding(NamedTuple):
    check: str
    status: str  # ok, note or problem
    detail: str


def doctor(store: StoreFolder = None, as_json: AsJson = False) -> None:
    """Check versions, the card, the compiler, our patches and the store. A problem exits with 1."""
    findings = [
        Finding("tilewright", "ok", tilewright.__version__),
        Finding("python", "ok", platform.python_version()),
        *map(_package, OLDEST_VERSIONS),
    ]
    can_run = all(finding.status == "ok" for finding in findings)
    if can_run:
        findings += _card_and_compiler()
        findings += _patches()
    findings += _variables()
    with settings.settings(store=store):
        findings += _settings_and_store(can_run)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table("tilewright doctor", [finding._asdict() for finding in findings])
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)


def _package(name: str) -> Finding:
    try:
        version = str(import_module(name).__version__)
    except (ImportError, OSError) as error:
        return Finding(name, "problem", f"cannot be imported: {error}")
    oldest = OLDEST_VERSIONS[name]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        return Finding(name, "problem", f"{version}; {oldest[0]}.{oldest[1]} or later is needed")
    return Finding(name, "ok", version)


def _card_and_compiler() -> Iterator[Finding]:
    from tilewright._cases.cases import Case
    from tilewright._core.model.calibration import constants_for
    from tilewright._gpu.probe import find_card, interpreting
    from tilewright._gpu.workers import usable_cores
    from tilewright._tuner.buckets import choose

    card, where = find_card(None)
    if where:
        smem, l2 = card.smem_bytes // 1024, card.l2_bytes // 2**20
        detail = f"{card.name}: {card.sm_count} SMs, {smem} KiB shared memory, {l2} MiB L2"
        yield Finding("card", "ok", detail)
    elif interpreting():
        yield Finding("card", "note", "TRITON_INTERPRET is set: kernels run in the interpreter")
    else:
        yield Finding("card", "note", "no supported GPU: ops run PyTorch's own, and tune predicts")
    constants = constants_for(card)
    advice = "; `tilewright calibrate` fits them to this card" * (constants.uncertainty > 1)
    yield Finding("model", "note" if advice else "ok", f"constants: {constants.origin}{advice}")
    task = Case("mm", (256, 256, 256), "fp16").task(card)
    try:
        with settings.settings(backends="triton", effort="quick"):
            choice = choose(task, None)
        if where:
            harness = task.harness(where)
            if fault := harness.check(harness.bind(choice.candidate)):
                raise RuntimeError(fault)
    except RuntimeError as error:
        yield Finding("kernel", "problem", str(error))
    else:
        done = "compiled, ran and is right" if where else f"compiled for {card.name}"
        yield Finding("kernel", "ok", f"a test kernel {done}; {usable_cores()} cores can compile")


def _patches() -> list[Finding]:
    from tilewright._cli.patch_trials import try_all

    # Those settings would refuse some of the trials' calls.
    with settings.settings(bitwise=False, batch_invariant=False):
        tried = list(try_all())
    lost = [Finding("patches", "problem", str(patch)) for patch in tried if patch.fault]
    return lost or [Finding("patches", "ok", f"all {len(tried)} work with these libraries")]


def _variables() -> Iterator[Finding]:
    for variable in sorted(os.environ):
        prefix, _, name = variable.upper().partition("_")
        if prefix == "TILEWRIGHT" and (name not in settings.VARIABLES or not variable.isupper()):
            near = get_close_matches(name, settings.VARIABLES, n=1)
            hint = f"; did you mean TILEWRIGHT_{near[0]}?" if near else ""
            yield Finding("settings", "problem", f"{variable} is set, and nothing reads it{hint}")


def _bundle(path: Path, can_run: bool) -> Finding:
    try:
        keys = [entry.key for entry in Bundle(path)]
    except tilewright.ArgumentError as error:
        return Finding("bundle", "problem", str(error))
    if not keys:
        return Finding("bundle", "problem", f"{path} is empty")
    here = _platform_here() if can_run else None
    usable = sum(holds_on(key, here) for key in keys) if here else 0
    if not usable:
        theirs = "; ".join(sorted(set(map(_platform_name, keys))))
        ours = _platform_name(here) if here else "no supported GPU"
        problem = f"{path} has results only for {theirs}, and this is {ours}"
        return Finding("bundle", "problem", problem)
    return Finding("bundle", "ok", f"{len(keys)} results in {path}, {usable} for here")


def _platform_here() -> dict[str, Any] | None:
    import torch

    from tilewright._gpu.probe import current_gpu, probe
    from tilewright._tuner.keys import platform_key

    card = probe(current_gpu() or torch.device("cpu"))
    return platform_key(card) if card else None


def _platform_name(key: dict[str, Any]) -> str:
    card = key.get("device")
    sms = card.get("sm_count") if isinstance(card, dict) else None
    return f"{card_name(key)} ({sms} SMs), {builds_of(key)}"


def _settings_and_store(can_run: bool) -> Iterator[Finding]:
    try:
        config = settings.current()
    except tilewright.ArgumentError as error:
        yield Finding("settings", "problem", str(error))
        return
    backends = ",".join(config.backends)
    said = f"mode={config.mode} backends={backends} effort={config.effort}"
    yield Finding("settings", "ok", said + (" buckets=1" if config.buckets else ""))
    nearest = next(path for path in (config.store, *config.store.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield Finding(
            "store", "problem", f"{config.store} cannot be written: results will not last"
        )
    for bundle in config.bundle:
        yield _bundle(bundle, can_run)
    entries = catalogue.paths(config.store).values()
    yield Finding("store", "ok", f"{len(entries)} results in {config.store}")
    for path in entries:
        try:
            read_entry(path)
        except UNREADABLE as error:
            yield Finding("store", "problem", f"{path.name} is ignored: {error!r}")
