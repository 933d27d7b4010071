"""The tables of a complete configuration, and the lookups that a model makes in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from headrace import _core
from headrace._embedding.config import Feature, Table
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.initializers import Constant, Normal
from headrace._embedding.optimizers import OPTIMIZERS
from headrace._errors import ConfigError
from headrace._recipe.config import Config, FeatureConfig

# Tables of buckets are small, and all their rows count, so they neither admit nor evict.
_BUCKET_SETTINGS = ("optimizer", "lr", "weight_decay", "l2", "frozen", "device")


class Wants(NamedTuple):
    """What a model takes beyond numbers and pooled vectors."""

    wide: bool
    sequences: bool


def bucket_names(name: str, feature: FeatureConfig) -> list[str]:
    """The ids that the encoder derives from a number, a time or a vector."""
    parts: dict[str, Sequence[str]] = {
        "number": ["bucket"],
        "vector": ["present"],
        "time": feature.parts or [],
    }
    return [f"{name}:{part}" for part in parts.get(feature.type or "", ())]


def table_of(name: str, config: Config) -> str:
    """The table of an id, a history or a cross."""
    feature = config.features.get(name) or config.item_features[name]
    return feature.table or (table_of(feature.target, config) if feature.target else name)


class Lookups:
    """``vectors``, ``wide`` and ``sequences`` are the tables' features, in the model's order."""

    def __init__(self, config: Config, wants: Wants) -> None:
        self._config = config
        self._buckets = [
            bucket for name, each in config.features.items() for bucket in bucket_names(name, each)
        ]
        if clash := set(self._buckets) & {*config.features, *config.labels}:
            raise ConfigError(
                f'"{min(clash)}" is the name of a part of another feature. Give the feature '
                "another name, and a column."
            )
        self.vectors = {name: Feature(name) for name in self._buckets}
        self.sequences: dict[str, Feature] = {}
        for name, each in config.features.items():
            if each.type not in ("id", "history", "cross"):
                continue
            table = table_of(name, config)
            self.vectors[name] = Feature(table, pooling=each.pooling)
            if each.type == "history" and wants.sequences:
                self.sequences[f"{name}:sequence"] = Feature(
                    table, column=name, pooling=None, max_length=each.max_length
                )
            elif each.type == "history":
                self.vectors[f"{name}:last"] = Feature(table, column=name, max_length=1)
        # An item in a history and the same item as the target each have a weight of their own.
        self.wide = {
            f"{name}:wide": Feature(
                f"{name}:wide",
                column=feature.column or name,
                pooling=feature.pooling,
                max_length=feature.max_length,
            )
            for name, feature in self.vectors.items()
            if wants.wide
        }

    def target_of(self, sequence: str) -> int | None:
        """The index among the vectors of a history's target."""
        target = self._config.features[self.sequences[sequence].column or ""].target
        return list(self.vectors).index(target) if target in self.vectors else None

    def new_embeddings(self) -> Embeddings:
        config = self._config
        owners = {feature.table: feature.table for feature in self.vectors.values()}
        for name in config.tables.keys() - owners.keys():
            raise ConfigError(
                f'tables: there is no table "{name}". {_core.suggest(name, list(owners))}'
            )
        owners |= {name: self.vectors[name.removesuffix(":wide")].table for name in self.wide}
        return Embeddings(
            {name: self._new_table(owner, name in self.wide) for name, owner in owners.items()},
            self.vectors | self.wide | self.sequences,
            config.training.seed,
            wire=config.training.wire,
        )

    def _new_table(self, owner: str, is_wide: bool) -> Table:
        """A table of wide weights has the settings of its ``owner``, the table of vectors."""
        config = self._config
        settings = config.table.model_dump()
        if owner in self._buckets:
            settings = {key: settings[key] for key in _BUCKET_SETTINGS}
        if owner in config.tables:
            settings |= config.tables[owner].model_dump(exclude_unset=True)
        if any(owner == table_of(name, config) for name in config.item_features):
            # Every worker looks the same candidates up, so counts would follow their number.
            settings["admit_after"] = 1
        kind, l2 = settings.pop("optimizer"), settings.pop("l2")
        penalty = {"l2": l2} if kind == "proximal" else {}
        optimizer = OPTIMIZERS[kind](
            settings.pop("lr"), weight_decay=settings.pop("weight_decay"), **penalty
        )
        return Table(
            1 if is_wide else config.model.dim,
            optimizer,
            initializer=Constant() if is_wide else Normal(),
            **settings,
        )
