"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import WHERE, edit, run_python

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    """Each with the variables that are set for it."""
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        for place in (i for i, word in enumerate(words) if word.endswith("tilewright")):
            yield dict(word.split("=") for word in words[:place]), words[place + 1 :]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, tmp_path, store, new_compiler):
    (script := tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path(str(script))
    assert page == "performance-model.md" or list(store.rglob("*.json"))


@pytest.mark.parametrize("page", PAGES)
def test_a_page_opens_with_what_it_is_for_and_an_example(page):
    _, purpose, *others = PAGES[page].read_text().split("\n## ")[0].split("\n\n")
    assert not purpose.startswith("```") and any(other.startswith("```") for other in others)


def test_the_deployment_pages_commands_run_in_turn(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    for variables, words in commands("deployment.md"):
        if words[0] == "run":  # which replaces its process
            done = run_python("-m", "tilewright", *words, **variables)
            assert done.returncode == 0, done.stderr
        else:
            status, out, error = command(" ".join(words))
            assert status == 0 and "skipped" not in out, (words, out, error)
    assert "square(count=512)" in Path("report.html").read_text()


def test_the_kernel_guide_goes_from_one_config_to_a_shipped_file_and_a_check(
    command, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "library", tmp_path / "library"))
    *_, (_, tune), (_, export), (_, bundle), (_, check) = commands("kernel-guide.md")
    done = run_python("-m", "tilewright", *tune)
    assert done.returncode == 0, done.stderr
    assert [command(" ".join(words))[0] for words in (export, bundle)] == [0, 0]
    (diff,) = blocks("kernel-guide.md", "diff")
    for old, new in re.findall(r"^-(.*)\n\+(.*)", diff, re.M):
        edit(Path("kernels.py"), old, new)
    assert "tilewright" not in Path("kernels.py").read_text()
    # The interpreter's times mean nothing.
    options = ["--json", *["--slower", "10000"] * (WHERE.type == "cpu")]
    done = run_python("-m", "tilewright", check[0], *options, *check[1:])
    assert done.returncode == 0, done.stdout + done.stderr
    assert (json.loads(done.stdout)["calls"], json.loads(done.stdout)["compared"]) == (5, 2)


@pytest.mark.parametrize("page", PAGES)
def test_the_options_and_links_exist(command, page):
    for _, words in commands(page):
        assert words[0] in ("run", "check") or command(" ".join([*words, "--help"]))[0] == 0, words
    for name, anchor in re.findall(r"\]\(([^) #]*)#?([^) ]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
