"""What ``predict`` and ``recommend`` share: an output row per input row, and a check of ids."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from headrace._cli.column_copy import ColumnCopy, Rows
from headrace._cli.parquet_output import parquet_output
from headrace._cli.trained_run import TrainedRun
from headrace._cli.workers import say
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._data.survey import survey
from headrace._distributed.group import current_group
from headrace._distributed.place import rank
from headrace._embedding.embeddings import Embeddings
from headrace._errors import CheckpointError, ColumnCountError, ConfigError, StoreError
from headrace._evaluation.unknown import UnknownIds
from headrace._recipe.config import Config
from headrace._storage.stores import without_secrets
from headrace._train.progress import progress

# Unknown ids are counted in about this many batches, spread over the data.
_CHECKED_BATCHES = 64


@contextlib.contextmanager
def scored_rows(
    arguments: Namespace, config: Config, results: pa.Schema, title: str, dataset: Dataset
) -> Iterator[Callable[[Sequence[pa.Array]], None] | None]:
    """Gives the first worker a function that writes the next ``results`` beside ``--keep``."""
    if rank() != 0:
        yield None
        return
    kept, fields, rows = None, list(results), 0
    if arguments.keep:
        for name in {*results.names} & {*arguments.keep}:
            raise ConfigError(f'cannot keep "{name}": the output has a column of that name.')
        copy = _copy_of(arguments.keep, arguments.data, config)
        kept = Rows(copy.schema, copy.tables())
        fields[:0] = [pa.field(field.name, field.type) for field in copy.schema]

    def write(arrays: Sequence[pa.Array]) -> None:
        nonlocal rows
        copied = kept.take(len(arrays[0])).columns if kept else []
        write_all([*(column.combine_chunks() for column in copied), *arrays])
        rows += len(arrays[0])
        report(rows, None)

    schema, output = pa.schema(fields), arguments.output
    with (
        parquet_output(
            output, schema, inputs=arguments.data, overwrite=arguments.overwrite
        ) as write_all,
        progress(title, dataset.num_rows, shown=True) as report,
    ):
        yield write
    say(f"Wrote {rows:,} rows to {without_secrets(output)}")


class UnknownIdCheck:
    """Compares the data's shares of unknown ids with a run's own. All workers make each call."""

    def __init__(
        self, run: TrainedRun, config: Config, embeddings: Embeddings, dataset: Dataset
    ) -> None:
        group = current_group()
        self._usual = group.on_first("opening the run", lambda: _usual_unknown(run))
        self._unknown = UnknownIds(config, embeddings, group)
        self._stride = len(dataset) // _CHECKED_BATCHES + 1

    def update(self, batch: Batch) -> None:
        if self._usual and batch.step % self._stride == 0:
            self._unknown.update(batch)

    def report(self) -> None:
        for column, share in self._unknown.far_above(self._usual).items():
            say(
                f'{share:.0%} of the ids in "{column}" are unknown, against '
                f"{self._usual[column]:.0%} in training. Check how they are spelt, or train on "
                "newer data."
            )


def _usual_unknown(run: TrainedRun) -> dict[str, float]:
    """Training's shares of unknown ids. The scores do not need them, so none will do."""
    try:
        return dict((run.summary() or {}).get("unknown", {}))
    except StoreError:
        raise
    except CheckpointError:
        return {}


def _copy_of(names: list[str], sources: list[str], config: Config) -> ColumnCopy:
    csv = config.text_options(scored=True)
    try:
        found = survey(sources, csv, rows=0)
    except ColumnCountError:
        # A headerless file may lack the labels' columns.
        csv = config.text_options(labelled=False, scored=True)
        found = survey(sources, csv, rows=0)
    return ColumnCopy(sources, csv, found, names)
