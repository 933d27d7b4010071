"""Completes a configuration from the data: the schema that a model then keeps for good."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from headrace import _core
from headrace._errors import ConfigError, DataError
from headrace._recipe import infer_kinds
from headrace._recipe.batching import with_batching_chosen
from headrace._recipe.config import Config, FeatureConfig
from headrace._recipe.fields import loose_name
from headrace._recipe.infer_features import complete_features, with_shared_spelling
from headrace._recipe.infer_labels import complete_label
from headrace._recipe.sample import Sample
from headrace._recipe.sortedness import with_shuffle_chosen
from headrace._recipe.stopping import with_size_chosen

_IGNORED = "ignored"
_NOT_NAMED = "not among the features named"
Features = dict[str, FeatureConfig]


def complete(
    config: Config,
    earlier: Config | None = None,
    sample: Sample | None = None,
    left_out: Mapping[str, str] | None = None,
) -> tuple[Config, dict[str, str]]:
    """Also gives the reason for each of the data's columns that is left unused.

    The features of an ``earlier`` model stay as they were, and come first in their old order.
    ``left_out`` has the reasons why some columns are features only if they are named.
    """
    names_all = config.infer_features is False or (
        config.infer_features is None and config.features
    )
    infers = not names_all and (config.infer_features is True or not earlier or earlier.inferred)
    old = earlier.features if earlier else {}
    given = ({} if names_all else dict(old)) | {
        name: _over(old.get(name), feature) for name, feature in config.features.items()
    }
    _require_labels_apart(config)
    roles = [*config.labels, *filter(None, (config.weight, config.group))]
    named = [column for name in given for column in columns_of(name, given)]
    sample = sample or Sample(config, None if infers else list(dict.fromkeys([*roles, *named])))
    for column, role in ((config.weight, "the weight"), (config.group, "the group")):
        if column is not None:
            sample.profile(column, role)
    labels = {}
    for name, label in config.labels.items():
        before = earlier.labels.get(name) if earlier else None
        merged = _over(before, label)
        is_inherited = (
            before is not None and merged.model_copy(update={"weight": before.weight}) == before
        )
        labels[name] = complete_label(
            name, merged, sample.profile(name, "the label"), inherited=is_inherited
        )

    excluded = _excluded(config, earlier, sample)
    given = {
        name: feature
        for name, feature in given.items()
        if _is_kept(name, given, name in config.features, excluded, sample)
    }
    remembered = {**(left_out or {}), **_remembered(config, earlier)}
    features, unused = _with_free_columns(given, remembered | excluded, infers, config, sample)
    kept = {name for name in features.keys() & old.keys() if features[name].type == old[name].type}
    features = complete_features(features, kept, config, sample)
    features = {name: features[name] for name in old if name in features} | features
    if not features:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(unused.items())[:5])
        raise DataError(f"{sample.source} has no column to learn from. {reasons}".strip())

    used = {loose_name(column) for name in features for column in columns_of(name, features)}
    ignore = dict.fromkeys([*(earlier.ignore if earlier else ()), *config.ignore])
    completed = config.model_copy(
        update={
            "labels": labels,
            "features": features,
            "infer_features": None,
            "inferred": infers or config.inferred,
            "ignore": [name for name in ignore if loose_name(name) not in used],
            "unused": {
                name: reason
                for name, reason in remembered.items()
                if loose_name(name) not in used and sample.find(name) is None
            }
            | unused,
        }
    )
    completed = with_size_chosen(with_shared_spelling(completed, kept), sample.rows)
    return with_shuffle_chosen(with_batching_chosen(completed, sample.rows), sample), unused


def _over(earlier: Any, given: Any) -> Any:
    """The keys that were set, over those of an earlier feature or label of the same kind."""
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    key = "type" if isinstance(given, FeatureConfig) else "task"
    if earlier is None or changes.get(key) not in (None, getattr(earlier, key)):
        return given
    changes.pop(key, None)
    if changes.get("positive", getattr(earlier, "positive", None)) != getattr(
        earlier, "positive", None
    ):
        changes.setdefault("negative", None)
    return earlier.model_copy(update=changes)


def columns_of(name: str, features: Mapping[str, FeatureConfig]) -> list[str]:
    feature = features[name]
    if not feature.is_cross:
        return [feature.column or name]
    return [(features[x].column if x in features else None) or x for x in feature.columns]


def _require_labels_apart(config: Config) -> None:
    columns = [column for name in config.features for column in columns_of(name, config.features)]
    if clash := set(config.labels) & {*config.ignore, *config.features, *columns}:
        raise ConfigError(f'the label "{min(clash)}" cannot also be a feature, or be ignored.')


def _excluded(config: Config, earlier: Config | None, sample: Sample) -> dict[str, str]:
    """The data's columns that this run's settings keep from being features, with the reason."""
    excluded: dict[str, str] = {}
    # A column of the earlier run may be gone from today's data.
    old = earlier.features if earlier else {}
    known = {column for name in old for column in columns_of(name, old)}
    known.update([*earlier.ignore, *earlier.unused] if earlier else ())
    for name in config.ignore:
        found = sample.find(name)
        members = [column for column in sample.columns if column.startswith(f"{name}.")]
        if found is None and not members and name not in known:
            raise DataError(
                f'{sample.source} has no column "{name}" to leave out. '
                f"{_core.suggest(name, list(sample.columns))}"
            )
        excluded |= dict.fromkeys(filter(None, (found, *members)), _IGNORED)
    roles = dict.fromkeys(filter(None, [config.weight]), "the weight") | dict.fromkeys(
        config.labels, "a label"
    )
    return excluded | {sample.find(name) or name: role for name, role in roles.items()}


def _remembered(config: Config, earlier: Config | None) -> dict[str, str]:
    """The columns that were left out before, and that inference does not take up again."""
    reasons = dict(config.unused) if config.infer_features is None else {}
    if earlier:
        reasons |= earlier.unused | dict.fromkeys(earlier.ignore, _IGNORED)
        reasons |= dict.fromkeys(earlier.labels, "an earlier run's label")
        reasons |= dict.fromkeys(filter(None, [earlier.weight]), "an earlier run's weight")
    lifted = (infer_kinds.NO_VALUES, _NOT_NAMED if config.infer_features is True else None)
    return {name: reason for name, reason in reasons.items() if reason not in lifted}


def _is_kept(
    name: str, given: Features, is_named: bool, excluded: Mapping[str, str], sample: Sample
) -> bool:
    """An inherited feature goes when its column does, or becomes a label or the weight."""
    found = [sample.find(column) for column in columns_of(name, given)]
    reasons = {excluded.get(column or "") for column in found}
    if is_named:
        if "a label" in reasons:
            raise ConfigError(
                f'the column of feature "{name}" is a label, so it cannot also be a feature.'
            )
        return _IGNORED not in reasons
    return reasons == {None} and (None not in found or given[name].is_optional)


def _with_free_columns(
    given: Features, left_out: Mapping[str, str], infers: bool, config: Config, sample: Sample
) -> tuple[Features, dict[str, str]]:
    """Adds an open feature for each column that is to be inferred, and says why others are not."""
    owners = {
        sample.find(name): name
        for name, each in given.items()
        if not each.column and not each.is_cross
    }
    read = {sample.find(column) for name in given for column in columns_of(name, given)}
    reasons = {sample.find(name): reason for name, reason in left_out.items()}
    roles = {sample.find(name) for name in (*config.labels, config.weight or "")}
    has_names = any(not re.fullmatch(r"column_\d+", name) for name in sample.columns)
    features, unused = {}, {}
    for name, column in sample.columns.items():
        if name in owners:
            features[owners[name]] = given[owners[name]]
        elif name in roles or name in given:
            continue
        elif name in reasons or not infers:
            if name not in read:
                is_group = name == sample.find(config.group or "")
                unused[name] = reasons.get(name, "the group" if is_group else _NOT_NAMED)
        elif why := infer_kinds.reason_to_leave_out(
            column, sample.rows, has_names and name == "column_1"
        ):
            unused[name] = why.reason
        else:
            features[name] = FeatureConfig()
    return (features | given if infers else given), unused
