"""Runs docs/serving.md from top to bottom, on three synthetic days."""

import contextlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq

from conftest import ROOT
from headrace._train.synthetic import click_log


def write_days(rows=3000):
    log, _ = click_log(3 * rows, seed=1)
    rng = np.random.default_rng(0)
    is_phone = rng.random(len(log)) < 0.3 + 0.4 * log["click"].to_numpy()
    later = log.append_column("device", [np.where(is_phone, "phone", "desk")])
    for index, day in enumerate(["monday", "tuesday", "wednesday"]):
        pq.write_table((later if index else log).slice(index * rows, rows), f"{day}.parquet")


def serve(stack, words):
    """Returns the server's address. The page's own port may be taken."""
    command = [sys.executable, "-m", *("0" if word == "8000" else word for word in words)]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    return re.search(r"http://[\d.:]+", server.stdout.readline())[0]


def test_the_servers_answers_follow_the_daily_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days()
    page, names, address = (ROOT / "docs/serving.md").read_text(), {}, None
    with contextlib.ExitStack() as stack:
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", address), names)
                if "rows" not in names:
                    rows = pq.read_table("wednesday.parquet")[:100].to_pylist()
                    first = names["ask"](rows, {})
                continue
            for words in map(shlex.split, code.splitlines()):
                if words[-1] == "&":
                    address = serve(stack, words[:-1])
                else:
                    cli(*words[1:])
        last = names["answer"]
        without_device = names["ask"]([row | {"device": None} for row in rows], {})
    assert (first["version"], last["version"]) == ("1", "3")
    for other in (first, without_device):
        assert not np.allclose(other["scores"]["click"], last["scores"]["click"], rtol=1e-3)
