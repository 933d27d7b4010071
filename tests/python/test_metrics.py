import math
import pickle

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import headrace as hr
from headrace._distributed.group import ALONE
from headrace._train.labels import Targets
from headrace._train.options import Monitor
from headrace._train.scores import Scorecard

ROWS = st.lists(st.tuples(st.booleans(), st.integers(1, 9), st.integers(1, 4)), max_size=40)


@given(rows=ROWS, cut=st.integers(0, 40))
def test_metrics_equal_scikit_learns_however_rows_are_split(rows, cut):
    labels, tenths, weights = np.array([(0, 5, 1), (1, 5, 1), *rows]).T
    for kind, reference in ((hr.metrics.AUC, roc_auc_score), (hr.metrics.LogLoss, log_loss)):
        metric, other = kind(), kind()
        metric.update(labels[:cut], tenths[:cut] / 10, weights[:cut])
        other.update(labels[cut:], tenths[cut:] / 10, weights[cut:])
        metric.merge(other)
        assert metric.result() == pytest.approx(
            reference(labels, tenths / 10, sample_weight=weights)
        )


def test_auc_of_millions_of_scores_that_crowd():
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(2_500_000)
    labels, scores = signal + rng.standard_normal(len(signal)) > 3, 0.002 + 1e-6 * signal
    metric = hr.metrics.AUC()
    for piece in np.array_split(np.arange(len(signal)), 7):
        metric.update(labels[piece], scores[piece])
    assert metric.result() == pytest.approx(roc_auc_score(labels, scores), abs=1e-5)


@pytest.mark.parametrize("crowd", ["near 1", "in a narrow band", "in a narrow band, last"])
def test_auc_of_scores_that_both_spread_and_crowd(crowd):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(2_000_000)
    labels = rng.random(len(signal)) < 1 / (1 + np.exp(-signal))
    scores = 1 / (1 + np.exp(-10 * signal))
    if crowd != "near 1":
        band = slice(1_600_000, None) if crowd.endswith("last") else slice(None, None, 5)
        scores[band] = 0.3 + 1e-9 * signal[band]
    metric = hr.metrics.AUC()
    metric.update(labels, scores)
    assert metric.result() == pytest.approx(roc_auc_score(labels, scores), abs=1e-6)


@pytest.mark.parametrize(
    "rows",
    [([0, 2], [0.1, 0.2]), ([0, 1], [0.1, np.nan]), ([0, 1], [0.1]), ([0, 1], [0, 1], [1, -1])],
)
def test_bad_rows_are_refused_whole(rows):
    metric = hr.metrics.AUC()
    metric.update([1], [0.5])
    with pytest.raises(hr.DataError):
        metric.update(*rows)
    assert math.isnan(metric.result())


def test_the_other_metrics():
    rng = np.random.default_rng(0)
    labels, scores, weights = rng.integers(0, 2, 500), rng.random(500), rng.random(500)
    rate = np.average(labels, weights=weights)
    expected = {
        hr.metrics.NormalizedEntropy: sklearn.metrics.log_loss(
            labels, scores, sample_weight=weights
        )
        / sklearn.metrics.log_loss(labels, np.full(500, rate), sample_weight=weights),
        hr.metrics.Calibration: np.average(scores, weights=weights) / rate,
        hr.metrics.Accuracy: sklearn.metrics.accuracy_score(
            labels, scores > 0.5, sample_weight=weights
        ),
        hr.metrics.RMSE: sklearn.metrics.root_mean_squared_error(
            labels, scores, sample_weight=weights
        ),
    }
    for kind, value in expected.items():
        one, two = kind(), kind()
        one.update(labels[:99], scores[:99], weights[:99])
        two.update(labels[99:], scores[99:], weights[99:])
        one.merge(pickle.loads(pickle.dumps(two)))
        assert one.result() == pytest.approx(value)


@pytest.mark.parametrize("groups", [[7, 7, -1, -1, -1, -1, 3], list("AABBBBC")])
@pytest.mark.parametrize(("weighting", "value"), [("rows", 5 / 9), ("equal", 2 / 3)])
def test_gauc_however_the_rows_are_split(groups, weighting, value):
    labels, scores = [1, 0, 1, 0, 0, 0, 1], [0.9, 0.1, 0.2, 0.5, 0.1, 0.3, 0.4]
    gauc = hr.metrics.GAUC(weighting=weighting)
    for part in (slice(0, None, 2), slice(1, None, 2)):
        gauc.update(labels[part], scores[part], groups[part])
    assert gauc.result() == pytest.approx(value)


@pytest.mark.parametrize("k", [None, 1, 3])
@given(rows=st.lists(st.tuples(*[st.integers(0, 3)] * 4), max_size=40), cut=st.integers(0, 40))
def test_grouped_ndcg_equals_scikit_learns_however_the_rows_are_split(k, rows, cut):
    columns = labels, scores, groups, weights = np.array(rows, np.int64).reshape(-1, 4).T
    whole, one, two = (hr.metrics.GroupedNDCG(k) for _ in range(3))
    whole.update(*columns)
    one.update(*columns[:, cut:])
    two.update(*columns[:, :cut])
    one.merge(pickle.loads(pickle.dumps(two)))
    np.testing.assert_equal(one.result(), whole.result())

    members = [(groups == group) & (weights > 0) for group in range(4)]
    members = [own for own in members if len(set(labels[own])) > 1]
    values = [sklearn.metrics.ndcg_score([labels[x]], [scores[x]], k=k) for x in members]
    means = [weights[own].mean() for own in members]
    expected = np.average(values, weights=means) if members else math.nan
    assert whole.result() == pytest.approx(expected, nan_ok=True)


def test_metrics_over_all_items_equal_scikit_learns():
    rng = np.random.default_rng(0)
    targets, scores, weights = rng.integers(0, 30, 200), rng.random((200, 30)), rng.random(200)
    relevant, weighted = np.eye(30)[targets], {"sample_weight": weights}
    expected = {
        hr.metrics.Recall(5): sklearn.metrics.top_k_accuracy_score(
            targets, scores, k=5, labels=range(30), **weighted
        ),
        hr.metrics.NDCG(5): sklearn.metrics.ndcg_score(relevant, scores, k=5, **weighted),
        hr.metrics.NDCG(): sklearn.metrics.ndcg_score(relevant, scores, **weighted),
        hr.metrics.MRR(): sklearn.metrics.label_ranking_average_precision_score(
            relevant, scores, **weighted
        ),
    }
    for metric, value in expected.items():
        other = pickle.loads(pickle.dumps(metric))
        metric.update([], [])
        metric.update(targets[:9].tolist(), scores[:9].tolist(), weights[:9])
        other.update(targets[9:], torch.tensor(scores[9:], requires_grad=True), weights[9:])
        metric.merge(other)
        assert metric.result() == pytest.approx(value)


@pytest.mark.parametrize(
    ("target", "scores", "mrr"),
    [(0, [1, 1, 1], 1 / 3), (1, [-math.inf, 1, 0], 1), (0, [-math.inf, 1], 0), (-1, [0, 1], 0)],
)
def test_ties_are_ahead_and_targets_left_out_are_misses(target, scores, mrr):
    metric = hr.metrics.MRR()
    metric.update([target], [scores])
    assert metric.result() == pytest.approx(mrr)


def test_ranking_metrics_refuse_bad_input_whole():
    recall, ndcg = hr.metrics.Recall(2), hr.metrics.GroupedNDCG()
    for metric, rows, message in [
        (recall, ([0, 2], [[1, 2], [1, 2]]), "row 1: the target is 2"),
        (recall, ([0, 1], [[1, 2], [math.nan, 2]]), "row 1: a score is NaN"),
        (recall, ([0, 1], [1, 2]), "of the shape"),
        (ndcg, ([0, 1, -1], [1, 2, 3], "aaa"), "1 groups"),
        (ndcg, ([0, 1, -1], [1, 2, 3], list("aaa")), "row 2: the label is -1"),
    ]:
        with pytest.raises(hr.DataError, match=message):
            metric.update(*rows)
        assert math.isnan(metric.result())
    with pytest.raises(hr.ConfigError, match="at least 1"):
        hr.metrics.NDCG(0)
    with pytest.raises(hr.ConfigError, match="k=3"):
        recall.merge(hr.metrics.Recall(3))


def test_a_graded_label_has_an_ndcg_to_monitor():
    labels = [hr.Label("stars", "regression")]
    card = Scorecard(labels, grouped=True)
    stars, scores = np.array([5.0, -1, 3, 4]), np.array([1.0, 2, 3, 9])
    groups = np.array(list("aaaa")), np.array([True, True, True, False])
    card.update(Targets(stars[:, None], np.ones((4, 1))), scores[:, None], groups)
    figures, _ = card.result(ALONE)
    expected = sklearn.metrics.ndcg_score([[5, 0, 3]], [[1, 2, 3]])
    for name in ("ndcg", "ndcg@10"):
        monitor = Monitor.of_labels(name, labels, grouped=True)
        assert monitor.cost(figures) == pytest.approx(-expected)
