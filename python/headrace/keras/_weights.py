"""How tables take part in Keras's weights and files."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

import keras
import numpy as np

from headrace._embedding.archive import Snapshot
from headrace._embedding.embeddings import Embeddings
from headrace._errors import CheckpointError, ConfigError
from headrace.keras._internals import is_using_legacy_format

_VERSION = 1


def refuse_legacy_format() -> None:
    """Keras's legacy HDF5 format stores variables alone, and calls no hook of a layer."""
    if is_using_legacy_format():
        raise ConfigError("a legacy .h5 file cannot hold the tables. Use a .keras file.")


class _Copy(np.ndarray):
    """What ``get_weights`` gives for the tables: a zero that carries a snapshot."""

    snapshot: Snapshot | None

    def __array_finalize__(self, source: Any) -> None:
        self.snapshot = getattr(source, "snapshot", None)


class TablesWeight(keras.Variable):
    """Stands for the tables in ``get_weights`` and ``set_weights``, as early stopping uses them."""

    def __init__(self, embeddings: Embeddings) -> None:
        super().__init__(np.zeros((), np.float32), trainable=False, name="tables")
        self._embeddings = embeddings

    @property
    def value(self) -> Any:
        refuse_legacy_format()
        return super().value

    def numpy(self) -> _Copy:
        copy = np.zeros((), np.float32).view(_Copy)
        copy.snapshot = Snapshot(self._embeddings)
        return copy

    def assign(self, value: Any) -> Any:
        snapshot = getattr(value, "snapshot", None)
        if snapshot is None:
            raise ConfigError(
                "these weights hold no tables. Pass what get_weights() returned in this process, "
                "or load a .keras or .weights.h5 file."
            )
        self._embeddings.load(snapshot.folder)
        return value


@keras.saving.register_keras_serializable("headrace")
class Declaration:
    """The tables in a layer's config. Layers that share one also share it after loading."""

    _known: ClassVar[weakref.WeakValueDictionary[int, Declaration]] = weakref.WeakValueDictionary()

    def __init__(self, embeddings: Embeddings) -> None:
        self.embeddings = embeddings

    @classmethod
    def of(cls, embeddings: Embeddings) -> Declaration:
        return cls._known.setdefault(id(embeddings), cls(embeddings))

    def get_config(self) -> dict[str, Any]:
        return {"version": _VERSION, **self.embeddings._to_json()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Declaration:
        if config["version"] != _VERSION:
            raise CheckpointError(
                f"the layer has version {config['version']}, but this release reads {_VERSION}. "
                "Upgrade Headrace."
            )
        return cls.of(Embeddings._from_json(config))
