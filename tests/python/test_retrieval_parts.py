"""The loss, the weights of whole sequences and the transformer, each against a plain reference."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
import headrace.torch as ht
from headrace._train.sequences import Positions, SequenceWeights
from headrace.torch._softmax import softmax_over_candidates
from headrace.torch.models import History, Inputs, Shape
from headrace.torch.models._sasrec import SASRec


def test_the_correction_makes_a_skewed_sample_estimate_the_full_softmax():
    torch.manual_seed(0)
    users, items, targets = torch.randn(6, 4), torch.randn(50, 4), torch.arange(6)
    shares = torch.arange(1.0, 51) ** -1.5
    shares /= shares.sum()
    drawn = torch.multinomial(shares, 100_000, replacement=True)

    def loss(expected_counts):
        ids = {"target_ids": targets, "negative_ids": drawn}
        return ht.sampled_softmax(
            users, items[targets], items[drawn], **ids, expected_counts=expected_counts
        )

    full = torch.nn.functional.cross_entropy(users @ items.T, targets, reduction="none")
    counts = len(drawn) * shares[drawn]
    torch.testing.assert_close(loss(counts), full, atol=0.1, rtol=0)
    for wrong in (1 / counts, torch.full_like(counts, len(drawn) / 50)):
        assert (loss(wrong) - full).abs().max() > 0.5


def test_distinct_candidates_give_the_same_loss_and_gradients():
    torch.manual_seed(0)
    users, items = (torch.randn(n, 4, requires_grad=True) for n in (7, 5))
    targets, chances = torch.randint(5, (7,)), torch.rand(5) + 0.01
    ids = {"target_ids": targets, "negative_ids": torch.arange(5)}
    general = ht.sampled_softmax(users, items[targets], items, **ids, expected_counts=chances)
    distinct = softmax_over_candidates(users, items, targets, chances)
    torch.testing.assert_close(distinct, general)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), [users, items]) for each in (distinct, general))
    )
    with pytest.raises(hr.ConfigError, match="one id"):
        ht.sampled_softmax(users, users, items[:3], **ids, expected_counts=chances)


def positions_of(rows):
    offsets = np.cumsum([0, *(len(history) for history, _ in rows)])
    values = np.array([item for history, _ in rows for item in history], np.int64)
    return Positions.of(hr.Ragged(values, (offsets,)), np.array([t for _, t in rows], np.int64))


@given(
    st.lists(st.lists(st.integers(-1, 3), min_size=1, max_size=70), min_size=1, max_size=6),
    st.sampled_from([1, 3, 20, 50]),
    st.sampled_from([2, 5, 1000]),
)
def test_whole_sequences_weigh_each_event_as_its_rows_do(users, longest, holdout):
    rows = [(items[:i][-longest:], items[i]) for items in users for i in range(len(items))]
    rows = [row for number, row in enumerate(rows, 1) if number % holdout]
    batches = [rows[start : start + 9] for start in range(0, len(rows), 9)]
    weights, found = SequenceWeights(lambda: map(positions_of, batches), longest), Counter()
    for history, target in rows:
        items = [*history, target]
        for end, weight in enumerate(weights.weigh(positions_of([(history, target)])), 1):
            found[tuple(items[:end][-12:])] += weight
    expected = Counter((*history, target)[-12:] for history, target in rows)
    assert +found == pytest.approx(expected)


def test_they_pass_over_few_positions():
    for length, share in ((10, 0.19), (500, 0.2)):
        items = np.random.default_rng(0).integers(0, 10**6, (20, length)).tolist()
        rows = positions_of([(x[:i][-50:], x[i]) for x in items for i in range(length)])
        weights = SequenceWeights(lambda rows=rows: [rows], 50).weigh(rows)
        is_kept = np.add.reduceat(weights, rows.offsets[:-1]) > 0
        assert rows.lengths[is_kept].sum() < share * len(rows.items)


def test_each_position_is_the_exported_model_on_that_start_of_the_history():
    torch.manual_seed(0)
    model = SASRec(Shape(numbers=0, vectors=0, dim=8, histories=(History(30),)))
    lengths, history = torch.tensor([3, 0, 30, 9, 7]), torch.randn(5, 30, 8)
    rows = torch.arange(5).repeat_interleave(lengths + 1)
    starts = torch.cat([torch.arange(length + 1) for length in lengths])
    cut = history[rows] * (torch.arange(30) < starts[:, None])[..., None]
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        expected = model(Inputs(None, None, None, [cut], [starts]))
    found = model.all_positions(Inputs(None, None, None, [history], [lengths]))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
