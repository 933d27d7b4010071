"""The settings that a warm start takes from its parent. ``infer.complete`` adds the schema."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from headrace._errors import ConfigError
from headrace._recipe.config import Config
from headrace._train.options import Monitor

# The other keys describe the columns, or belong to one job: its files, workers and device.
_INHERITED = {
    "preset",
    "csv",
    "weight",
    "group",
    "model",
    "table",
    "tables",
    "training",
    "checkpoints",
}


def inherited(asked: Config, earlier: Config) -> Config:
    """What was asked for, key by key over the settings of the earlier run."""
    old = {key: value for key, value in earlier.stored().items() if key in _INHERITED}
    new = asked.model_dump(mode="json", include=_INHERITED, exclude_unset=True)
    for key in ("epochs", "stopping", "full_shuffle", "recount"):
        del old["training"][key]
    if new.get("model", {}).get("name", earlier.model.name) != earlier.model.name:
        # The other keys are the old model's own arguments.
        old["model"] = {"dim": earlier.model.dim}
    if not asked.validation:
        del old["training"]["validate_every"], old["training"]["patience"]
    merged = Config.model_validate(_merged(old, new))
    update = {key: getattr(merged, key) for key in _INHERITED}
    target = asked.target or earlier.target
    if target != earlier.target or (target and asked.labels):
        raise ConfigError(
            "a warm start keeps its parent's task, which was "
            + (f"--target {earlier.target}." if earlier.target else "to predict labels.")
        )
    update |= {"labels": asked.labels or earlier.labels, "target": target}
    return asked.model_copy(update=update)


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**old, **new}
    for key in old.keys() & new.keys():
        if isinstance(old[key], Mapping) and isinstance(new[key], Mapping):
            merged[key] = _merged(old[key], new[key])
    return merged


def without_stale_settings(config: Config, asked: Config, tables: Collection[str]) -> Config:
    """Drops inherited settings for tables and metrics that the complete ``config`` no longer has.

    What was asked for stays, so that a mistake in it is still reported.
    """
    training = config.training
    if config.target is None and "monitor" not in asked.training.model_fields_set:
        try:
            Monitor.of_labels(
                training.monitor, config.settled_labels(), grouped=config.group is not None
            )
        except ConfigError:
            training = training.model_copy(update={"monitor": asked.training.monitor})
    kept = {name: x for name, x in config.tables.items() if name in tables or name in asked.tables}
    return config.model_copy(update={"tables": kept, "training": training})
