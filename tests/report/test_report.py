"""`tilewright report`"""

from html.parser import HTMLParser

from helpers import FIXTURES

from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Candidate, Status, Trial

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
