"""What a model is to predict, and how a batch's columns become its targets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _arguments, _core
from headrace._data.batch import Batch
from headrace._errors import ConfigError, DataError

Value = float | str
POSITIVE_WORDS = frozenset({"yes", "true", "1"})
NEGATIVE_WORDS = frozenset({"no", "false", "0"})


@dataclass(frozen=True)
class Label:
    """A column for a ``Trainer`` to predict. Rows in which it is null or NaN do not count for it.

    Args:
        column: The column's name.
        task: Binary classification or regression.
        weight: The factor on this label's loss in the sum over all labels.
        positive: The value or values of the positive class. By default, a number from 0 to 1 is its
            own target, and the words are yes and no, true and false, or 1 and 0.
        negative: The value or values of the negative class; by default, all but ``positive``.
        mean: For regression, the prediction is ``mean + scale * output``.
        scale: For regression, the factor on the model's output.
    """

    column: str
    task: Literal["binary", "regression"] = "binary"
    _: KW_ONLY
    weight: float = 1.0
    positive: Value | Sequence[Value] | None = None
    negative: Value | Sequence[Value] | None = None
    mean: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        _arguments.text("a label's column", self.column)
        _arguments.choice("task", self.task, ("binary", "regression"))
        weight, mean, scale = (
            _arguments.number(name, getattr(self, name)) for name in ("weight", "mean", "scale")
        )
        if not (0 <= weight < math.inf and 0 < scale < math.inf and math.isfinite(mean)):
            raise ConfigError(
                f'label "{self.column}" needs a finite weight, mean and scale, of which the scale '
                "is above 0."
            )
        if self.negative is not None and self.positive is None:
            raise ConfigError(f'label "{self.column}" has a negative value but no positive one.')


class Targets(NamedTuple):
    """Both are ``[rows, labels]``. The weight is 0 where a label is null."""

    values: NDArray[np.float64]
    weights: NDArray[np.float64]


def as_labels(labels: str | Label | Iterable[str | Label]) -> tuple[Label, ...]:
    given = [labels] if isinstance(labels, str | Label) else _arguments.listed("labels", labels)
    result = tuple(label if isinstance(label, Label) else Label(label) for label in given)
    if not result or len({label.column for label in result}) < len(result):
        raise ConfigError("labels must name at least one column, and each only once.")
    return result


def present_values(
    batch: Mapping[str, Any], column: str, role: str
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A column's values, and where they are neither null nor NaN."""
    if column not in batch:
        raise DataError(
            f'the batch has no column "{column}" to be the {role}. '
            f"{_core.suggest(column, list(batch))}"
        )
    values = np.asarray(batch[column])
    if values.ndim != 1 or values.dtype.kind == "M":
        raise DataError(f'the {role} "{column}" must hold one number or word per row.')
    valid = batch.valid(column) if isinstance(batch, Batch) else np.ones(len(values), np.bool_)
    return values, (valid & ~np.isnan(values) if values.dtype.kind == "f" else valid)


def targets_of(batch: Mapping[str, Any], labels: Sequence[Label], weight: str | None) -> Targets:
    values, present = zip(*(_target_of(batch, label) for label in labels), strict=True)
    weights = np.stack(present, 1, dtype=np.float64)
    if weight is not None:
        given, known = present_values(batch, weight, "weight")
        if given.dtype.kind not in "biuf" or not (known & (given >= 0) & np.isfinite(given)).all():
            raise DataError(
                f'the weight "{weight}" must be a finite number, not negative, in every row.'
            )
        weights *= given[:, None]
    return Targets(np.stack(values, 1, dtype=np.float64), weights)


def _target_of(batch: Mapping[str, Any], label: Label) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    values, present = present_values(batch, label.column, "label")
    is_text = values.dtype.kind in "OUT"
    if is_text:
        present = present & (values != "")
    if label.task == "regression":
        targets, known, rule = (
            values,
            np.False_ if is_text else np.isfinite(values),
            "a finite number",
        )
    elif label.positive is not None:
        targets = _is_among(values, label.positive)
        known = present if label.negative is None else targets | _is_among(values, label.negative)
        if is_text and label.negative is not None and (others := present & ~known).any():
            targets[others], known[others] = _loosely_classified(values[others], label)
        rule = f"{show(label.negative)} or {show(label.positive)}"
    elif is_text:
        words = np.char.lower(np.char.strip(values.astype(str)))
        targets, rule = np.isin(words, list(POSITIVE_WORDS)), "yes or no, unless positive= is given"
        known = targets | np.isin(words, list(NEGATIVE_WORDS))
    else:
        targets, known, rule = values, (values >= 0) & (values <= 1), "from 0 to 1"
    if (unknown := present & ~known).any():
        raise DataError(
            f'the label "{label.column}" has the value {values[unknown][:1].tolist()[0]!r}, but '
            f"must be {rule}."
        )
    return np.where(present, targets, 0), present


def plain_word(text: str) -> str:
    """A class's name without its case, outer spaces and a closing full stop."""
    return text.strip().removesuffix(".").casefold()


def _loosely_classified(words: NDArray[Any], label: Label) -> tuple[NDArray[Any], NDArray[Any]]:
    """For words that spell neither class exactly: whether each is positive, and whether known."""
    distinct, inverse = np.unique(words, return_inverse=True)
    plain = [plain_word(word) for word in distinct.tolist()]
    positive, negative = (
        np.isin(plain, [plain_word(x if isinstance(x, str) else show(x)) for x in listed(values)])
        for values in (label.positive, label.negative)
    )
    return positive[inverse], (positive ^ negative)[inverse]


def listed(values: Value | Sequence[Value] | None) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _is_among(values: NDArray[Any], wanted: Value | Sequence[Value]) -> NDArray[np.bool_]:
    is_text = values.dtype.kind in "OUT"
    found = np.zeros(len(values), np.bool_)
    for value in listed(wanted):
        if is_text or not isinstance(value, str):
            found |= values == (show(value) if is_text and not isinstance(value, str) else value)
    return found


def show(values: Value | Sequence[Value] | None) -> str:
    return " or ".join(
        f"{value:g}" if isinstance(value, int | float) else repr(value) for value in listed(values)
    )
