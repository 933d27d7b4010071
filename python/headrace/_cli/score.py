"""``headrace predict``."""

from __future__ import annotations

import contextlib
from argparse import Namespace

import numpy as np
import pyarrow as pa

from headrace._cli.column_copy import ColumnCopy, Rows
from headrace._cli.model_text_options import with_text_flags
from headrace._cli.parquet_output import parquet_output
from headrace._cli.trained_run import TrainedRun
from headrace._cli.workers import handed_to_workers, say
from headrace._data.survey import survey
from headrace._distributed.group import current_group
from headrace._distributed.place import rank
from headrace._errors import CheckpointError, ColumnCountError, ConfigError, StoreError
from headrace._evaluation.scorer import worker_batch
from headrace._evaluation.unknown import UnknownIds
from headrace._recipe.config import Config
from headrace._recipe.encoder import Encoder
from headrace._recipe.joint_index import index_jointly
from headrace._storage.outputs import require_file_output
from headrace._storage.stores import without_secrets
from headrace._train.progress import progress

# Unknown ids are counted in about this many batches, spread over the data.
_CHECKED_BATCHES = 64


def predict(arguments: Namespace) -> None:
    if handed_to_workers(arguments, arguments.workers):
        return
    if rank() == 0:
        require_file_output(arguments.output, inputs=arguments.data, overwrite=arguments.overwrite)
    from headrace.torch._recommender import Recommender

    group, run = current_group(), TrainedRun(arguments.run)
    model = Recommender.open(run)
    usual = group.on_first("opening the run", lambda: _usual_unknown(run))
    config, size = with_text_flags(model.config, arguments), worker_batch(model.config) * group.size
    index_jointly(config, arguments.data, group, scored=True)
    dataset = Encoder(config, model.wants).open(arguments.data, size, labelled=False)
    fields = [(f"{label}_score", pa.float32()) for label in config.labels]
    kept = None
    if arguments.keep and group.rank == 0:
        for name in dict(fields).keys() & arguments.keep:
            raise ConfigError(f'cannot keep "{name}": that is the name of a score.')
        copy = _copy_of(arguments.keep, arguments.data, config)
        kept = Rows(copy.schema, copy.tables())
        fields[:0] = [(field.name, field.type) for field in copy.schema]

    trainer = model.trainer(arguments.device, training=False)
    trainer._require_shared(dataset)
    unknown, stride = (
        UnknownIds(config, model.embeddings, group),
        len(dataset) // _CHECKED_BATCHES + 1,
    )
    rows = 0
    with (
        parquet_output(
            arguments.output,
            pa.schema(fields),
            inputs=arguments.data,
            overwrite=arguments.overwrite,
        )
        if group.rank == 0
        else contextlib.nullcontext() as write,
        progress("Predicting", dataset.num_rows, shown=group.rank == 0) as report,
    ):
        for batch, own in trainer._learner.scores(dataset):
            if usual and batch.step % stride == 0:
                unknown.update(batch)
            slices = group.send("predict", {0: own.tobytes()})
            if write is not None:
                scores = np.frombuffer(b"".join(slices), np.float32).reshape(-1, len(config.labels))
                copied = kept.take(len(scores)).columns if kept else []
                write([*(column.combine_chunks() for column in copied), *map(pa.array, scores.T)])
                rows += len(scores)
                report(rows, None)
    say(f"Wrote {rows:,} rows to {without_secrets(arguments.output)}")
    for column, share in unknown.far_above(usual).items():
        say(
            f'{share:.0%} of the ids in "{column}" are unknown, against {usual[column]:.0%} '
            "in training. Check how they are spelt, or train on newer data."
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
