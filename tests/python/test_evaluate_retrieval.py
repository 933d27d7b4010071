"""``headrace evaluate`` on retrieval models, against a full sort. Data is synthetic."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from headrace._cli.main import main
from headrace._train.run_folder import RunFolder
from headrace.torch._retriever import Retriever


def log(rows, seed, items=40):
    rng = np.random.default_rng(seed)
    item = rng.integers(0, items, rows)
    history = [(x % 4 + 4 * rng.integers(0, 10, rng.integers(0, 5))).tolist() for x in item]
    shop = rng.choice(np.array(["<i>a", "b", None]), rows).tolist()
    return pa.table({"item": item, "history": history, "shop": shop, "y": item % 2})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    pq.write_table(log(900, 0), folder / "train.parquet")
    pq.write_table(log(257, 1, items=44), folder / "test.parquet")
    train = ["train", "--data", folder / "train.parquet", "--epochs", 1, "--output"]
    retrieve = ["--target", "item", "--validation", folder / "test.parquet", "--ignore", "y"]
    for words in (
        [*train, folder / "run", *retrieve],
        [*train, folder / "other", *retrieve, "--set", "training.seed=1"],
        [*train, folder / "ranker", "--label", "y"],
    ):
        assert main(list(map(str, words))) == 0
    return folder


@pytest.fixture
def evaluate(cli, models):
    def run(names, *flags, **options):
        places = [models / name for name in names.split()]
        return cli("evaluate", *places, "--data", models / "test.parquet", *flags, **options)

    return run


def ranks_of(run, *, seen_allowed=False):
    model, data = Retriever.open(RunFolder(str(run))), run.parent / "test.parquet"
    [batch], items = model.encoder.open(data, 1000), model.items()
    scores = model.score_users(batch).astype(np.float64) @ items.vectors.T
    names, ranks = np.array(items.names.to_pylist()), []
    for row, own in zip(pq.read_table(data).to_pylist(), scores, strict=True):
        offered = [x for x in names[np.argsort(-own)] if seen_allowed or x not in row["history"]]
        ranks.append(offered.index(row["item"]) + 1 if row["item"] in offered else np.inf)
    return np.array(ranks)


@pytest.mark.parametrize("flags", [[], ["--allow-seen"]])
def test_cutoffs_and_slices_match_a_full_sort(evaluate, models, flags):
    result = json.loads(evaluate("run", "--json", "--k", 7, 1, "--by", "shop", *flags))
    ranks = ranks_of(models / "run", seen_allowed=bool(flags))
    shops = pq.read_table(models / "test.parquet")["shop"].fill_null("").to_numpy()
    assert list(result["popularity"]) == ["recall@1", "ndcg@1", "recall@7", "ndcg@7", "mrr"]
    assert min(result["repeats"], result["unknown_targets"]) > 0
    parts = [(result["slices"][shop], ranks[shops == shop]) for shop in ("<i>a", "b", "")]
    for found, own in [(result, ranks), *parts]:
        assert found["rows"] == len(own)
        assert found["metrics"]["item"]["recall@7"] == pytest.approx(np.mean(own <= 7))
        assert found["metrics"]["item"]["mrr"] == pytest.approx(np.mean(1 / own))


def test_it_gives_the_figures_of_validation(evaluate, models):
    [record] = json.loads((models / "run/history.json").read_text())
    assert json.loads(evaluate("run", "--json")) | {"loss": None} == record["validation"]


def test_an_export_is_measured_like_its_run(evaluate, cli, models):
    cli("export", models / "run", "--output", models / "export")
    run, export = json.loads(evaluate("run export", "--json"))["models"]
    assert export["metrics"]["item"] == pytest.approx(run["metrics"]["item"], abs=1e-4)
    assert (export["popularity"], export["repeats"]) == (run["popularity"], run["repeats"])


@pytest.mark.slow
def test_models_are_compared_by_a_paired_test_on_any_number_of_workers(evaluate, models):
    flags = ["--json", "--by", "shop"]
    alone = json.loads(evaluate("run other", *flags))
    expected = stats.ttest_rel(1 / ranks_of(models / "other"), 1 / ranks_of(models / "run"))
    assert alone["differences"][-1]["metric"] == "mrr"
    interval = alone["differences"][-1]["interval"]
    assert interval == pytest.approx(list(expected.confidence_interval()), abs=1e-6)
    words = ["evaluate", models / "run", models / "other", "--data", models / "test.parquet"]
    command = [sys.executable, "-m", "headrace", *words, *flags, "--workers", "2"]
    shared = json.loads(subprocess.check_output(command))
    assert shared["models"] == alone["models"]
    assert shared["differences"][-1]["interval"] == pytest.approx(interval)


def test_the_text_and_the_report_show_popularity(evaluate, tmp_path):
    texts = [
        evaluate("run"),
        evaluate("run other", "--by", "shop", "--report", tmp_path / "r.html"),
    ]
    page = (tmp_path / "r.html").read_text()
    assert "<i>" not in page
    for text in (*texts, page):
        for part in ("NDCG@50", "by popularity alone", "in their own history"):
            assert part in text


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("run ranker", [], "is a ranking model, and"),
        ("run", ["--importance"], "--importance is for ranking"),
        ("ranker", ["--k", 5], "--k is for retrieval"),
        ("ranker", ["--allow-seen"], "--allow-seen is for retrieval"),
    ],
)
def test_what_is_for_the_other_kind_is_refused(evaluate, names, flags, message):
    assert message in evaluate(names, *flags, status=2)
