from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from headrace import _arguments, _core
from headrace._data import filters as row_filters
from headrace._data import source as sources
from headrace._data.batch import Batch, ColumnType, index_columns
from headrace._data.csv import Csv
from headrace._data.field import Cross, Field
from headrace._data.source import Mix, Source
from headrace._data.state import (
    Position,
    from_state,
    has_contents,
    lanes_in,
    snapshots_in,
    to_state,
)
from headrace._distributed.place import loader_worker, place
from headrace._errors import CheckpointError, ConfigError, DataError, StoreError


class Dataset:
    """Reads Parquet, ORC, CSV or Arrow data as batches of NumPy arrays.

    Iterating over it gives one epoch of ``Batch`` objects, which C++ threads decode ahead.
    ``len(dataset)`` is the number of steps in an epoch, the same on every worker. The order of the
    rows depends on the data, the settings and the epoch, and never on ``world_size`` or
    ``threads``.

    Args:
        source: A file, folder, glob or URI, an object with ``__arrow_c_stream__`` such as a data
            frame, a list of these, or a ``Mix``. A Delta Lake or Iceberg table is read at its
            current snapshot in all epochs.
        batch_size: The rows of one step, over all workers.
        fields: The columns to read, as names, ``Field`` and ``Cross`` objects; by default, all.
        exclude: Columns to leave out when ``fields`` is not given.
        shuffle: Whether each epoch reads the rows in a new random order.
        seed: The seed of the shuffle.
        drop_remainder: Whether to drop an epoch's last batch if it is short.
        rank: Which slice of every batch this worker reads; by default, its rank in the running job.
        world_size: The number of slices; by default, the number of workers in the running job.
        threads: The number of decoding threads; by default the usable cores, or 16 for an object
            store.
        memory_limit: The memory that reading may use, as bytes or a size such as "512MiB". It also
            sets how many rows are shuffled together.
        lanes: How many places in the data each shuffled batch draws from. Up to this many workers
            decode only their own rows. By default 8, more for large data, or what a loaded state
            has.
        filters: ``(column, comparison, value)`` tuples, all of which a row must pass. A filter on a
            partition key skips whole folders; any other makes batches smaller.
        bucket_by: A list field. Shuffling then puts rows with lists of similar length in one batch.
        expand: For files that store a block of rows in each row: maps each index column to the list
            columns that it indexes.
        holdout: Leaves out one of every ``holdout`` consecutive rows, the same for any seed.
        held_out: Reads only the rows that ``holdout`` leaves out, as a validation set.
        csv: Overrides what is detected in text files.
        map: A function that is called with each batch. The iterator gives what it returns.
    """

    __module__ = "headrace"

    def __init__(
        self,
        source: Source | Mix,
        batch_size: int,
        *,
        fields: Iterable[str | Field | Cross] | None = None,
        exclude: Iterable[str] = (),
        shuffle: bool = False,
        seed: int = 0,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        memory_limit: int | str = "2GiB",
        lanes: int | None = None,
        filters: Iterable[row_filters.Filter] = (),
        bucket_by: str | None = None,
        expand: Mapping[str, Iterable[str]] | None = None,
        holdout: int | None = None,
        held_out: bool = False,
        csv: Csv | None = None,
        map: Callable[[Batch], Any] | None = None,
    ) -> None:
        if map is not None and not callable(map):
            raise ConfigError(f"map must be a function, not {map!r}.")
        if not isinstance(csv, Csv | None):
            raise ConfigError(f"csv must be an hr.Csv, not {csv!r}.")
        if not isinstance(expand, Mapping | None):
            raise ConfigError(
                f"expand must map each index column to a list of columns, not {expand!r}."
            )
        self._map = map
        self._folder = os.getcwd()
        self._settings: dict[str, Any] = {
            "batch_size": _arguments.integer("batch_size", batch_size),
            "fields": _arguments.optional(_arguments.listed, "fields", fields),
            "exclude": _arguments.texts("exclude", exclude),
            "shuffle": _arguments.flag("shuffle", shuffle),
            "seed": _arguments.seed(seed),
            "drop_remainder": _arguments.flag("drop_remainder", drop_remainder),
            "rank": _arguments.optional_integer("rank", rank, bits=32),
            "world_size": _arguments.optional_integer("world_size", world_size, bits=32),
            "threads": _arguments.optional_integer("threads", threads, bits=32),
            "memory_limit": _arguments.size_in_bytes("memory_limit", memory_limit),
            "lanes": _arguments.optional_integer("lanes", lanes, bits=32),
            "filters": [
                row_filters.checked_filter(x) for x in _arguments.listed("filters", filters)
            ],
            "bucket_by": _arguments.optional(_arguments.text, "bucket_by", bucket_by),
            "expand": {
                _arguments.text("an index column", index): _arguments.texts("expand", columns)
                for index, columns in (expand or {}).items()
            },
            "holdout": _arguments.optional_integer("holdout", holdout),
            "held_out": _arguments.flag("held_out", held_out),
            "csv": csv or Csv(),
        }
        self._options = _to_options(self._settings)
        # Those of a loaded state. They replace the default, which another release may choose anew.
        self._saved_lanes: int | None = None
        self._open(sources.as_mix(source))

    def _open(self, mix: Mix) -> None:
        options = self._options
        native, self._mix = sources.resolve(mix)
        self._native, contents = _core.open_dataset(native, options)
        self._contents = f"{contents:016x}"
        self._world_size: int = options.world_size
        self._shared = self._describe_order()
        self._columns = index_columns(self._native.schema)
        self._filled = frozenset(
            field.name
            for field in self._settings["fields"] or ()
            if isinstance(field, Field) and field._fills_nulls
        )
        # Where the next iter() starts, and what state_dict() reports.
        self._start = self._position = self._start_of(0)
        self._iteration = object()
        self._made_in = loader_worker()

    def __reduce__(self) -> tuple[Any, ...]:
        """The description and the position. The copy finds its own rank, unless one was given."""
        try:
            pickle.dumps(self._map)
        except Exception as error:
            raise ConfigError(
                f"the dataset's map function, {self._map!r}, cannot be pickled ({error}). "
                "Define it at the top level of a module."
            ) from error
        mix = sources.portable(self._mix, self._folder)
        return _restore, (mix, self._settings | {"map": self._map}, self.state_dict(), self._start)

    def _variant(self, source: Source | None = None, **changes: Any) -> Dataset:
        """The same, but for the given arguments."""
        mix = sources.portable(self._mix, self._folder) if source is None else source
        settings: dict[str, Any] = {**self._settings, "map": self._map, **changes}
        return Dataset(mix, **settings)

    def __len__(self) -> int:
        """Steps per epoch, the same on every worker."""
        return self._native.num_steps

    @property
    def num_rows(self) -> int:
        """The rows of an epoch, over all workers and before filters."""
        return self._native.num_rows

    @property
    def schema(self) -> dict[str, ColumnType]:
        """For each column of a batch: its ``dtype``, its ``depth`` of lists, and a fixed
        ``length``.
        """
        return {name: column_type for name, (_, column_type) in self._columns.items()}

    def __iter__(self) -> Iterator[Any]:
        """Starts the next epoch, or continues where ``load_state_dict`` said."""
        return self._start_epoch()

    def _start_epoch(self) -> _Epoch:
        if (worker := loader_worker()) is not None:
            has_own_slice = worker.num_workers == 1 or self._settings["rank"] is not None
            if worker is not self._made_in or not has_own_slice:
                raise ConfigError(
                    "a DataLoader's workers would repeat this dataset's batches. It has its own "
                    "threads: use headrace.torch.Loader(dataset), or num_workers=0."
                )
        start = self._start
        native = self._native.read(*start, self._lanes)
        self._position, self._start = start, self._start_of(start.epoch + 1)
        self._iteration = object()
        return _Epoch(self, native, start)

    def repeat(self, epochs: int | None = None) -> Iterator[Any]:
        """Iterates over several epochs in a row.

        ``batch.epoch`` and ``batch.is_last`` show the boundaries.

        Args:
            epochs: Stops once this many epochs are done, counting those before a loaded state. By
                default it never stops.
        """
        end = _arguments.optional_integer("epochs", epochs)
        numbers = count(self._start.epoch) if end is None else range(self._start.epoch, end)
        return (batch for _ in (numbers if len(self) else ()) for batch in self)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the ``epoch`` of the next iteration. A loaded position within it is kept."""
        epoch = _arguments.integer("epoch", epoch, bits=63)
        if epoch < 0:
            raise ConfigError(f"epoch must not be negative, but is {epoch}.")
        self._move_to(self._start if epoch == self._start.epoch else self._start_of(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch handed out, as plain JSON data."""
        return to_state(self._position, *self._identity(), self._contents, self._snapshots)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration continue at ``state``, which any worker may have saved.

        Delta Lake and Iceberg tables go back to the snapshots that it was saved on, which may
        change ``len(dataset)``.
        """
        before = dict(vars(self))
        try:
            self._pin(snapshots_in(state))
            if self._settings["shuffle"] and self._settings["lanes"] is None:
                self._saved_lanes = lanes_in(state)
                self._shared = self._describe_order()
            self._move_to(from_state(state, *self._identity(), self._contents, len(self)))
        except BaseException:
            vars(self).update(before)
            raise

    @property
    def _snapshots(self) -> list[str]:
        return sources.snapshots(self._mix)

    def _pin(self, snapshots: list[str]) -> None:
        """Reads these versions of the tables from now on. Other data keeps its fingerprint."""
        if snapshots == self._snapshots or len(snapshots) != len(self._snapshots):
            return
        start = self._start
        try:
            self._open(sources.at_snapshots(sources.portable(self._mix, self._folder), snapshots))
        except StoreError:
            raise
        except DataError as error:
            raise CheckpointError(
                f"the snapshot to continue on is gone or cannot be read: {error} Keep a table's "
                "old versions for as long as a run may resume, or start anew."
            ) from error
        self._move_to(self._start_of(start.epoch))

    def _move_to(self, position: Position) -> None:
        self._start = self._position = position
        self._iteration = object()

    def _start_of(self, epoch: int) -> Position:
        return Position(epoch, 0, self._native.block_steps)

    def _identity(self) -> tuple[str, dict[str, Any]]:
        names = ["batch_size", "shuffle", "drop_remainder"]
        names += ["seed", "lanes", "memory_limit", "bucket_by"] if self._settings["shuffle"] else []
        settings = self._settings | {"lanes": self._lanes}
        return f"{self._native.fingerprint:016x}", {name: settings[name] for name in names}

    @property
    def _lanes(self) -> int:
        return self._saved_lanes or self._native.lanes

    def _describe_order(self) -> str:
        """What workers that slice one dataset must agree on."""
        return "" if self._world_size == 1 else "files {}, {}".format(*self._identity())


class _Epoch(Iterator[Any]):
    """Dropping it stops the reading and frees its files and memory."""

    def __init__(self, dataset: Dataset, native: _core.Epoch, position: Position) -> None:
        self._dataset = dataset
        self._native: _core.Epoch | None = native
        self._position = position
        self._iteration = dataset._iteration
        # The dataset may move to another snapshot meanwhile.
        self._columns, self._steps = dataset._columns, len(dataset)
        self._lock = threading.Lock()
        # Read but not handed out, because map raised.
        self._pending: _core.Batch | None = None
        self._whole: dict[str, Any] = {}

    def __next__(self) -> Any:
        step = self._advance(report=True)
        if step is None:
            raise StopIteration
        return step[0]

    def unreported(self) -> Iterator[tuple[Any, Position]]:
        """For reading ahead: each batch, and what to ``report`` when it is handed out."""
        return iter(lambda: self._advance(report=False), None)

    def report(self, position: Position) -> None:
        if self._iteration is self._dataset._iteration:
            self._dataset._position = position

    def _advance(self, *, report: bool) -> tuple[Any, Position] | None:
        dataset = self._dataset
        with self._lock:
            if self._pending is None and self._native is not None:
                self._pending = self._native.next()
            if self._pending is None:
                self._native = None
                return None
            epoch, step, block_steps = self._position
            is_last = step + 1 == self._steps
            if self._pending.first_row == 0:
                self._whole = {}
            batch = Batch(
                self._pending,
                self._columns,
                epoch,
                step,
                is_last,
                dataset._shared,
                self._whole,
                dataset._filled,
            )
            try:
                result = batch if dataset._map is None else dataset._map(batch)
            except StopIteration as error:
                raise ConfigError("the map function raised StopIteration.") from error
            self._pending = None
            self._position = Position(epoch, step + 1, block_steps)
            if is_last:
                self._native, self._whole = None, {}
                self._position = dataset._start_of(epoch + 1)
            if report:
                self.report(self._position)
            return result, self._position


def _restore(mix: Mix, settings: dict[str, Any], state: dict[str, Any], start: Position) -> Dataset:
    dataset = Dataset(mix, **settings)
    if state["data"] != dataset._identity()[0] or not has_contents(state, dataset._contents):
        raise DataError("the files have changed since the dataset was pickled. Create it again.")
    dataset.load_state_dict(state)
    dataset._start = start
    return dataset


def _to_options(settings: Mapping[str, Any]) -> _core.DatasetOptions:
    options = _core.DatasetOptions()
    plain = dict(settings)
    options.rank, options.world_size = _place_among_workers(
        plain.pop("rank"), plain.pop("world_size")
    )
    options.filters = [row_filters.to_native(entry) for entry in plain.pop("filters")]
    period, takes_held_out = plain.pop("holdout"), plain.pop("held_out")
    if period is not None:
        options.set_holdout(period, takes_held_out)
    elif takes_held_out:
        raise ConfigError("held_out needs the holdout that chooses those rows.")
    options.csv = plain.pop("csv")._to_native()
    if (fields := plain.pop("fields")) is not None:
        options.crosses = [field._to_native() for field in fields if isinstance(field, Cross)]
        options.fields = [
            (field if isinstance(field, Field) else Field(field))._to_native()
            for field in fields
            if not isinstance(field, Cross)
        ]
    for name, value in plain.items():
        setattr(options, name, value)
    return options


def _place_among_workers(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size == 1 or (rank is not None and world_size is not None):
        return rank or 0, world_size
    own_rank, own_size = place()
    return own_rank if rank is None else rank, own_size if world_size is None else world_size
