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
    """Rows of ``dim`` floats, one for each int64 id that earns one. No two ids share a row.

    Args:
        admit_after: An id gets its row in the training lookup where its count reaches this.
        ttl_steps: A step drops the rows that no training lookup touched during this many steps.
        max_rows: A step then drops the rows beyond this, in the order that ``eviction`` gives.
        eviction: "lru" drops the least recently used first, "lfu" the least often used.
        max_candidates: Bounds the ids that are counted but not admitted; the rarest are forgotten.
        dtype: How weights are stored. Updates of 16-bit rows are rounded at random, without bias.
            "int8" is for frozen tables.
        fixed_rows: Maps all ids to this many rows, as ``id_mapping`` says. Ids may then collide.
        frozen: Training neither adds, changes nor drops rows.
        spill_folder: Keeps the rows in a memory-mapped file there, so that they can exceed RAM.
        replicated: Among several workers, each holds the whole table. By default, only a small
            frozen table is replicated.
        device: "cuda" or "cuda:N" keeps the table on that GPU.
        device_memory: Keeps only the most used rows there, in this many bytes.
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
    """One use of a table.

    Args:
        pooling: Makes one vector of all ids of a row. ``None`` gives a sequence of vectors.
        column: The column of ids; by default, the one with the feature's own name.
        max_length: Keeps the last ids of each row. A sequence is padded to this length.
        weights: A column with one weight per id.
        ragged: Gives a sequence with a ``max_length`` as a ``Ragged``, instead of padding it.
        inner_pooling: For a sequence from lists of lists: one vector per inner list.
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
