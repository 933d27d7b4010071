"""A program of its own finds the installed C++ package, and trains with no Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

import headrace as hr
from conftest import ROOT
from headrace._train.synthetic import click_log

BUILD = ROOT / "build" / "dev"


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.skipif(not BUILD.is_dir(), reason="it needs the build folder of `make setup`")
def test_the_factorization_machine(parquet, tmp_path):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    run(cmake, "--install", BUILD, "--component", "cpp", "--prefix", tmp_path / "prefix")
    run(
        cmake,
        "-S",
        ROOT / "examples/factorization_machine",
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}",
    )
    run(cmake, "--build", tmp_path / "build")

    log, chances = click_log(100_000, seed=0)
    train, test = parquet(log[:80_000]), parquet(log[80_000:])
    output = run(
        tmp_path / "build/factorization_machine",
        train,
        test,
        tmp_path / "tables",
        "click",
        "user_id",
        "item_id",
        "site",
        "history",
    )
    best = roc_auc_score(log["click"][80_000:], chances[80_000:])
    assert 0.7 < float(output.split()[1]) < best

    # Python opens what C++ saved.
    saved = hr.Embeddings.open(tmp_path / "tables", writable=True)
    assert saved.steps == -(-80_000 // 256)
    assert saved.tables["item_id"] == hr.Table(9, hr.Adagrad(0.1, initial_accumulator=1))
    assert saved.features["history"] == hr.Feature("history", pooling="mean")
    assert set(saved.ids("item_id").tolist()) == set(log["item_id"][:80_000].to_pylist())
