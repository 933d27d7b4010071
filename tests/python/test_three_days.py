"""Follows docs/serving.md from top to bottom, on the sample data."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from conftest import ROOT
from headrace._train.samples import sample_files
from pages import Reader


class Client(Reader):
    """Asks about Wednesday's rows as soon as it can, while Monday's model is being served."""

    first = None

    def run(self, language, title, code):
        super().run(language, title, code)
        if self.first is None and "ask" in self.names:
            rows = pq.read_table("wednesday.parquet")[:100].to_pylist()
            self.first = self.names["ask"](rows, {})


@pytest.mark.slow
def test_the_servers_answers_follow_the_daily_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("clicks.parquet").write_bytes(sample_files(9000, seed=0)["clicks.parquet"])
    with Client(cli) as client:
        client.follow(ROOT / "docs/serving.md")
        ask, rows, last = (client.names[name] for name in ("ask", "rows", "answer"))
        without_device = ask([row | {"device": None} for row in rows], {})
    assert (client.first["version"], last["version"]) == ("1", "3")
    for other in (client.first, without_device):
        assert not np.allclose(other["scores"]["click"], last["scores"]["click"], rtol=1e-3)
