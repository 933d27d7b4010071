"""``headrace evaluate``, and what ``train`` and ``predict`` say of a model. Data is synthetic."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import headrace as hr
from headrace._cli.main import main
from headrace._distributed.group import ALONE
from headrace._evaluation.columns import crosses_of, inputs_by_column
from headrace._evaluation.differences import Differences, t_quantile
from headrace._evaluation.importance import permuted
from headrace._evaluation.sample import Sampler
from headrace._train.labels import Label, Targets
from headrace._train.scores import Scorecard

MARKUP = "<b>noise</b>"
CONFIG = f"""
labels: [click]
weight: w
group: user
table: {{admit_after: 1}}
features:
  item: id
  seen: {{type: history, target: item}}
  price: number
  cost: {{type: number, column: price}}
  "{MARKUP}": id
  pair: {{columns: [item, price, shop]}}
"""


def log(rows, seed, items=20):
    rng = np.random.default_rng(seed)
    item, price = rng.integers(0, items, rows), rng.normal(size=rows)
    return {
        "click": (rng.logistic(size=rows) < 3 * (item % 2) - 1.5 + price).astype(int),
        "item": pa.array(item, mask=rng.random(rows) < 0.1),
        "seen": [rng.integers(0, 20, n).tolist() for n in rng.integers(0, 3, rows)],
        "price": price,
        MARKUP: rng.integers(0, 3, rows),
        "shop": rng.choice(np.array(["<i>a", "b", None]), rows).tolist(),
        "user": rng.integers(0, 40, rows),
        "w": rng.integers(1, 4, rows),
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two runs, the first one's export, and test rows with items that training did not see."""
    folder = tmp_path_factory.mktemp("models")
    pq.write_table(pa.table(log(3000, 0)), folder / "train.parquet")
    pq.write_table(pa.table(log(1025, 1, items=30)), folder / "test.parquet")
    (folder / "config.yaml").write_text(CONFIG)
    train = ["train", "--data", folder / "train.parquet", "--epochs", 1, "--output"]
    for words in (
        [*train, folder / "run", folder / "config.yaml"],
        [*train, folder / "weak", "--label", "click", "--ignore", "item", "price"],
        ["export", folder / "run", "--output", folder / "export"],
    ):
        assert main(list(map(str, words))) == 0
    return folder


@pytest.fixture
def evaluate(cli, models):
    def run(names, *flags, data=models / "test.parquet"):
        places = [models / name for name in names.split()]
        return json.loads(cli("evaluate", *places, "--data", data, "--json", *flags))

    return run


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, each in items for k, v in leaves(each, (*path, key)).items()}


def test_slices_groups_and_unknown_ids_match_references(evaluate, models):
    result = evaluate("run", "--by", "shop", "--group", MARKUP)
    rows = pq.read_table(models / "test.parquet").to_pandas()
    rows["score"] = hr.Predictor(models / "export").predict(models / "test.parquet")["click"]

    def auc(part):
        return roc_auc_score(part.click, part.score, sample_weight=part.w)

    assert list(result) == ["rows", "metrics", "unknown", "slices"]
    assert set(result["slices"]) == {"<i>a", "b", ""}
    for value, part in rows.groupby(rows.shop.fillna("")):
        found = result["slices"][value]
        assert found["rows"] == len(part)
        assert found["metrics"]["click"]["auc"] == pytest.approx(auc(part), abs=1e-4)
    gauc = sum(auc(part) * part.w.sum() for _, part in rows.groupby(MARKUP)) / rows.w.sum()
    assert result["metrics"]["click"]["gauc"] == pytest.approx(gauc, abs=1e-4)
    parts = [part for _, part in rows.groupby(MARKUP)]
    ndcgs = [ndcg_score([part.click], [part.score], k=10) for part in parts]
    ndcg = np.average(ndcgs, weights=[part.w.mean() for part in parts])
    assert result["metrics"]["click"]["ndcg@10"] == pytest.approx(ndcg, abs=1e-4)
    unknown = (rows["item"].dropna() >= 20).mean()
    assert result["unknown"] == pytest.approx({"item": unknown, "seen": 0, MARKUP: 0})


def test_an_export_is_measured_like_its_run_and_without_pytorch(evaluate, models):
    flags = ["--by", "user", "--importance"]
    words = ["evaluate", models / "export", "--data", models / "test.parquet", "--json", *flags]
    code = "import sys; sys.modules['torch'] = None; from headrace._cli.main import main; main()"
    output = subprocess.check_output([sys.executable, "-c", code, *words])
    result = evaluate("run", *flags)
    assert "gauc" in result["metrics"]["click"]
    assert leaves(json.loads(output)) == pytest.approx(leaves(result), abs=1e-4)
    importance = result["importance"]["click"]
    assert set(importance) == {"item", "seen", "price", "shop", MARKUP}
    assert min(importance["item"], importance["price"]) > 5 * abs(importance[MARKUP])


@pytest.mark.slow
def test_workers_do_not_change_the_result(evaluate, models):
    flags = ["--by", "shop", "--importance"]
    words = ["evaluate", models / "weak", models / "export", "--data", models / "test.parquet"]
    command = [sys.executable, "-m", "headrace", *words, "--json", *flags, "--workers", "2"]
    alone = evaluate("weak export", *flags)
    together = json.loads(subprocess.check_output(command))
    assert leaves(together) == pytest.approx(leaves(alone), abs=1e-5)
    auc = alone["differences"][0]
    assert (auc["metric"], auc["baseline"]) == ("auc", str(models / "weak"))
    assert 0.1 < auc["interval"][0] < auc["difference"] < auc["interval"][1]


@pytest.mark.parametrize("column", ["item", "price", "shop", "seen"])
def test_permuting_inputs_equals_encoding_a_permuted_column(models, column):
    predictor, table = hr.Predictor(models / "export"), pa.table(log(300, 2))
    config = predictor._model.opened.export.config

    def sample_of(rows):
        sampler = Sampler(config, len(rows), ALONE)
        for batch in predictor._model.encoder.open(rows, 128):
            sampler.update(batch)
        return sampler.result()

    sample = sample_of(table)
    # Rotating the file's rows is this permutation of the sample's rows.
    source = np.argsort(np.random.default_rng(0).random(300))
    order = np.argsort(source)[(source + 1) % 300]
    rotated = table[column].take((np.arange(300) + 1) % 300)
    expected = sample_of(table.set_column(table.column_names.index(column), column, rotated))
    found = permuted(sample, inputs_by_column(config)[column], order, crosses_of(config))
    assert found.ids == expected.ids
    np.testing.assert_array_equal(found.numbers, expected.numbers)


def intervals(targets, scores, weights=None, groups=None, task="binary"):
    label, targets = Label("y", task), targets.astype(float)
    weights = np.ones(len(targets)) if weights is None else weights
    scores = [each.astype(np.float32) for each in scores]
    cards = [Scorecard([label], grouped=False) for _ in scores]
    for card, own in zip(cards, scores, strict=True):
        card.update(Targets(targets[:, None], weights[:, None]), own[:, None], None)
    differences = Differences(label, len(scores))
    differences.update(targets, weights, scores, None if groups is None else (groups, groups >= 0))
    metrics = [card.result(ALONE)[0]["metrics"]["y"] for card in cards]
    found = {x["metric"]: x["interval"] for x in differences.result(cards, metrics, ALONE)}
    differences.close()
    return found


def two_models(rng, rows, groups=None):
    """Both are equally good. Their errors are shared within a group."""
    logits = rng.normal(size=rows)
    errors = rng.normal(size=(2, rows))
    if groups is not None:
        errors = errors[:, groups]
    return rng.logistic(size=rows) < logits, 1 / (1 + np.exp(-logits - errors))


@pytest.mark.parametrize("digits", [1, 6])
def test_the_auc_interval_is_delongs(digits):
    targets, scores = two_models(np.random.default_rng(0), 1500)
    scores = scores.round(digits)
    wins = [np.sign(each[targets, None] - each[~targets]) / 2 for each in scores]
    change = wins[1] - wins[0]
    error = np.hypot(stats.sem(change.mean(axis=0)), stats.sem(change.mean(axis=1)))
    low, high = intervals(targets, scores)["auc"]
    assert (low + high) / 2 == pytest.approx(change.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * error, rel=0.005)


def test_weighted_intervals_match_a_bootstrap():
    rng = np.random.default_rng(1)
    targets, scores = two_models(rng, 1000)
    weights = rng.exponential(size=1000)
    draws = rng.multinomial(1000, np.full(1000, 1e-3), 2000) * weights
    losses = -np.log(np.where(targets, scores, 1 - scores))
    assert losses[0].mean() == pytest.approx(log_loss(targets, scores[0]))
    means = [draws @ x.T / draws.sum(axis=1)[:, None] for x in (losses, (scores - targets) ** 2)]
    found = intervals(targets, scores, weights)
    for name, values in (("logloss", means[0]), ("rmse", np.sqrt(means[1]))):
        assert np.ptp(found[name]) / 2 == pytest.approx(1.96 * np.diff(values).std(), rel=0.06)
    assert intervals(targets, scores, weights, task="regression") == {"rmse": found["rmse"]}


def test_intervals_cover_the_truth_when_rows_of_a_group_go_together():
    rng, groups = np.random.default_rng(2), np.arange(1500) // 25
    grouped, plain = [], []
    for _ in range(200):
        targets, scores = two_models(rng, 1500, groups)
        for hits, given in ((grouped, groups), (plain, None)):
            found = intervals(targets, scores, groups=given).values()
            hits.append([low <= 0 <= high for low, high in found])
    assert np.mean(grouped, axis=0) == pytest.approx([0.95] * 3, abs=0.04)
    assert np.mean(plain) < 0.85
    assert intervals(targets, scores, groups=groups * 0)["auc"] is None


def test_t_quantiles():
    degrees = [1, 2, 3, 5, 30, 10**6]
    assert list(map(t_quantile, degrees)) == pytest.approx(stats.t.ppf(0.975, degrees), rel=0.01)


def test_the_report_keeps_text_as_text_and_spares_other_files(cli, models, tmp_path):
    data, report = models / "test.parquet", tmp_path / "report.html"
    words = ["evaluate", models / "run", models / "weak", "--data", data, "--by", "shop"]
    assert "worse" in cli(*words, "--importance", "--report", report)
    page = report.read_text()
    assert not any(markup in page for markup in ("<b>", "<i>", "<script"))
    assert all(text in page for text in ("&lt;b&gt;noise", "&lt;i&gt;a", "95% interval", "<svg"))
    assert "another --report, or add --overwrite" in cli(*words, "--report", report, status=2)
    for place in (data, models / "run/report.html"):
        assert "input" in cli(*words, "--report", place, "--overwrite", status=2)
    cli(*words, "--report", report, "--overwrite")
    assert "Importance" not in report.read_text()


def test_bad_questions_are_refused(cli, models, parquet):
    words = ["evaluate", models / "run", "--data", models / "test.parquet"]
    assert "more than 1,000 values" in cli(*words, "--by", "price", status=2)
    for flag in ("--by", "--group"):
        assert "list" in cli(*words, flag, "seen", status=2)
        assert '"shop"' in cli(*words, flag, "shoq", status=2)
    assert "at most 10" in cli("evaluate", *["a"] * 11, "--data", "b", status=2)


def test_no_rows_give_undefined_figures(evaluate, parquet):
    empty = parquet(pa.table(log(50, 0))[:0])
    result = evaluate("run export", "--by", "shop", "--importance", data=empty)
    assert (result["rows"], result["differences"]) == (0, [])
    assert result["models"][0]["importance"]["click"]["item"] is None


def test_predict_names_columns_with_many_new_ids(cli, models, parquet, tmp_path):
    words = ["predict", models / "run", "--output", tmp_path / "out/scores", "--overwrite"]
    output = cli(*words, "--data", models / "test.parquet")
    assert 'ids in "item" are unknown, against 0%' in output
    assert "seen" not in output
    assert "unknown" not in cli(*words, "--data", parquet(log(500, 3) | {"item": [None, 1] * 250}))


def test_a_runs_report_names_its_origin_and_features(cli, models, tmp_path):
    page = (models / "run/report.html").read_text()
    assert all(x in page for x in ("train.parquet", "training rows.", "id, cross", "&lt;b&gt;"))
    assert "<b>" not in page
    assert "leak" not in page
    words = ["--data", models / "train.parquet", "--validation", models / "test.parquet"]
    cli("train", *words, "--warm-start", models / "run", "--epochs", 1, "--output", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f"<dt>Parent</dt><dd>{models / 'run'}</dd>" in page
    assert "1,025 validation rows" in page


def test_train_points_out_leaks_but_not_rare_ids(cli, parquet, tmp_path):
    rng = np.random.default_rng(0)
    visit = np.arange(2000) // 4
    click, spend = (rng.random(500) < 0.2)[visit], rng.normal(size=2000)
    columns = {
        "click": click,
        "spend": spend,
        "visit": [f"v{each}" for each in visit],
        "hint": click + rng.normal(size=2000),
        "dwell": click * 3 + rng.random(2000),
        "page": np.where(click, "thanks", "home"),
        "order": pa.array(rng.normal(size=2000), mask=~click),
        "tax": np.exp(spend),
    }
    words = ["--label", "click", "spend", "--epochs", 1, "--output", tmp_path / "run"]
    output = cli("train", "--data", parquet(columns), *words)
    assert '"dwell" alone nearly decides "click"' in output
    leaks = json.loads((tmp_path / "run/summary.json").read_text())["leaks"]
    assert leaks == {"click": ["dwell", "page", "order"], "spend": ["tax"]}


def test_with_many_columns_train_measures_the_strongest(cli, parquet, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.normal(size=600) for index in range(100)}
    data = parquet(columns | {"y": rng.logistic(size=600) < 2 * columns["x99"]})
    cli("train", "--data", data, "--label", "y", "--epochs", 1, "--output", tmp_path / "run")
    measured = json.loads((tmp_path / "run/summary.json").read_text())["importance"]["y"]
    assert "x99" in measured
    assert (tmp_path / "run/report.html").read_text().count("not measured") == 100 - len(measured)
    assert len(measured) < 50
