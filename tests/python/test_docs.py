"""Every example of the manual runs, on the sample data. MkDocs checks the links inside docs/."""

import json
import re
import runpy
import sys

import pytest

from conftest import ROOT
from headrace._train.samples import sample_files
from pages import Reader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def samples():
    return sample_files(3000, seed=0)


# test_three_days.py follows serving.md.
@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "serving.md"], ids=lambda page: page.name
)
def test_examples(page, samples, cli, tmp_path, monkeypatch):
    for name, content in samples.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Reader(cli) as reader:
        # Another page may give the same name to a module of its own.
        reader.callback(lambda: [sys.modules.pop(x.stem, None) for x in tmp_path.glob("*.py")])
        reader.follow(page)
    # curl succeeds even when the server refuses the request.
    answers = [json.loads(text) for text in reader.printed if text.startswith('{"')]
    assert not [answer for answer in answers if "error" in answer]


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_into_the_manual(name):
    links = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", (ROOT / name).read_text())
    for target, anchor in links:
        path = ROOT / (target or name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks/chart.py"))
    bars = chart["ratios"]((ROOT / "docs/performance.md").read_text())
    assert (ROOT / "docs/ratios.svg").read_text() == chart["draw"](bars)
