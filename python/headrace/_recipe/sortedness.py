"""Finds data whose labels are ordered on a scale that the shuffle of a ``Dataset`` cannot undo."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _arguments
from headrace._errors import ConfigError
from headrace._recipe.config import Config, LabelConfig
from headrace._recipe.encoder import Encoder, Wants
from headrace._recipe.infer_labels import as_number
from headrace._recipe.sample import ColumnProfile, LabelStretches, Sample
from headrace._train.labels import listed, plain_word, show

# The variance of a label's mean between stretches, over the label's own variance or its squared
# mean, whichever is less. Sorted data has 1 or more. A rate that swings by 60% each day and also
# triples over the data has 0.28.
_GROSS = 0.4
# Standard deviations by which that variance must exceed what chance gives.
_SIGNIFICANCE = 6
# A block has eight lanes or more, and evens out stretches much shorter than a lane's part of it.
_STRETCHES_PER_BLOCK = 16
# Even with rows of 4 KiB, shorter stretches than the limit over this are evened out.
_LIMIT_PER_ROW = 8 * _STRETCHES_PER_BLOCK * 4096
_ALWAYS_CHECKED_ROWS = 16384


class _Moments(NamedTuple):
    """A label's count and mean in each stretch, and its variance over all."""

    counts: NDArray[np.float64]
    means: NDArray[np.float64]
    variance: float
    is_signed: bool


def with_shuffle_chosen(config: Config, sample: Sample) -> Config:
    """Sets ``training.full_shuffle`` in a complete ``config`` if it is unset and the data needs it.

    It stays unset otherwise, so that a run's YAML decides anew for other data.
    """
    training = config.training
    if training.full_shuffle and not training.shuffle:
        raise ConfigError("training.full_shuffle needs training.shuffle. Set both, or neither.")
    if training.full_shuffle is not None or not training.shuffle:
        return config
    lengths = (
        length
        for name, label in config.labels.items()
        for length in _uneven_lengths(label, sample.profile(name, "the label"))
    )
    longest = max(lengths, default=0)
    limit = _arguments.size_in_bytes("memory_limit", training.memory_limit)
    if longest <= min(limit // _LIMIT_PER_ROW, _ALWAYS_CHECKED_ROWS) // 2:
        return config
    batch_size = training.batch_size or 1
    dataset = Encoder(config, Wants(False, False)).open(config.data, batch_size, shuffle=True)
    block_rows = dataset._native.block_steps * batch_size
    if block_rows >= dataset.num_rows or longest * _STRETCHES_PER_BLOCK < block_rows:
        return config
    chosen = training.model_copy(update={"full_shuffle": True})
    return config.model_copy(update={"training": chosen})


def _uneven_lengths(label: LabelConfig, column: ColumnProfile) -> Iterator[int]:
    """The lengths of stretches, in rows, between which the label's mean differs grossly."""
    stretches = column.stretches
    if stretches is None or not stretches["counts"].any():
        return
    counts, means, variance, is_signed = _moments(label, stretches, column.minimum < 0)
    total = counts.sum()
    mean = (counts * means).sum() / total
    scale = variance if is_signed else min(variance, mean**2)
    if scale <= 0:
        return
    # For a binary label, about the number of rows of its rarer class.
    events = total * scale / variance
    excess, length = counts * (means - mean), stretches["length"]
    while (number := np.count_nonzero(counts)) > 1:
        between = (excess**2 / np.maximum(counts, 1)).sum()
        # Chi-squared, with the further spread that it has when events are rare.
        chance = number + _SIGNIFICANCE * math.sqrt(2 * number + number**2 / events)
        if between > max(chance * variance, number * variance + _GROSS * scale * total):
            yield length
        pairs = np.arange(0, len(counts), 2)
        counts, excess = np.add.reduceat(counts, pairs), np.add.reduceat(excess, pairs)
        length *= 2


def _moments(label: LabelConfig, stretches: LabelStretches, has_negatives: bool) -> _Moments:
    classes = stretches["classes"]
    if label.positive is None or classes is None:
        counts, means = stretches["counts"].astype(np.float64), stretches["means"]
        deviations = means - np.average(means, weights=counts)
        variance = (stretches["squares"] + counts * deviations**2).sum() / counts.sum()
        return _Moments(counts, means, float(variance), has_negatives)
    positive = {_class_of(x if isinstance(x, str) else show(x)) for x in listed(label.positive)}
    counts, hits = np.zeros((2, len(stretches["counts"])))
    for text, occurrences in classes.items():
        counts += occurrences
        if _class_of(text) in positive:
            hits += occurrences
    if hits.sum() > counts.sum() / 2:
        hits = counts - hits
    rate = float(hits.sum() / counts.sum())
    return _Moments(counts, hits / np.maximum(counts, 1), rate * (1 - rate), is_signed=False)


def _class_of(text: str) -> float | str:
    number = as_number(text)
    return plain_word(text) if number is None else number
