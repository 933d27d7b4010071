"""`headrace train --target`, on synthetic users who keep to one of six genres."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from headrace._train.run_folder import RunFolder
from headrace.torch._recommender import read_config
from headrace.torch._retriever import Retriever

MODELS = ["two_tower", "sasrec"]
SMALL = ["--set", "model.dim=16", "training.lr=0.01", "table.lr=0.01", "training.negatives=20"]


def events(users=300, seed=0, first_item=0):
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        genre = user % 6
        for time, item in enumerate(first_item + 20 * genre + rng.permutation(20)[:8]):
            row = {"user": f"u{seed}-{user}", "item": f"{item:03}", "time": time}
            row |= {"genre": f"g{genre}", "price": float(item * rng.uniform(0.99, 1.01))}
            rows.append(row | {"stars": int(rng.integers(5)), "age": 20 + user % 7})
    return rows


def with_histories(rows):
    """As a user's own pipeline might write them, with nothing recorded."""
    earlier = {}
    for row in rows:
        history = earlier.setdefault(row["user"], [])
        yield {name: row[name] for name in ("item", "genre", "price", "age")} | {
            "history": list(history)
        }
        history.append(row["item"])


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = list(with_histories(events()))
    for name, kept in (("train", lambda n: n < 7), ("valid", lambda n: n == 7)):
        table = pa.Table.from_pylist([row for row in rows if kept(len(row["history"]))])
        pq.write_table(table, f"{name}.parquet")


@pytest.fixture
def train(cli):
    def run(output, *flags, data="train.parquet", epochs=1, status=0):
        words = ["--data", data, "--target", "item", "--output", output, "--epochs", epochs]
        return cli("train", *words, *flags, *SMALL, status=status)

    return run


def vectors(run, data="valid.parquet"):
    model = Retriever.open(RunFolder(run))
    [batch] = model.encoder.open(data, 10_000, labelled=False)
    return model.score_users(batch), model.items()


def assert_same_scores(run, other, tolerance):
    (users, items), (other_users, other_items) = vectors(run), vectors(other)
    shared = np.isin(other_items.ids, items.ids)
    scores = other_users @ other_items.vectors[shared].T
    np.testing.assert_allclose(users @ items.vectors.T, scores, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_beats_popularity_from_the_history_alone(train, model):
    train("run", "--model", model, "--validation", "valid.parquet", epochs=4)
    summary = RunFolder("run").summary()
    validation = summary["history"][-1]["validation"]
    # 13 unseen items of the user's genre are equally likely, so 10 / 13 is the best to expect.
    assert 0.6 < validation["metrics"]["item"]["recall@10"] < 0.87
    assert validation["popularity"]["recall@10"] < 0.2
    assert summary["items"] == 120
    assert "007" in vectors("run")[1].names.to_pylist()


def test_columns_that_describe_the_target_stay_out_of_the_users_tower(train):
    train("run")
    config = read_config(RunFolder("run"))
    assert config.item_columns == ["genre", "price"]
    assert set(config.features) == {"age", "history"}
    pq.write_table(pq.read_table("valid.parquet").select(["age", "history"]), "users.parquet")
    assert np.array_equal(vectors("run")[0], vectors("run", "users.parquet")[0])


def test_the_yaml_can_choose_the_sides_and_a_runs_own_trains_again(cli, train, tmp_path):
    (tmp_path / "own.yaml").write_text("item_columns: price\nfeatures: [genre]\n")
    train("run", "own.yaml")
    config = read_config(RunFolder("run"))
    assert (list(config.features), config.item_columns) == (["genre"], ["price"])
    assert "already finished" in train("run", "own.yaml", "--resume")
    cli("train", "run/config.yaml", "--output", "again")
    assert_same_scores("run", "again", 0)


def test_prepared_rows_keep_their_recorded_sides_and_lose_their_negatives(cli, train):
    rows = pa.Table.from_pylist(events())
    pyarrow.csv.write_csv(rows.drop_columns(["price"]), "events.csv")
    names = [f"{item:03}" for item in range(125)]
    pq.write_table(pa.table({"item": names, "brand": [f"b{n % 9}" for n in range(125)]}), "i.pq")
    words = ["--events", "events.csv", "--user", "user", "--item", "item", "--time", "time"]
    for name, more in (("plain", []), ("sampled", ["--negatives", 2, "--context", "age"])):
        cli("prepare", *words, "--join", "i.pq:item", "--output", name, *more)
        train(f"{name}-run", data=f"{name}/train")
    config = read_config(RunFolder("plain-run"))
    assert set(config.item_columns) == {"genre", "brand"}
    assert set(config.features) == {"age", "history"}
    assert set(config.unused) == {"user", "time", "stars"}
    plain, sampled = (vectors(f"{x}-run", f"{x}/test")[1] for x in ("plain", "sampled"))
    assert sorted(plain.names.to_pylist()) == names
    assert plain.counts.sum() == 300 * 6
    assert np.array_equal(plain.counts, sampled.counts)
    plain_metrics, sampled_metrics = (
        json.loads(cli("evaluate", "plain-run", "--data", f"{name}/test", "--json"))["metrics"]
        for name in ("plain", "sampled")
    )
    assert sampled_metrics["item"] == pytest.approx(plain_metrics["item"])
    # No row holds these, so their brands alone give them vectors.
    assert np.abs(plain.vectors[plain.counts == 0]).sum(axis=1).all()


def test_a_history_that_is_joined_into_text(train):
    rows = pq.read_table("train.parquet").to_pylist()
    joined = pa.Table.from_pylist([row | {"history": "|".join(row["history"])} for row in rows])
    pyarrow.csv.write_csv(joined, "train.csv")
    assert "features.history.split='|'" in train("run", data="train.csv", status=2)
    train("run", "--set", "features.history.split='|'", data="train.csv")
    config = read_config(RunFolder("run"))
    assert (config.history, set(config.features)) == ("history", {"age", "history"})
    assert len(vectors("run")[1].ids) == 120


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_workers_and_resuming_give_the_same_model(train, model):
    flags = ["--model", model, "--batch-size", 419]
    train("whole", *flags, epochs=2)
    train("parts", *flags)
    train("parts", *flags, "--resume", epochs=2)
    assert_same_scores("whole", "parts", 0)
    # The last batch has five rows, most of which no whole sequence keeps.
    train("workers", *flags, "--workers", 3, epochs=2)
    assert_same_scores("whole", "workers", 2e-3)


@pytest.mark.parametrize("model", MODELS)
def test_a_warm_start_keeps_its_scores_and_items_and_takes_new_ones(cli, train, model):
    train("old", "--model", model)
    rows = [row | {"shop": row["age"] % 2} for row in with_histories(events(30, 1, 60))]
    pq.write_table(pa.Table.from_pylist(rows), "today.parquet")
    valid = pq.read_table("valid.parquet")
    pq.write_table(valid.append_column("shop", [[1] * len(valid)]), "valid.parquet")
    words = ["--data", "today.parquet", "--warm-start", "old", "--output", "new"]
    cli("train", *words, "--set", "training.lr=0", "table.lr=0")
    old, new = (vectors(run) for run in ("old", "new"))
    np.testing.assert_allclose(new[0], old[0], atol=1e-5)
    names = {row["item"] for row in rows}
    assert set(new[1].names.to_pylist()) == names | set(old[1].names.to_pylist())
    untouched = [name not in names for name in old[1].names.to_pylist()]
    found = new[1].vectors[np.isin(new[1].ids, old[1].ids)]
    np.testing.assert_allclose(found[untouched], old[1].vectors[untouched], atol=1e-5)
    words[-1] = "ranker"
    assert "keeps its parent's task" in cli("train", *words, "--label", "shop", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label", "age"], "--label is for ranking"),
        (["--model", "dlrm"], "two_tower or sasrec"),
        (["--target", "history"], "one item per row"),
        (["--target", "itme"], '"item"'),
        (["--ignore", "item"], "cannot be ignored"),
        (["--ignore", "age", "history"], "no column that describes the user"),
        (["--model", "sasrec", "--ignore", "history"], "sasrec needs a column"),
        (["--set", "features.x.columns=[age,genre]"], "joins the user with the item"),
        (["--set", "training.monitor=auc"], "no metric"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(train, tmp_path, flags, message):
    (tmp_path / "own.yaml").write_text(json.dumps({"item_columns": ["genre"]}))
    assert message in train("run", "own.yaml", *flags, status=2)
    assert not list(tmp_path.glob("run/*"))
