"""One pass over the same rows, as each of several models encodes them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._distributed.group import Group
from headrace._errors import DataError
from headrace._evaluation.slices import rows_by_value
from headrace._recipe.config import Config
from headrace._recipe.encoder import role_name
from headrace._recipe.fields import ModelField
from headrace._train.labels import present_values
from headrace._train.progress import progress
from headrace._train.retrieval_scores import CUTOFFS

# Each row's group, and whether it has one.
Groups = tuple[NDArray[Any], NDArray[Any]] | None
# A batch for each model, its groups, and the rows of each slice.
Step = tuple[Sequence[Batch], Groups, dict[str, NDArray[np.intp]]]


class Question(NamedTuple):
    """What to measure on. ``weight``, ``group`` and ``by`` are columns of the data."""

    data: Sequence[str]
    weight: str | None
    group: str | None
    by: str | None
    importance: bool
    # For retrieval models.
    cutoffs: Sequence[int] = CUTOFFS
    seen_allowed: bool = False

    def applied_to(self, config: Config) -> Config:
        return config.model_copy(update={"weight": self.weight, "group": self.group})


@contextlib.contextmanager
def read_together(
    datasets: Sequence[Dataset], size: int, config: Config, question: Question, group: Group
) -> Iterator[Iterator[Step]]:
    """The datasets have batches of ``size``. ``config`` says how ``by`` is read from text."""
    opened = list(datasets)
    if question.by is not None:
        fields = [ModelField(question.by)]
        opened.append(Dataset(list(question.data), size, fields=fields, csv=config.text_options()))
    total = _require_same_rows(opened, group)

    def steps(report: Callable[[int, None], None]) -> Iterator[Step]:
        for step, batches in enumerate(zip(*opened, strict=True), 1):
            groups = None
            if question.group is not None:
                groups = present_values(batches[0], role_name(question.group), "group")
            slices = {} if question.by is None else rows_by_value(batches[-1], question.by)
            yield batches[: len(datasets)], groups, slices
            report(min(step * size, total), None)

    with progress("Evaluating", total, shown=group.rank == 0) as report:
        yield steps(report)


def _require_same_rows(datasets: Sequence[Dataset], group: Group) -> int:
    """Returns their number. A table may have moved on between the moments it was opened at."""
    snapshots = group.on_first("comparing settings", lambda: datasets[0]._snapshots)
    for dataset in datasets:
        dataset._pin(snapshots)
    counts = sorted({dataset.num_rows for dataset in datasets})
    if len(counts) > 1:
        raise DataError(
            f"one model reads {counts[0]:,} rows in the data, and another {counts[-1]:,}. Their "
            "csv settings may differ: convert the data to Parquet."
        )
    if group.size > 1:
        group.require_same(
            "their data", {"the fingerprint of the file list": datasets[0]._identity()[0]}
        )
    return counts[0]
