"""Every Python snippet of the manual runs, on a synthetic click log."""

import re
import runpy

import pytest

from conftest import ROOT
from headrace._train.synthetic import click_log

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in PAGES
    # test_three_days.py runs this one's snippets in order, with its commands.
    if page.name != "serving.md"
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, parquet, tmp_path, monkeypatch):
    log, _ = click_log(4000, seed=0)
    parquet(log[:3000], "clicks.parquet")
    parquet(log[3000:], "validation.parquet")
    monkeypatch.chdir(tmp_path)
    exec(compile(SNIPPETS[name], name, "exec"), {"__name__": "snippet"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks/chart.py"))
    bars = chart["ratios"]((ROOT / "docs/performance.md").read_text())
    assert (ROOT / "docs/ratios.svg").read_text() == chart["draw"](bars)
