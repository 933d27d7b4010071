"""Completes a retrieval model's configuration, and sorts its columns into user's and item's."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._errors import ConfigError, DataError
from headrace._recipe.config import Config, FeatureConfig, Section
from headrace._recipe.infer import columns_of, complete
from headrace._recipe.prepared import Prepared, read_prepared
from headrace._recipe.sample import ColumnProfile, Sample
from headrace._recipe.sides import RETRIEVAL_MODELS, both_sides

_HISTORY = "history"
_DIM = 64
_MONITOR = "ndcg@10"
_BATCH_LIMITS = (32, 4096)
_STEPS_PER_EPOCH = 128
_PENALTY_TIMES_ROWS = 0.1
# How alike, from 0 to 1, a column must be in two rows of one key to count as describing that key.
_ALIKE = 0.95
_MIN_PAIRS = 10
_AnySection = TypeVar("_AnySection", bound=Section)


def with_task_checked(config: Config) -> Config:
    """Chooses the default model for a target, and refuses what belongs to the other task."""
    if config.target is None:
        if config.model.name in RETRIEVAL_MODELS or config.item_columns or config.item_features:
            raise ConfigError("a retrieval model needs --target, the column of its items.")
        return config
    for key, is_set in (
        ("--label", config.labels),
        ("weight", config.weight),
        ("group", config.group),
        ("training.negative_rate", config.training.negative_rate != 1),
    ):
        if is_set:
            raise ConfigError(f"{key} is for ranking models, and --target for retrieval. Drop one.")
    model = _with_unset(config.model, name=RETRIEVAL_MODELS[0], dim=_DIM)
    if model.name not in RETRIEVAL_MODELS:
        raise ConfigError(
            f'with --target, the model is {" or ".join(RETRIEVAL_MODELS)}, not "{model.name}".'
        )
    return config.model_copy(update={"model": model})


def complete_retrieval(config: Config, earlier: Config | None) -> tuple[Config, dict[str, str]]:
    """Like ``complete``."""
    target, sample, prepared = config.target or "", Sample(config, None), read_prepared(config.data)
    if sample.profile(target, "the target").holds_lists:
        raise DataError(f'the target "{target}" must hold one item per row, and not lists.')
    if sample.find(target) in map(sample.find, config.ignore):
        raise ConfigError(f'the target "{target}" cannot be ignored.')
    for column in config.item_columns:
        sample.profile(column, "an item's column")
    given = {target: FeatureConfig(type="id")} | both_sides(config).features
    given[target] = given[target].model_copy(update={"type": given[target].type or "id"})
    if given[target].type != "id" or given[target].column or given[target].split:
        raise ConfigError(f'the target "{target}" must be a plain id feature of its own column.')
    history = config.history or _usual_history(config, earlier, sample)
    if history is not None:
        own = given.get(history, FeatureConfig())
        given[history] = own.model_copy(update={"type": "history", "target": target})

    of_items, left_out = _roles(config, earlier, sample, prepared, history)
    infers = config.infer_features
    if infers is None and not config.features:
        infers = "auto"
    elif infers in (None, False):
        # The item's columns need not be named twice.
        given |= {name: FeatureConfig() for name in config.item_columns if name not in given}
    asked = _with_defaults(config, sample.rows).model_copy(
        update={"features": given, "infer_features": infers}
    )
    completed, unused = complete(asked, earlier and both_sides(earlier), sample, left_out)

    features = completed.features
    items = {
        name: each for name, each in features.items() if _is_items(name, features, of_items, sample)
    }
    users = {name: each for name, each in features.items() if name not in items}
    if history not in users:
        history = next((name for name, each in users.items() if each.target == target), None)
    if config.model.name == "sasrec":
        if history is None:
            raise DataError(
                f'sasrec needs a column with each row\'s earlier values of "{target}". Name it '
                "with the key history, or make it with `headrace prepare`."
            )
        for name in [name for name in users if name != history]:
            if name in config.features:
                raise ConfigError(f'sasrec reads only the history. For "{name}", use two_tower.')
            unused[name] = "sasrec reads only the history"
            del users[name]
    if not users:
        raise DataError(
            f"{sample.source} has no column that describes the user. Name one under features, or "
            "make a history with `headrace prepare`."
        )
    read = dict.fromkeys(
        [*config.item_columns, *(x for name in items for x in columns_of(name, features))]
    )
    update = {
        "features": users,
        "item_features": {target: items[target]} | items,
        "item_columns": [name for name in read if name != target],
        "history": history,
        "positive_column": config.positive_column or (prepared and prepared.label),
    }
    return completed.model_copy(update=update), unused


def _usual_history(config: Config, earlier: Config | None, sample: Sample) -> str | None:
    """Other lists of items are found by their values."""
    name = earlier.history if earlier and earlier.history else _HISTORY
    found = sample.find(name)
    is_wanted = name not in config.ignore and (
        name in config.features or not config.features or config.infer_features in (True, "auto")
    )
    if found is None or not is_wanted:
        return None
    column, own = sample.columns[found], both_sides(earlier or config).features.get(name)
    own = config.features.get(name, own)
    if column.holds_lists or (own and own.split):
        return name
    if own is None and column.num_values:
        raise DataError(
            f'the column "{found}" holds no lists. If its items are joined in one text, name the '
            f"separator, as in --set \"features.{name}.split='|'\". Otherwise --ignore it."
        )
    return None


def _roles(
    config: Config,
    earlier: Config | None,
    sample: Sample,
    prepared: Prepared | None,
    history: str | None,
) -> tuple[set[str | None], dict[str, str]]:
    """The item's columns as the data spells them, and why some others are no features."""
    target = sample.profile(config.target or "", "the target")
    declared = [target.name, *config.item_columns]
    declared += [x for name in config.item_features for x in columns_of(name, config.item_features)]
    named = [x for name in config.features for x in columns_of(name, config.features)]
    left_out = {}
    if earlier:
        declared += earlier.item_columns
        named += [x for name in earlier.features for x in columns_of(name, earlier.features)]
    if prepared and sample.find(prepared.item) == target.name:
        declared += prepared.item_columns
        named += [*prepared.user_columns, prepared.user]
        left_out[prepared.time] = "the events' time"
        if history is not None:
            left_out[prepared.user] = "the history stands for the user"
    for name in filter(None, [config.positive_column, prepared and prepared.label]):
        left_out[name] = "marks the real events"
    of_items = set(map(sample.find, declared))
    settled = of_items | set(map(sample.find, [*named, *left_out, history or target.name]))
    user = sample.find(prepared.user) if prepared else None
    for name, column in sample.columns.items():
        if name in settled or column.problem is not None:
            continue
        if _describes(column, target):
            of_items.add(name)
        elif prepared and not (user and _describes(column, sample.columns[user])):
            # A rating or a price paid says something of the item, and is known only afterwards.
            left_out[name] = "known only with the event; name it under features to use it"
    return of_items - {None}, left_out


def _is_items(
    name: str, features: dict[str, FeatureConfig], of_items: set[str | None], sample: Sample
) -> bool:
    sides = {sample.find(column) in of_items for column in columns_of(name, features)}
    if len(sides) > 1:
        raise ConfigError(
            f'the cross "{name}" joins the user with the item, which a retrieval model keeps apart.'
        )
    return sides.pop()


def _describes(column: ColumnProfile, key: ColumnProfile) -> bool:
    """Whether rows that share the key have the same value, or nearly the same number."""
    (key_rows, keys, _), (rows, values, numbers) = _row_values(key), _row_values(column)
    _, of_keys, of_values = np.intersect1d(key_rows, rows, True, return_indices=True)
    order = np.argsort(keys[of_keys], kind="stable")
    keys, values, numbers = (
        keys[of_keys][order],
        values[of_values][order],
        numbers[of_values][order],
    )
    pairs = np.flatnonzero(keys[1:] == keys[:-1])
    shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    if len(pairs) < _MIN_PAIRS or len(shares) < 2:
        return False
    by_chance = (shares**2).sum()
    if (values[pairs] == values[pairs + 1]).mean() - by_chance >= _ALIKE * (1 - by_chance):
        return True
    if not np.isfinite(numbers).all():
        return False
    ranks = np.searchsorted(np.sort(numbers), numbers).astype(np.float64)
    return bool(((ranks[pairs] - ranks[pairs + 1]) ** 2).mean() < 2 * (1 - _ALIKE) * ranks.var())


def _row_values(column: ColumnProfile) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The sampled rows that have a value, a hash of each one's values, and its first number."""
    filled = np.flatnonzero(np.diff(column.offsets) > 0)
    starts = column.offsets[filled]
    values = np.add.reduceat(column.ids, starts) if len(starts) else starts
    known = values != _core.MISSING_ID
    numbers = np.full(len(starts), np.nan) if column.holds_lists else column.numbers[starts]
    return column.sample_rows[filled][known], values[known], numbers[known]


def _with_defaults(config: Config, rows: int) -> Config:
    """Where neither the user nor a warm start's parent has set them."""
    fewest, most = _BATCH_LIMITS
    batch_size = min(max(1 << (rows // _STEPS_PER_EPOCH).bit_length() >> 1, fewest), most)
    training = _with_unset(config.training, monitor=_MONITOR)
    training = training.model_copy(update={"batch_size": training.batch_size or batch_size})
    table = _with_unset(config.table, admit_after=1)
    if table.l2 is None:
        table = table.model_copy(update={"l2": float(f"{_PENALTY_TIMES_ROWS / rows:.2g}")})
    return config.model_copy(update={"training": training, "table": table})


def _with_unset(section: _AnySection, **defaults: Any) -> _AnySection:
    unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
    return section.model_copy(update=unset)
