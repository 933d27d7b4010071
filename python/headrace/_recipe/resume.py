"""What ``--resume`` may change in a run's configuration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from headrace._errors import ConfigError
from headrace._recipe.config import Config, TableConfig

# These may differ on --resume. The data may have moved, and is known by its fingerprint.
_FREE = (
    "data",
    "validation",
    "output",
    "workers",
    "device",
    "warm_start",
    "infer_features",
    "checkpoints",
    "training.epochs",
    "training.stopping",
    "training.patience",
    "training.precision",
)
# Where a table lives may differ too, under `table` or for one table under `tables`.
_PLACEMENT = {"device", "device_memory"}


def continued(stored: Config, asked: Config, model_defaults: Mapping[str, Any]) -> Config:
    """The stored configuration with the changes that a resume allows. Others are refused.

    ``model_defaults`` are what a null stands for among the model's arguments.
    """
    begun = stored.model_dump(mode="json")
    own_settings = stored.stored()["tables"]
    begun["tables"] = {name: begun["table"] | own_settings.get(name, {}) for name in asked.tables}
    sections = ("table", *(f"tables.{name}" for name in asked.tables))
    free = (*_FREE, *(f"{section}.{key}" for section in sections for key in _PLACEMENT))
    before = dict(leaves(begun, free))
    requested = dict(leaves(asked.model_dump(mode="json", exclude_unset=True), free))
    for name, default in model_defaults.items():
        key = f"model.{name}"
        if key in requested and requested[key] is None and before.get(key) is not None:
            requested[key] = list(default) if isinstance(default, tuple) else default
    if asked.labels:
        before["labels"], requested["labels"] = list(stored.labels), list(asked.labels)
    if set(asked.ignore) <= set(stored.ignore):
        # A warm start also ignores what its parent did.
        requested.pop("ignore", None)
    if set(asked.item_columns) <= set(stored.item_columns):
        requested.pop("item_columns", None)
    for key, value in requested.items():
        if value is None and _is_inferred(key):
            continue
        if before.get(key, value if key.startswith("features.") else None) != value:
            raise ConfigError(
                f"the run was started with {key}={before.get(key)!r}, not {value!r}. Resume with "
                "the same, or use --warm-start and a new --output."
            )
    update: dict[str, Any] = {
        key: getattr(asked, key)
        for key in ("data", "validation", "device")
        if key in asked.model_fields_set
    }
    for section in ("training", "checkpoints"):
        update[section] = getattr(stored, section).model_copy(
            update=getattr(asked, section).model_dump(
                exclude_unset=True, exclude={"batch_size", "lanes", "stopping"}
            )
        )
    update["table"] = stored.table.model_copy(
        update=asked.table.model_dump(exclude_unset=True, exclude={"l2"})
    )
    update["tables"] = dict(stored.tables)
    for name, table in asked.tables.items():
        if moved := table.model_dump(include=_PLACEMENT, exclude_unset=True):
            update["tables"][name] = stored.tables.get(name, TableConfig()).model_copy(update=moved)
    return stored.model_copy(update=update)


def _is_inferred(key: str) -> bool:
    """Whether a null there leaves the value to Headrace, so that the run's own satisfies it."""
    section, name = key.split(".")[0], key.split(".")[-1]
    if section in ("features", "item_features"):
        return name not in ("default", "table")
    return section == "labels" or key in (
        "training.batch_size",
        "training.lanes",
        "table.l2",
        "model.product_gain",
    )


def leaves(
    values: Mapping[str, Any], skipped: tuple[str, ...], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Every setting under its dotted key, except the ``skipped`` keys and all below them."""
    for name, value in values.items():
        if prefix + name in skipped:
            continue
        yield from (
            leaves(value, skipped, f"{prefix}{name}.")
            if isinstance(value, dict)
            else [(prefix + name, value)]
        )
