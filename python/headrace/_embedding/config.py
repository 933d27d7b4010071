"""The declarations of tables and features, and their form in a manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from headrace import _arguments, _core
from headrace._arguments import StrPath
from headrace._embedding.gpu import check_name
from headrace._embedding.initializers import INITIALIZERS, Initializer, Normal
from headrace._embedding.optimizers import OPTIMIZERS, Adagrad, TableOptimizer
from headrace._errors import ConfigError

Pooling = Literal["sum", "mean", "sqrtn"]

_INDEX_BYTES = 21
_SMALL_TABLE_BYTES = 64 << 20
_DEFAULT_OPTIMIZER = Adagrad(0.05)
_DEFAULT_INITIALIZER = Normal()
_TABLE_CHOICES = {
    "dtype": _core.Precision,
    "eviction": _core.Eviction,
    "id_mapping": _core.IdMapping,
}


@dataclass(frozen=True)
class Table:
    """The settings of an embedding table, which grows by a row for each int64 id that it admits.

    No two ids share a row, unless ``fixed_rows`` is set. An id without a row reads as zeros.

    Args:
        dim: The length of each row.
        optimizer: How the rows are updated.
        admit_after: An id gets its row once training lookups have seen it this many times.
        ttl_steps: Evicts a row that no training lookup has touched for this many steps.
        max_rows: After each step, evicts rows until the table has at most this many.
        eviction: Which rows ``max_rows`` evicts first: the least recently used ("lru") or the least
            often used ("lfu").
        max_candidates: How many ids without a row are counted towards ``admit_after``; the rarest
            are forgotten. By default 2^24, or with ``max_rows`` four times that limit and at least
            2^20.
        initializer: The values of a new row. They depend only on the seed, the table's name and the
            id.
        dtype: The type in which rows are stored. Updates of 16-bit rows use stochastic rounding.
            "int8" is for frozen tables.
        fixed_rows: Maps all ids to this many rows, so that ids may collide.
        id_mapping: How an id finds its row among ``fixed_rows``: by its "hash", by "modulo", or, if
            "bounded", as the row's own number, where any other id is a ``DataError``.
        frozen: Whether training leaves the table as it is: it adds, changes and evicts no rows.
        spill_folder: A folder in which the rows are kept as a memory-mapped file, so that they can
            exceed RAM.
        replicated: Whether each worker holds the whole table, not a shard. By default, only a
            frozen table of at most 64 MiB, by its ``fixed_rows`` or ``max_rows``, is replicated.
        device: "cpu", or "cuda" or "cuda:N" to keep the table on that GPU.
        device_memory: Keeps only the most used rows on the GPU, in this much memory: bytes, or a
            size such as "1GiB".
    """

    dim: int
    optimizer: TableOptimizer = _DEFAULT_OPTIMIZER
    admit_after: int = 1
    ttl_steps: int | None = None
    max_rows: int | None = None
    _: KW_ONLY
    eviction: Literal["lru", "lfu"] = "lru"
    max_candidates: int | None = None
    initializer: Initializer = _DEFAULT_INITIALIZER
    dtype: Literal["float32", "float16", "bfloat16", "int8"] = "float32"
    fixed_rows: int | None = None
    id_mapping: Literal["hash", "modulo", "bounded"] = "hash"
    frozen: bool = False
    spill_folder: StrPath | None = None
    replicated: bool | None = None
    device: str = "cpu"
    device_memory: int | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, TableOptimizer):
            raise ConfigError(f"optimizer must be one such as hr.Adam(lr), not {self.optimizer!r}.")
        if not isinstance(self.initializer, Initializer):
            raise ConfigError(
                f"initializer must be one such as hr.Normal(), not {self.initializer!r}."
            )
        if not isinstance(self.spill_folder, str | os.PathLike | None):
            raise ConfigError(f"spill_folder must be a path, not {self.spill_folder!r}.")
        for name in ("dim", "admit_after"):
            object.__setattr__(self, name, _arguments.integer(name, getattr(self, name)))
        for name in ("ttl_steps", "max_rows", "max_candidates", "fixed_rows"):
            object.__setattr__(self, name, _arguments.optional_integer(name, getattr(self, name)))
        object.__setattr__(self, "frozen", _arguments.flag("frozen", self.frozen))
        _arguments.optional(_arguments.flag, "replicated", self.replicated)
        object.__setattr__(self, "device", check_name(self.device))
        budget = _arguments.optional(_arguments.size_in_bytes, "device_memory", self.device_memory)
        object.__setattr__(self, "device_memory", budget)
        for name, choices in _TABLE_CHOICES.items():
            _arguments.choice(name, getattr(self, name), choices.__members__)

    def _to_native(self, name: str) -> _core.TableConfig:
        native = _core.TableConfig()
        native.name = _arguments.text("a table's name", name)
        for key, value in vars(self).items():
            if key in _TABLE_CHOICES:
                value = _TABLE_CHOICES[key][value]
            elif isinstance(value, TableOptimizer | Initializer):
                value = value._to_native()
            elif key == "spill_folder" and value is not None:
                value = os.path.abspath(value)
            elif key == "device":
                key, value = "on_device", value != "cpu"
            if value is not None:
                setattr(native, key, value)
        native.replicated = self._is_replicated
        return native

    @property
    def _row_bytes(self) -> int:
        """Weights, optimizer state and about the index."""
        weights = {"float32": 4 * self.dim, "int8": 4 + self.dim}.get(self.dtype, 2 * self.dim)
        return (
            weights
            + (0 if self.frozen else 4 * self.optimizer._state_size(self.dim))
            + _INDEX_BYTES
        )

    @property
    def _row_limit(self) -> int | None:
        return min(filter(None, (self.fixed_rows, self.max_rows)), default=None)

    @property
    def _is_replicated(self) -> bool:
        # A copy of a table that learns needs every worker's gradients, which is never less traffic
        # than fetching the distinct rows. A copy of a frozen one needs nothing.
        if self.replicated is not None:
            return self.replicated
        return (
            self.frozen
            and self._row_limit is not None
            and self._row_limit * self._row_bytes <= _SMALL_TABLE_BYTES
        )

    def _to_json(self) -> dict[str, Any]:
        settings = dict(vars(self))
        settings["optimizer"] = vars(self.optimizer) | {"kind": self.optimizer._kind}
        settings["initializer"] = vars(self.initializer) | {"kind": self.initializer._kind}
        # These belong to one machine.
        del settings["spill_folder"], settings["device"], settings["device_memory"]
        return settings

    @classmethod
    def _from_json(cls, settings: Mapping[str, Any]) -> Table:
        optimizer, initializer = dict(settings["optimizer"]), dict(settings["initializer"])
        objects = {
            "optimizer": OPTIMIZERS[optimizer.pop("kind")](**optimizer),
            "initializer": INITIALIZERS[initializer.pop("kind")](**initializer),
        }
        return cls(**{**settings, **objects})


@dataclass(frozen=True)
class Feature:
    """A column of ids, the embedding table that it looks up, and how its vectors are pooled.

    Args:
        table: The table's name. Several features may share one table.
        pooling: How the vectors of a row's ids become one. "sqrtn" is their sum over the square
            root of their number. ``None`` gives the sequence of vectors.
        column: The column of ids; by default, the one with the feature's own name.
        max_length: Keeps only this many ids from the end of each row. A sequence is padded with
            zeros to this length.
        weights: A column with a weight for each id.
        ragged: Whether a sequence with a ``max_length`` is a ``Ragged``, not padded.
        inner_pooling: For a sequence from lists of lists: pools each inner list into one vector.
    """

    table: str
    _: KW_ONLY
    pooling: Pooling | None = "sum"
    column: str | None = None
    max_length: int | None = None
    weights: str | None = None
    ragged: bool = False
    inner_pooling: Pooling | None = None

    def __post_init__(self) -> None:
        _arguments.text("a feature's table", self.table)
        for name in ("pooling", "inner_pooling"):
            if getattr(self, name) is not None:
                _arguments.choice(name, getattr(self, name), _core.Pooling.__members__)
        for name in ("column", "weights"):
            if getattr(self, name) is not None:
                _arguments.text(name, getattr(self, name))
        length = _arguments.optional_integer("max_length", self.max_length)
        object.__setattr__(self, "max_length", length)
        object.__setattr__(self, "ragged", _arguments.flag("ragged", self.ragged))

    @property
    def _padded(self) -> bool:
        return self.pooling is None and self.max_length is not None and not self.ragged

    def _to_native(self, name: str) -> _core.FeatureConfig:
        native = _core.FeatureConfig()
        native.name = _arguments.text("a feature's name", name)
        native.table = self.table
        native.pooling = _core.Pooling[self.pooling] if self.pooling else None
        native.inner_pooling = _core.Pooling[self.inner_pooling] if self.inner_pooling else None
        native.max_length = self.max_length
        native.ragged = self.ragged
        return native
