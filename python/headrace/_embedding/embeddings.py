from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace import _arguments, _core
from headrace._arguments import StrPath
from headrace._data.batch import Batch
from headrace._distributed.group import ALONE, Group, current_group
from headrace._embedding import archive
from headrace._embedding.config import Feature, Table
from headrace._embedding.gpu import Gpu, TorchAllocator, gpu_of
from headrace._embedding.inputs import as_ids, as_matrix, count_rows, feature_inputs
from headrace._embedding.lookup import Lookup, Prepared
from headrace._embedding.manifest import Manifest, describe_features, read_manifest
from headrace._embedding.plan import describe_plan
from headrace._embedding.selection import Selection
from headrace._embedding.shards import Shards
from headrace._embedding.stepping import Clipping, step_tables
from headrace._embedding.table_files import TableFiles, reading
from headrace._errors import ConfigError, DataError

_COUNTERS = (
    "rows",
    "candidates",
    "bytes",
    "device_bytes",
    "admissions",
    "evictions",
    "ids_looked_up",
    "ids_unknown",
)


# Each copy of a replicated table has these of its own.
_LOCAL_COUNTERS = ("bytes", "device_bytes", "ids_looked_up", "ids_unknown")
_CACHED_SELECTIONS = 64


class Embeddings:
    """A set of embedding tables with their optimizers, and the features that look them up.

    A training step is ``lookup``, ``backward`` and ``step``; only ``step`` changes trained rows.
    All methods are thread-safe.

    Among several workers, each holds a shard of every table. All workers must then make the same
    calls in the same order, except for ``backward`` and ``zero_grad``, and results cover all
    shards.

    Args:
        tables: The tables, by name.
        features: The features, by name.
        seed: The seed of the rows' initial values.
        threads: The number of threads; by default, the usable cores. Results do not depend on it.
        sharded: If false, the tables belong to this process alone, even among several workers.
        wire: The type in which rows and gradients travel between workers.
    """

    __module__ = "headrace"

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
        seed: int = 0,
        threads: int | None = None,
        *,
        sharded: bool = True,
        wire: Literal["float32", "float16", "bfloat16"] = "float32",
    ) -> None:
        _arguments.choice("wire", wire, ("float32", "float16", "bfloat16"))
        self._wire = wire
        self._alone = not _arguments.flag("sharded", sharded)
        self._group = ALONE if self._alone else current_group()
        self._tables = _declared("tables", tables, Table)
        self._features = _declared("features", features, Feature)
        self._seed = _arguments.seed(seed)
        self._threads = _arguments.optional_integer("threads", threads, bits=32)
        gpu = gpu_of(self._tables)
        self._native = _core.Embeddings(
            [table._to_native(name) for name, table in self._tables.items()],
            [feature._to_native(name) for name, feature in self._features.items()],
            self._seed,
            self._threads,
            self._group.rank,
            self._group.size,
            gpu or 0,
            TorchAllocator.if_present(gpu),
        )
        self._shards = None
        if self._group.size > 1:
            self._group.require_same("their tables", self._declaration() | {"wire": wire})
            self._shards = Shards(self._native, self._tables, self._group, wire)
        self._gpu: Gpu | None = None
        if gpu is not None:
            self._use_gpu(gpu)
        self._all = Selection(self._features, None)
        self._selections: dict[frozenset[str], Selection] = {}
        self._columns = self._all.columns
        self._skipped_steps = 0
        # The rows of this step's batch, and the time of all work on the tables.
        self._last_rows, self._seconds = 0, 0.0
        # How often the waiting gradients were applied or discarded.
        self._clears = 0
        # All that the package's other code uses in order to save and load these tables.
        self._files = TableFiles(self._native, self._group, self._tables, self._features)

    @classmethod
    def open(
        cls,
        folder: StrPath,
        features: Mapping[str, Feature] | None = None,
        *,
        writable: bool = False,
        verify: bool = True,
        threads: int | None = None,
    ) -> Embeddings:
        """Opens saved tables, as they were declared. A delta finds its parents.

        Args:
            folder: A folder that ``save`` wrote.
            features: Features to use in place of the saved ones.
            writable: Whether to load the tables for training. Otherwise the rows stay in their
                files, memory-mapped and without optimizer state, and each worker maps all of them.
            verify: Whether to read memory-mapped files once, to check their checksums.
            threads: The number of threads; by default, the usable cores.
        """
        with reading(folder):
            manifest = read_manifest(folder)
            if not writable:
                chain = _core.TableManifest.read_chain(Path(folder))
                return cls._mapped(manifest, chain, features, verify=verify, threads=threads)
        features = manifest.declared_features() if features is None else features
        embeddings = cls(manifest.declared_tables(), features, manifest.seed, threads)
        embeddings.load(folder)
        return embeddings

    @classmethod
    def _mapped(
        cls,
        manifest: Manifest,
        chain: Sequence[_core.TableManifest],
        features: Mapping[str, Feature] | None = None,
        *,
        parent: Embeddings | None = None,
        verify: bool = True,
        threads: int | None = None,
    ) -> Embeddings:
        """``chain`` ends in ``manifest``; see ``TableFiles.map_read_only``."""
        tables = {name: replace(x, frozen=True) for name, x in manifest.declared_tables().items()}
        features = manifest.declared_features() if features is None else features
        embeddings = cls(tables, features, manifest.seed, threads, sharded=False)
        embeddings._alone = False
        older = None if parent is None else parent._files
        embeddings._files.map_read_only(chain, older, verify=verify)
        return embeddings

    @property
    def tables(self) -> Mapping[str, Table]:
        """The tables' settings, by name."""
        return MappingProxyType(self._tables)

    @property
    def features(self) -> Mapping[str, Feature]:
        """The features, by name."""
        return MappingProxyType(self._features)

    @property
    def steps(self) -> int:
        """The number of steps taken, not counting skipped ones."""
        return self._native.steps()

    @property
    def skipped_steps(self) -> int:
        """The number of steps that this object skipped because a gradient was not finite."""
        return self._skipped_steps

    def prepare(
        self,
        batch: Mapping[str, Any],
        training: bool = True,
        *,
        features: Sequence[str] | None = None,
    ) -> Prepared:
        """Does the first part of a lookup ahead: deduplicates the ids, and sends them to their
        shards.

        It reads no row, so another thread can prepare the next batch during a step. Give the result
        to ``lookup``, with the same ``training``.

        Args:
            batch: A mapping from column name to ids.
            training: As for ``lookup``.
            features: As for ``lookup``.
        """
        return self._prepare(batch, bool(training), self._group.ahead, self._select(features))

    def lookup(
        self,
        batch: Mapping[str, Any] | Prepared,
        training: bool = True,
        *,
        features: Sequence[str] | None = None,
    ) -> Lookup:
        """Returns the features' vectors. Any number of lookups, of any sizes, may precede a step.

        Args:
            batch: A mapping from column name to ids, such as a ``Batch``, or the result of
                ``prepare``.
            training: Whether ids are counted and admitted. If false, the lookup changes nothing.
            features: Looks up only these features, in the order declared. The batch then needs only
                their columns.
        """
        return self._lookup(batch, training, features, on_gpu=False)

    def _select(self, features: Sequence[str] | None) -> Selection:
        if features is None:
            return self._all
        names = frozenset(_arguments.texts("features", features))
        if (known := self._selections.get(names)) is not None:
            return known
        if not names:
            raise ConfigError("features is empty. Name at least one, or leave it out for all.")
        for name in sorted(names - self._features.keys()):
            near = _core.suggest(name, list(self._features))
            raise ConfigError(f'there is no feature "{name}" to look up. {near}')
        if len(names) == len(self._features):
            return self._all
        selection = Selection(
            {name: each for name, each in self._features.items() if name in names},
            self._native.select(sorted(self._all.numbered[name][0] for name in names)),
        )
        if len(self._selections) >= _CACHED_SELECTIONS:
            self._selections = {}
        self._selections[names] = selection
        return selection

    def _use_gpu(self, ordinal: int) -> None:
        if self._gpu is None or self._gpu.ordinal != ordinal:
            self._gpu = Gpu(self._native, ordinal)
            if self._shards is not None:
                self._shards.gpu = self._gpu

    def _lookup(
        self,
        batch: Mapping[str, Any] | Prepared,
        training: bool,
        features: Sequence[str] | None,
        *,
        on_gpu: bool,
    ) -> Lookup:
        """If ``on_gpu``, the vectors stay there, where only PyTorch's layer can read them."""
        with self._timed():
            training, ahead = bool(training), isinstance(batch, Prepared)
            selection = self._select(features)
            prepared = (
                batch
                if isinstance(batch, Prepared)
                else self._prepare(batch, training, self._group, selection)
            )
            if prepared.training != training or prepared.owner is not self._native:
                raise ConfigError(
                    "this batch was prepared for other tables, or with another training=."
                )
            if features is not None and prepared.selection.columns != selection.columns:
                raise ConfigError("this batch was prepared with other features=.")
            if self._shards is not None and prepared.requests is not None:
                native = self._shards.answer(
                    prepared.native,
                    prepared.requests,
                    training=training,
                    ahead=ahead,
                    on_gpu=on_gpu,
                )
            elif on_gpu and self._gpu is not None:
                native = _core.gpu_look_up(
                    self._native, prepared.native, training, self._gpu.stream
                )
            else:
                native = self._native.lookup(prepared.native, training)
            if prepared.selection is self._all or not self._last_rows:
                self._last_rows = native.num_rows
            return Lookup(native, prepared)

    def _prepare(
        self, batch: Mapping[str, Any], training: bool, group: Group, selection: Selection
    ) -> Prepared:
        inputs = feature_inputs(batch, selection.columns)
        native, requests, fraction = self._native.prepare(inputs, selection.native), None, None
        if self._shards is not None:
            shared = (
                isinstance(batch, Batch)
                and batch._shared
                and f"{batch._shared}, epoch {batch.epoch}, step {batch.step}"
            )
            requests, fraction = self._shards.request(
                group, native, shared or "", count_rows(inputs), training=training
            )
        return Prepared(self._native, native, selection, inputs, training, requests, fraction)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter() - self._group.seconds
        yield
        self._seconds += time.perf_counter() - self._group.seconds - start

    def backward(self, found: Lookup, grads: Mapping[str, Any] | ArrayLike) -> None:
        """Accumulates the gradients of a lookup for the next ``step``.

        Args:
            found: The result of ``lookup``.
            grads: One array shaped like ``found.packed``, or a mapping like ``found``, in which
                features without a gradient may be left out.
        """
        if not isinstance(found, Lookup):
            raise ConfigError(f"found must be what lookup() returned, not {type(found)}.")
        if not isinstance(grads, Mapping):
            packed = as_matrix("the packed gradient", grads, found.packed.shape)
            self._native.backward_packed(found._native, packed)
            return
        for name in grads:
            if name not in found:
                near = _core.suggest(str(name), list(found))
                raise DataError(
                    f'there is a gradient for "{name}", which is no feature of this lookup. {near}'
                )
        self._native.backward(
            found._native,
            [None if grads.get(n) is None else found._gradient(n, grads[n]) for n in found],
        )

    def step(
        self,
        *,
        loss_scale: float = 1.0,
        clipvalue: float | None = None,
        row_clipnorm: float | None = None,
        global_clipnorm: float | None = None,
    ) -> bool:
        """Updates the rows with each id's summed gradient, and then evicts rows beyond the limits.

        The arguments apply in their order.

        Args:
            loss_scale: Divides the gradients, to undo the scaling of the loss.
            clipvalue: Clips each element of a gradient to this magnitude.
            row_clipnorm: Clips the norm of each row's gradient to this.
            global_clipnorm: Clips the norm of all gradients together to this.

        Returns:
            False if a gradient was not finite. All are then discarded, and nothing changes.
        """
        if not 0 < _arguments.number("loss_scale", loss_scale) < math.inf:
            raise ConfigError(f"loss_scale must be finite and above 0, not {loss_scale!r}.")
        clipping = Clipping(clipvalue, row_clipnorm, global_clipnorm)
        return step_tables(self._group, [(self, 1 / loss_scale)], clipping) is not None

    def zero_grad(self) -> None:
        """Discards the accumulated gradients."""
        self._native.zero_grad()
        self._clears += 1

    def lr(self, table: str) -> float:
        """Returns the current learning rate of ``table``."""
        return self._native.lr(self._name(table))

    def set_lr(self, table: str, lr: float) -> None:
        """Sets the learning rate of ``table`` to ``lr`` for the steps to come."""
        self._native.set_lr(self._name(table), _arguments.number("lr", lr))

    def clear_candidates(self) -> None:
        """Resets the counts towards ``admit_after`` of the ids that have no row yet.

        Call it before each further epoch, or a rare id is admitted only because the data repeats.
        """
        self._native.clear_candidates()

    def stats(self) -> dict[str, dict[str, Any]]:
        """Returns each table's counters, over all workers.

        They are ``rows``, ``candidates`` (ids that are counted but not admitted), ``bytes``,
        ``device_bytes``, ``admissions``, ``evictions``, ``ids_looked_up``, ``ids_unknown`` (those
        without a row) and ``unknown_rate``.
        """
        counts = np.zeros((len(self._tables), len(_COUNTERS)), np.int64)
        for index, name in enumerate(self._tables):
            native, counted = self._native.stats(name), self._counts_here(name)
            counts[index] = [
                getattr(native, key) * (counted or key in _LOCAL_COUNTERS) for key in _COUNTERS
            ]
        totals = np.sum(self._group.gather_arrays("stats()", counts), axis=0).reshape(counts.shape)
        stats = {
            name: dict(zip(_COUNTERS, row, strict=True))
            for name, row in zip(self._tables, totals.tolist(), strict=True)
        }
        return {
            name: {**each, "unknown_rate": each["ids_unknown"] / max(each["ids_looked_up"], 1)}
            for name, each in stats.items()
        }

    def plan(self) -> str:
        """Describes which tables are sharded and which replicated, with their memory per worker."""
        return describe_plan(self._tables, self._group.size)

    def ids(self, table: str) -> NDArray[np.int64]:
        """Returns the ids that have a row in ``table``, in ascending order."""
        ids = self._native.ids(self._name(table))
        if self._shards is None:
            return ids
        own = ids if self._counts_here(table) else ids[:0]
        return np.sort(np.concatenate(self._group.gather_arrays("ids()", own, f'table "{table}"')))

    def read(self, table: str, ids: ArrayLike) -> NDArray[np.float32]:
        """Returns a copy of the rows of ``ids`` in ``table``; zeros for an id without a row."""
        keys = as_ids(f'table "{self._name(table)}"', ids)
        rows = np.empty((*keys.shape, self._tables[table].dim), np.float32)
        (self._shards or self._native).read(table, keys, rows)
        return rows

    def write(self, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets the ``rows`` of ``ids`` in ``table``, adding any that are missing.

        Optimizer state stays as it is.
        """
        where = f'table "{self._name(table)}"'
        keys = as_ids(where, ids)
        shape = (*keys.shape, self._tables[table].dim)
        given = np.empty(shape, np.float32) if keys.size == 0 and np.size(rows) == 0 else rows
        matrix = np.ascontiguousarray(as_matrix(f"the rows for {where}", given, shape))
        if self._shards is not None:
            keys, matrix = self._shards.owned(table, keys, matrix, "write()")
        self._native.write(table, keys, matrix)

    def erase(self, table: str, ids: ArrayLike) -> int:
        """Removes ``ids`` from ``table``, and returns how many of them had a row.

        Their optimizer state and their counts towards ``admit_after`` go too.
        """
        keys = as_ids(f'table "{self._name(table)}"', ids)
        if self._shards is not None:
            keys, _ = self._shards.owned(table, keys, None, "erase()")
        return int(
            self._group.sum(
                "erase()", [self._native.erase(table, keys) * self._counts_here(table)]
            )[0]
        )

    def save(self, folder: StrPath, *, parent: StrPath | None = None) -> None:
        """Saves the rows, the optimizer state, the ids' counts and ages, and the step number.

        Args:
            folder: Where to save. An earlier save there stays intact until this one is complete.
            parent: The folder that these tables were last saved to or loaded from. With it, the
                save is a delta, which holds only what has changed since.
        """
        self._files.save(folder, parent)

    def load(
        self,
        folder: StrPath | Sequence[StrPath],
        *,
        optimizer_state: bool = True,
        partial: bool = False,
    ) -> None:
        """Replaces the tables with saved ones. On any error, nothing changes.

        Args:
            folder: A folder that ``save`` wrote. A delta finds its parents by itself; if they have
                moved, list all folders, oldest first.
            optimizer_state: Whether to load the optimizer state. Otherwise it starts afresh.
            partial: Whether the saved tables may differ from these. A table that the save lacks
                then starts empty, one that only the save has is skipped, and one that now has a
                larger ``dim`` gets rows that end in zeros.
        """
        self._files.load(folder, optimizer_state=optimizer_state, partial=partial)

    def __reduce__(self) -> tuple[Any, ...]:
        rates = {name: self.lr(name) for name in self._tables}
        declared = (self._tables, self._features, self._seed, self._threads)
        return (
            functools.partial(Embeddings, sharded=not self._alone),
            declared,
            (archive.to_array(self), rates),
        )

    def __setstate__(self, state: tuple[NDArray[np.uint8], dict[str, float]]) -> None:
        archive.from_array(self, state[0])
        for name, lr in state[1].items():
            self.set_lr(name, lr)

    def _to_json(self) -> dict[str, Any]:
        """The declaration, without any row. Pairs keep their order where keys would be sorted."""
        return {
            "tables": [[name, table._to_json()] for name, table in self._tables.items()],
            "features": list(map(list, describe_features(self._features).items())),
            "seed": str(self._seed),
            "sharded": not self._alone,
        }

    @classmethod
    def _from_json(cls, declared: Mapping[str, Any]) -> Embeddings:
        tables = {name: Table._from_json(settings) for name, settings in declared["tables"]}
        features = {name: Feature(**settings) for name, settings in declared["features"]}
        return cls(tables, features, int(declared["seed"]), sharded=declared["sharded"])

    def _counts_here(self, table: str) -> bool:
        return self._shards is None or self._shards.counts_here(table)

    def _declaration(self) -> dict[str, Any]:
        declared: dict[str, Any] = {"seed": self._seed, "order": [*self._tables, *self._features]}
        for name, table in self._tables.items():
            declared |= {
                f'{key} of table "{name}"': value for key, value in table._to_json().items()
            }
        return declared | {
            f'feature "{name}"': repr(feature) for name, feature in self._features.items()
        }

    def _name(self, table: str) -> str:
        if isinstance(table, str) and table in self._tables:
            return table
        return _arguments.choice("table", table, self._tables)


def _declared(name: str, values: Any, kind: type) -> dict[str, Any]:
    if not isinstance(values, Mapping) or not all(isinstance(v, kind) for v in values.values()):
        raise ConfigError(f"{name} must map names to hr.{kind.__name__} objects.")
    return dict(values)
