"""A chain of delta exports means what a full export of the same tables does."""

import gc
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace._recipe.export_chain import Link
from headrace._recipe.export_folder import open_export, read_export, write_export
from headrace._storage.storage import open_storage
from helpers import run_python

STORED = Path(__file__).with_name("stored") / "2"


def publish(folder, tables, parent=None, dtype=None):
    """Exports tables, given as {name: (ids, rows)}, beside a dense model that does not matter."""
    declared = {name: hr.Table(rows.shape[1]) for name, (_, rows) in tables.items()}
    embeddings = hr.Embeddings(declared, {name: hr.Feature(name) for name in tables})
    for name, (ids, rows) in tables.items():
        embeddings.write(name, ids, rows)
    embeddings.save(saved := folder.with_name("saved"))
    export = read_export(Link(STORED / "model/export"))
    write_export(open_storage(folder), export, saved, dtype, parent=parent)
    shutil.rmtree(saved)
    return folder


def rows_of(embeddings):
    found = {}
    for name, stats in embeddings.stats().items():
        ids = embeddings.ids(name)
        assert stats["rows"] == len(ids)
        found[name] = (ids.tolist(), embeddings.read(name, np.arange(-1, 70)).tolist())
    return found


def listed(cli, folder):
    return json.loads(cli("tables", "list", folder, "--json"))["tables"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from([None, "float16", "bfloat16", "int8"]))
def test_any_changes_give_the_full_exports_rows(tmp_path_factory, seed, dtype):
    root, rng = tmp_path_factory.mktemp("chain"), np.random.default_rng(seed)
    weights, kept = {}, {}
    served = parent = None
    for day in range(7):
        for name in "abc":
            event = rng.choice(["new", "wider", "narrower", "gone", "rows"], p=[0.07] * 4 + [0.72])
            if name not in weights or event == "new":
                weights[name], kept[name] = rng.normal(size=(64, 3)), rng.random(64) < 0.7
            elif event == "wider":
                weights[name] = np.pad(weights[name], [(0, 0), (0, 2)])
            elif event == "narrower":
                weights[name] = weights[name][:, :2]
            elif event == "gone" and name != "a":
                del weights[name]
                continue
            share = rng.choice([0, 0.03, 0.5])
            weights[name][rng.random(64) < share] += 1
            kept[name] ^= rng.random(64) < share
        tables = {name: (np.flatnonzero(kept[name]), x[kept[name]]) for name, x in weights.items()}
        expected = rows_of(
            open_export(publish(root / f"full-{day}", tables, dtype=dtype)).embeddings
        )
        parent = publish(root / str(day), tables, parent, None if parent else dtype)
        if rng.random() < 0.7:
            old, before = served, served and rows_of(served.embeddings)
            served = open_export(parent, previous=old)
            assert rows_of(served.embeddings) == expected
            assert old is None or rows_of(old.embeddings) == before
    mapped = hr.Embeddings.open(parent / "tables")
    mapped.save(root / "copy")
    for embeddings in (
        open_export(parent).embeddings,
        mapped,
        hr.Embeddings.open(root / "copy"),
        hr.Embeddings.open(parent / "tables", writable=True),
    ):
        assert rows_of(embeddings) == expected


@pytest.mark.slow
def test_a_delta_costs_what_it_holds_and_memory_stays_level(cli, tmp_path):
    rng, ids = np.random.default_rng(0), np.arange(40_000)
    rows = rng.normal(size=(len(ids), 16)).astype(np.float32)
    served = open_export(publish(tmp_path / "0", {"a": (ids, rows)}))
    plain = served.embeddings.stats()["a"]["bytes"]
    for day in range(1, 51):
        rows[rng.choice(400, 200, replace=False)] += 1
        ids[-100:] += 100
        publish(tmp_path / str(day), {"a": (ids, rows)}, tmp_path / str(day - 1))
        if day % 10 not in (4, 5):
            before = bytes_read()
            served = open_export(tmp_path / str(day), previous=served)
            assert bytes_read() - before < size_of(tmp_path / "0") / 20
    table = listed(cli, tmp_path / "50")["a"]
    assert (table["rows"], table["removed"]) == (300, 100)
    np.testing.assert_array_equal(served.embeddings.read("a", ids), rows)
    assert served.embeddings.stats()["a"]["bytes"] - plain < 2 * 600 * 17
    gc.collect()
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) < 16


@pytest.fixture
def versions(tmp_path):
    """Version n has changed the row of id n, and removed that of id 10 + n."""
    rows, root = np.ones((20, 2)), tmp_path / "versions"
    root.mkdir()
    for n in (1, 2, 3):
        rows[n] = -n
        ids = np.setdiff1d(np.arange(20), np.arange(11, 11 + n))
        publish(root / str(n), {"a": (ids, rows[ids])}, root / str(n - 1) if n > 1 else None)
    return root


@pytest.mark.parametrize("fault", ["missing", "other", "part", "manifest", "unfinished"])
def test_a_broken_chain_is_named_and_harms_nothing(versions, fault):
    served = open_export(versions / "1")
    before, named = rows_of(served.embeddings), versions / "2"
    if fault in ("missing", "other"):
        named.rename(versions / "gone")
        if fault == "other":
            publish(named, {"a": (np.arange(2), np.ones((2, 2)))}, versions / "1")
    elif fault == "unfinished":
        (named := named / "export.json").unlink()
    else:
        [named] = named.glob("tables/*.safetensors" if fault == "part" else "tables/*.json")
        named.write_bytes(named.read_bytes()[:-1] + b"?")
    for previous in (served, None):
        with pytest.raises(hr.CheckpointError, match=re.escape(str(named))):
            open_export(versions / "3", previous=previous)
    assert rows_of(served.embeddings) == before


def test_versions_may_be_moved_and_renumbered(versions, tmp_path):
    expected = rows_of(open_export(versions / "3").embeddings)
    moved = versions.rename(tmp_path / "moved")
    assert rows_of(open_export(moved / "3").embeddings) == expected
    for n in (3, 2, 1):
        (moved / str(n)).rename(moved / str(n + 1))
    assert rows_of(open_export(moved / "4").embeddings) == expected
    assert rows_of(hr.Embeddings.open(moved / "4/tables")) == expected


def test_a_fold_needs_no_pytorch_and_stands_in_for_its_chain(cli, versions, tmp_path):
    expected = rows_of(open_export(versions / "3").embeddings)
    code = """
        import sys
        sys.modules["torch"] = sys.modules["onnxruntime"] = None
        from headrace._cli.main import main
        sys.exit(main(["export", sys.argv[1], "--output", sys.argv[2]]))
    """
    run_python(code, versions / "2", tmp_path / "folded")
    for n in "12":
        shutil.rmtree(versions / n)
    (tmp_path / "folded").rename(versions / "2")
    assert rows_of(open_export(versions / "3").embeddings) == expected
    cli("export", versions / "3", "--output", versions / "4")
    later = publish(versions / "5", {"a": (np.array([0]), np.ones((1, 2)))}, versions / "4")
    assert listed(cli, later)["a"]["rows"] == 0
    assert open_export(later).embeddings.ids("a").tolist() == [0]
    cli("export", versions / "3", "--output", tmp_path / "small", "--tables", "int8")
    assert listed(cli, tmp_path / "small")["a"]["dtype"] == "int8"


def test_an_erased_id_leaves_the_whole_chain_and_the_next_update(cli, versions):
    cli("export", versions / "2", "--output", versions / "folded")
    served = open_export(versions / "3")
    cli("tables", "erase", versions / "2", "--table", "a", "--stored", "--ids", 0, 3)
    for name in ("1", "2", "3", "folded"):
        assert not {0, 3} & {*open_export(versions / name).embeddings.ids("a")}
    later = publish(versions / "4", {"a": (np.array([5]), np.ones((1, 2)))}, versions / "3")
    assert open_export(later, previous=served).embeddings.ids("a").tolist() == [5]


def test_a_parent_must_be_an_export(cli, tmp_path):
    run, output = STORED / "model/run", tmp_path / "new"
    assert "export.json" in cli("export", run, "--output", output, "--parent", run, status=2)
    assert not output.exists()


def test_a_delta_of_proximal_rows_with_state_is_not_mapped(tmp_path):
    embeddings = hr.Embeddings({"a": hr.Table(2, hr.Proximal(0.1, l2=1))}, {})
    embeddings.save(tmp_path / "0")
    embeddings.write("a", [1], [[1, 1]])
    embeddings.save(tmp_path / "1", parent=tmp_path / "0")
    with pytest.raises(hr.CheckpointError, match="cannot be mapped"):
        hr.Embeddings.open(tmp_path / "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "exporting", "tolerance"),
    [([], [], 1e-5), (["--set", "table.dtype=float16"], ["--tables", "int8"], 1e-2)],
    ids=["defaults", "quantised"],
)
def test_warm_starts_give_small_deltas(cli, parquet, tmp_path, training, exporting, tolerance):
    rng = np.random.default_rng(0)

    def log(users, *columns):
        ids = rng.permutation(np.repeat(np.arange(users), 8))
        others = {name: rng.integers(5, size=len(ids)).astype(str) for name in columns}
        clicks = rng.random(len(ids)) < 0.2 + 0.6 * (ids % 2)
        return parquet({"click": clicks, "user_id": np.char.add("u", ids.astype(str)), **others})

    test = log(2000, "site", "city")
    days = [
        [log(2000, "site"), "--label", "click", "--epochs", 1, *training],
        [log(20, "site", "city"), "--warm-start", tmp_path / "run-0"],
        [log(20, "site", "city"), "--warm-start", tmp_path / "run-1", "--ignore", "site"],
    ]
    days[2] += ["--set", "model.dim=24"]
    for day, options in enumerate(days):
        run, folder = tmp_path / f"run-{day}", tmp_path / str(day)
        cli("train", "--output", run, "--data", *options)
        if day == 0:
            cli("export", run, "--output", folder, *exporting)
            predictor = hr.Predictor(folder)
            continue
        cli("export", run, "--output", folder, "--parent", tmp_path / str(day - 1))
        tables = listed(cli, folder)
        assert 0 < tables["user_id"]["rows"] <= 20
        assert 0 < tables["user_id:wide"]["rows"] <= 20
        predictor.update(folder)
    assert ("site" in tables, "city" in tables, tables["user_id"]["dim"]) == (False, True, 24)
    cli("export", run, "--output", full := tmp_path / "full", *exporting)
    scores = predictor.predict(test)["click"]
    np.testing.assert_array_equal(scores, hr.Predictor(full).predict(test)["click"])
    cli("predict", run, "--data", test, "--output", tmp_path / "scores")
    expected = pq.read_table(tmp_path / "scores")["click_score"]
    np.testing.assert_allclose(scores, expected, atol=tolerance)
    assert cli("evaluate", folder, "--data", test) == cli("evaluate", full, "--data", test)
