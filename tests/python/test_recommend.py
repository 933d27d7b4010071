"""`headrace recommend`, and retrieval models in exports, `Predictor` and the server."""

import contextlib
import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace._cli.main import main
from headrace._recipe import item_index
from headrace._train.run_folder import RunFolder
from headrace.torch._retriever import Retriever
from serving import EXPORT, eventually, serving

COMMANDS = """
prepare --events events.parquet --user user --item item --time time --negatives 2 --output rows
train --data rows/train --target item --model sasrec --epochs 1 --output retrieval-run
recommend retrieval-run --data rows/test --k 10 --keep user --output top.parquet
train --data rows/train --label label --ignore time --epochs 1 --output ranking-run
export retrieval-run --output retrieval
export ranking-run --output ranking
items retrieval --output items.parquet
"""
NAMES = [f"tea-{number}" for number in range(80)]
ROWS = [
    {"user": 7, "history": ["tea-1", "tea-4"]},
    {"user": 10**12, "history": []},
    {"user": None, "history": None},
    {"user": 3, "history": ["never seen", None, "tea-9"]},
    # Longer than the model reads, and it leaves only five items.
    {"user": 4, "history": NAMES[5:]},
]


def run(*words):
    assert main([str(word) for word in words]) == 0


@pytest.fixture(scope="module")
def teas(tmp_path_factory):
    """The folder in which COMMANDS have run, on synthetic events."""
    folder, random = tmp_path_factory.mktemp("teas"), np.random.default_rng(0)
    users = np.repeat(np.arange(100), 8)
    items = (users * 7 + random.integers(1, 3, (100, 8)).cumsum(axis=1).ravel()) % len(NAMES)
    events = {"user": users, "item": np.array(NAMES)[items], "time": np.arange(len(users))}
    pq.write_table(pa.table(events), folder / "events.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "users.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in COMMANDS.strip().splitlines():
            run(*line.split())
    return folder


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """A two-tower run without a history, with 3,000 integer items, and its indexed export."""
    folder, random = tmp_path_factory.mktemp("towers"), np.random.default_rng(1)
    items = np.arange(6000) % 3000 - 1
    rows = {"user": items % 40, "age": random.random(6000), "item": items, "brand": items % 7}
    pq.write_table(pa.table(rows), folder / "rows.parquet")
    pq.write_table(pa.table(rows).select(["user", "age"])[:50], folder / "users.parquet")
    settings = ["item_columns=[brand]", "features={user: id, age: number}", "model.dim=4"]
    flags = ["--target", "item", "--epochs", 1, "--batch-size", 1000, "--set", *settings]
    run("train", "--data", folder / "rows.parquet", *flags, "--output", folder / "run")
    with indexing():
        run("export", folder / "run", "--output", folder / "export")
    return folder


@contextlib.contextmanager
def indexing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item_index, "MIN_ITEMS", 1000)
        yield


@pytest.fixture
def recommend(cli, tmp_path):
    def call(model, data, *flags):
        output = tmp_path / "top.parquet"
        cli("recommend", model, "--data", data, "--output", output, "--overwrite", *flags)
        return pq.read_table(output).to_pydict()

    return call


def assert_same(found, expected):
    assert found["items"] == expected["items"]
    for ours, theirs in zip(found["scores"], expected["scores"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_ranking_model_scores_the_retrieved_candidates(teas, monkeypatch):
    monkeypatch.chdir(teas)
    [candidates] = hr.Predictor("retrieval").recommend(ROWS[:1], k=50)["items"]
    assert len({*candidates} & {*NAMES} - {"tea-1", "tea-4"}) == 50
    scores = hr.Predictor("ranking").predict({"item": candidates}, context=ROWS[0])["label"]
    assert scores.shape == (50,)
    top = pq.read_table("top.parquet")
    assert top.column_names == ["user", "items", "scores"]
    assert top["user"] == pq.read_table("rows/test")["user"]


@pytest.mark.parametrize("allow_seen", [False, True])
def test_every_way_gives_the_best_products_of_the_models_vectors(teas, recommend, allow_seen):
    data, model = teas / "users.parquet", Retriever.open(RunFolder(teas / "retrieval-run"))
    [batch] = model.encoder.open(data, 10, labelled=False)
    items = pq.read_table(teas / "items.parquet").to_pydict()
    expected = {"items": [], "scores": []}
    for row, scores in zip(
        ROWS, model.score_users(batch) @ np.array(items["vector"]).T, strict=True
    ):
        seen = [] if allow_seen else row["history"] or []
        best = [x for x in np.argsort(-scores, kind="stable") if items["item"][x] not in seen][:7]
        expected["items"].append([items["item"][x] for x in best])
        expected["scores"].append(scores[best])
    assert list(map(len, expected["items"])) == [7, 7, 7, 7, 7 if allow_seen else 5]

    for name in ("retrieval-run", "retrieval"):
        assert_same(
            recommend(teas / name, data, "--k", 7, *["--allow-seen"] * allow_seen), expected
        )
    predictor, table = hr.Predictor(teas / "retrieval"), pq.read_table(data)
    shouted = [{key.upper(): value for key, value in row.items()} for row in ROWS]
    for rows in (ROWS, shouted, table.to_pydict(), table, table.to_pandas(), data):
        assert_same(predictor.recommend(rows, 7, allow_seen=allow_seen), expected)
    for rows in ([], {"history": []}, table[:0]):
        assert predictor.recommend(rows) == {"items": [], "scores": []}


@pytest.mark.slow
def test_workers_give_the_same_file(teas, recommend):
    # The last worker's slice of the batch is empty.
    data = teas / "one.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), data)
    sources = (teas / "retrieval-run", data)
    assert_same(recommend(*sources, "--workers", 2), recommend(*sources))


def test_the_wrong_kind_of_model_or_k_is_refused(teas, cli, tmp_path):
    flags = ["--data", teas / "users.parquet", "--output", tmp_path / "out.parquet"]
    for name in ("retrieval-run", "retrieval"):
        assert "Use `headrace recommend`" in cli("predict", teas / name, *flags, status=2)
    for name in ("ranking-run", "ranking"):
        assert "not a retrieval model" in cli("recommend", teas / name, *flags, status=2)
    assert "holds no trained model" in cli("recommend", tmp_path, *flags, status=2)
    flags = ["recommend", teas / "retrieval", *flags]
    assert "from 1 to 1,000" in cli(*flags, "--k", 1001, status=2)
    assert 'cannot keep "items"' in cli(*flags, "--keep", "items", status=2)
    assert not list(tmp_path.iterdir())
    predictor = hr.Predictor(teas / "retrieval")
    assert (predictor.target, predictor.labels) == ("item", [])
    with pytest.raises(hr.ConfigError, match="recommend"):
        predictor.predict(ROWS)
    with pytest.raises(hr.ConfigError, match="not a retrieval model"):
        hr.Predictor(EXPORT).recommend(ROWS)
    for k in (0, 1001, True, 2.0, "3"):
        with pytest.raises(hr.ConfigError, match="k must be"):
            predictor.recommend(ROWS, k)


def test_an_export_keeps_its_index_and_only_the_users_tables(towers, cli, recommend, monkeypatch):
    export, data = towers / "export", towers / "users.parquet"
    assert json.loads(cli("tables", "list", export, "--json"))["tables"].keys() == {
        "user",
        "age:bucket",
    }
    assert hr.Predictor(export)._retriever().search._index is not None
    found, exact = recommend(export, data), recommend(export, data, "--exact")
    assert np.mean([np.isin(*x) for x in zip(found["items"], exact["items"], strict=True)]) >= 0.95
    with indexing():
        assert_same(recommend(towers / "run", data), found)
        monkeypatch.setitem(sys.modules, "faiss", None)
        assert_same(recommend(towers / "run", data), exact)
    with pytest.warns(UserWarning, match=r"headrace\[search\]"):
        assert_same(hr.Predictor(export).recommend(data), exact)


def test_deltas_folds_and_smaller_tables_keep_the_items(teas, cli, tmp_path):
    cli("export", teas / "retrieval", "--output", tmp_path / "1", "--tables", "float16")
    cli("export", teas / "retrieval", "--output", tmp_path / "2", "--parent", tmp_path / "1")
    cli("export", tmp_path / "2", "--output", tmp_path / "3")
    predictor = hr.Predictor(tmp_path / "1")
    first, full = (
        predictor.recommend(ROWS[:4]),
        hr.Predictor(teas / "retrieval").recommend(ROWS[:4]),
    )
    np.testing.assert_allclose(first["scores"], full["scores"], atol=0.01)
    for version in "23":
        predictor.update(tmp_path / version)
        assert predictor.recommend(ROWS[:4]) == first

    output = cli("tables", "erase", tmp_path / "2", "--table", "item", "--text", "tea-33")
    assert "Removed 1 items" in output
    for version in "123":
        [items] = hr.Predictor(tmp_path / version).recommend([{"history": []}], 1000)["items"]
        assert {*items} == {*NAMES} - {"tea-33"}
        [file] = (tmp_path / version).glob("*items*")
        assert b"tea-33" not in file.read_bytes()

    file.write_bytes(file.read_bytes().replace(b"tea-34", b"tea-43"))
    with pytest.raises(hr.CheckpointError, match=r"items-.* was altered"):
        hr.Predictor(tmp_path / "3")
    file.unlink()
    with pytest.raises(hr.CheckpointError, match="items-"):
        hr.Predictor(tmp_path / "3")


@pytest.mark.parametrize("kind", ["run", "export"])
def test_an_erased_item_is_not_recommended(towers, cli, recommend, tmp_path, kind):
    model, data = shutil.copytree(towers / kind, tmp_path / kind), towers / "users.parquet"
    before = recommend(model, data, "--k", 5)["items"][0]
    assert "Removed" not in cli("tables", "erase", model, "--table", "user", "--ids", 39_999)
    cli("tables", "erase", model, "--table", "item", "--ids", before[0], before[2])
    assert recommend(model, data, "--k", 3)["items"][0] == [before[1], *before[3:]]


def test_the_server_recommends_under_its_limits(teas, tmp_path):
    shutil.copytree(teas / "retrieval", tmp_path / "1")
    predictor = hr.Predictor(tmp_path / "1")
    with serving(tmp_path, "--max-rows", 5, "--poll", 0.05, token="secret") as server:
        for options in ({}, {"k": 7, "allow_seen": True}):
            status, answer = server.request("/recommend", {"rows": ROWS, **options})
            assert (status, answer["version"]) == (200, "1")
            assert_same(answer, predictor.recommend(ROWS, **options))
        assert server.metric("headrace_rows_total") == 10
        assert server.metric("headrace_requests_total", route="recommend", status="200") == 2
        assert server.metric("headrace_unknown_ids_total", column="history") >= 2
        for body, code, text in (
            ({"rows": ROWS * 2}, 413, "10 rows"),
            ({"rows": ROWS, "k": 201}, 413, "1,005 items"),
            ({"rows": ROWS, "k": "7"}, 400, "k must be"),
            ({"rows": ROWS, "allow_seen": "no"}, 400, "true or false"),
            ({"rows": ROWS, "context": {}}, 400, 'not "context"'),
            ({"rows": "users.parquet"}, 400, "must be a list"),
            ({"rows": [{"history": [{"a": 1}]}]}, 400, '"history"'),
        ):
            status, answer = server.request("/recommend", body)
            assert status == code
            assert text in answer["error"]
        assert server.request("/recommend", {"rows": ROWS}, {"Authorization": ""})[0] == 401
        status, answer = server.request("/predict", {"rows": ROWS})
        assert (status, "/recommend" in answer["error"]) == (400, True)

        shutil.copytree(teas / "ranking", tmp_path / "draft").rename(tmp_path / "2")
        eventually(lambda: server.request("/recommend", {"rows": ROWS})[0] == 400)


@pytest.mark.slow
def test_a_chain_in_s3_is_erased_from_and_served(towers, bucket, cli, monkeypatch):
    store, variables = bucket
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rows = [{"user": 3, "age": 0.5}]
    [[best, *rest]] = hr.Predictor(towers / "export").recommend(rows)["items"]
    cli("export", towers / "export", "--output", "s3://models/1")
    cli("export", towers / "export", "--output", "s3://models/2", "--parent", "s3://models/1")
    cli("tables", "erase", "s3://models/2", "--table", "item", "--ids", best)

    assert hr.Predictor("s3://models/1").recommend(rows, 9)["items"] == [rest]
    files = store.get_file_info(pyarrow.fs.FileSelector("models", recursive=True))
    assert sum("items-" in file.path for file in files) == 2
    with serving("s3://models", "--workers", 2, **variables) as server:
        _, answer = server.request("/recommend", {"rows": rows, "k": 9})
    assert (answer["items"], answer["version"]) == ([rest], "2")
