"""`tilewright report`"""

import json
from html.parser import HTMLParser

from helpers import DEVICE, FIXTURES, run_python

from tilewright._cases.options import Options
from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._tuner.keys import store_key
from tilewright._workloads import files

BUNDLE = FIXTURES / "bundle-format-1.jsonl"
MARKUP = '<script>alert("$x$")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.rows, self.text = set(), [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.rows += [""] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        self.rows[-1:] = [f"{row} {data}" for row in self.rows[-1:]]


def test_a_bundles_page_is_whole_and_self_contained(command, tmp_path):
    assert command(f"report --store {BUNDLE} -o {tmp_path / 'page.html'}")[0] == 0
    page = Page(tmp_path / "page.html")
    assert len(page.links) == 4 and all(link.startswith("data:image/png") for link in page.links)
    record = next(r for r in Bundle(BUNDLE) if any(c.backend == "torch" for c in r.trials))
    torch_us = min(t.time_us for t in record.trials.values() if t.candidate.backend == "torch")
    figures = f"{record.best.time_us:.1f}", f"{torch_us / record.best.time_us:.2f}x"
    assert any(set(figures) <= set(row.split()) for row in page.rows)


def test_names_and_errors_stay_text(command, store, tmp_path):
    fine = Trial(Candidate("triton", MARKUP), samples_us=(4.0,))
    failed = Trial(Candidate("triton", "other"), Status.COMPILE_ERROR, f"because {MARKUP}\ud800")
    key = {"op": "kernel", "kernel": MARKUP, "arguments": {}, "device": {"name": MARKUP}}
    trials = {trial.candidate: trial for trial in (fine, failed)}
    catalogue.merge(store, [Entry(key, trials, {Scope(("triton",), "default"): fine.candidate})])
    assert command(f"report -o {tmp_path / 'page.html'}")[0] == 0
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags and f"because {MARKUP}" in page.text


def test_an_empty_store_and_bad_paths(command, tmp_path):
    assert command(f"report -o {tmp_path / 'page.html'}")[0] == 0
    assert "no results yet" in Page(tmp_path / "page.html").text
    for line in (
        f"-o {tmp_path}/no/page.html",
        f"--store {tmp_path}/no",
        f"--store {BUNDLE} -o {BUNDLE}",
    ):
        assert command(f"report {line}")[0] == 2


PROGRAM = """
from collections import OrderedDict
import torch, tilewright
from torch import nn
blocks = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
layers = {"blocks": blocks, "<b>head": nn.Linear(16, 40, bias=False)}
model = tilewright.convert(nn.Sequential(OrderedDict(layers)))
device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.no_grad():
    for _ in range(5):
        model.to(device)(torch.ones(4, 16, device=device))
    tilewright.ops.mm(*torch.ones(2, 8, 8, device=device))
"""


def test_a_recorded_programs_gains_come_largest_first_with_a_total(command, store, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    work, page = tmp_path / "work.jsonl", tmp_path / "page.html"
    for _ in range(2):  # runs add up
        line = f"-m tilewright run --record {work} {script}"
        done = run_python(*line.split(), TILEWRIGHT_MODE="predict")
        assert done.returncode == 0 and "nothing" not in done.stderr, done.stderr
    ours, theirs = Candidate("triton", "made up"), Candidate("torch", "cublas")
    for item, times_us in zip(
        files.read(work, Options()), [(9.0, 10.0), (5.0, 12.0)], strict=False
    ):
        trials = {
            c: Trial(c, samples_us=(us,)) for c, us in zip((ours, theirs), times_us, strict=True)
        }
        winners = {Scope(("triton", "torch"), "default"): ours}
        catalogue.merge(store, [Entry(store_key(item.task(DEVICE)), trials, winners)])
    (gains,) = json.loads(command(f"report {work} -o {page} --json")[1])["gains"]
    assert [(row["layers"], row["calls"], row["saved_us"]) for row in gains["problems"]] == [
        (["<b>head"], 10, 70),
        (["blocks.0", "blocks.1", "blocks.2"], 30, 30),
        ([], 2, None),
    ]
    assert (gains["saved_us"], gains["torch_us"]) == (100, 420)
    shown = Page(page)
    assert "b" not in shown.tags and "blocks.* (3)" in shown.text and "(not tuned)" in shown.text
    assert any(row.split()[:2] == ["Total", "23.8%"] and "0.100" in row for row in shown.rows)
    assert "Saved 0.100 ms of PyTorch's 0.420 ms" in command(f"report {work} -o {page}")[1]


def test_a_workload_that_is_no_recording_is_refused(command, tmp_path):
    old = FIXTURES / "workload-format-1.jsonl"
    assert command(f"report {old} -o {tmp_path / 'page.html'}")[0] == 0
    counted = old.read_text().splitlines()[0][:-1] + ',"calls":"many"}'
    for text, cause in (("", "nothing was"), ("M,N,K\n1,2,3", "--record"), (counted, "`calls`")):
        (work := tmp_path / "work").write_text(text)
        status, _, error = command(f"report {work} -o {tmp_path / 'page.html'}")
        assert status == 2 and cause in error
    assert command(f"report {work} -o {work}")[0] == 2
