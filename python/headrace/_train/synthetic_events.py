"""A synthetic event log of a shop, with skewed popularity and a planted signal."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_CATEGORIES = [
    "audio",
    "baby",
    "beauty",
    "books",
    "cameras",
    "computers",
    "crafts",
    "cycling",
    "fitness",
    "games",
    "garden",
    "groceries",
    "jewelry",
    "kitchen",
    "movies",
    "music",
    "pets",
    "shoes",
    "tools",
    "toys",
]
_ITEMS_PER_CATEGORY = 25
_EVENTS_PER_USER = 20
_MIN_EVENTS_PER_USER = 6
_STAY_CHANCE = 0.5
_START = np.datetime64("2026-01-01T00:00:00")
_SECONDS = 31 * 86_400


def _visited_categories(rng: np.random.Generator, user: NDArray[np.int64]) -> NDArray[np.int64]:
    """An event stays in the category of the user's last one, or moves to a favourite."""
    favourites = rng.integers(len(_CATEGORIES), size=(user[-1] + 1, 3))
    chosen = favourites[user, rng.choice(3, len(user), p=[0.5, 0.3, 0.2])]
    wanders = rng.random(len(user)) < 0.1
    chosen[wanders] = rng.integers(len(_CATEGORIES), size=wanders.sum())
    moves = (rng.random(len(user)) >= _STAY_CHANCE) | (np.diff(user, prepend=-1) != 0)
    return np.asarray(chosen[moves][np.cumsum(moves) - 1])


def _names(prefix: str, count: int) -> pa.Array:
    return pa.array([f"{prefix}{number}" for number in range(1, count + 1)])


def event_log(rows: int, seed: int) -> tuple[pa.Table, pa.Table]:
    """Up to about ``rows`` events in order of time, and the table of their items.

    No user has two events with the same item.
    """
    rng = np.random.default_rng(seed)
    users, items = max(1, rows // _EVENTS_PER_USER), len(_CATEGORIES) * _ITEMS_PER_CATEGORY
    extra = rng.geometric(1 / (_EVENTS_PER_USER - _MIN_EVENTS_PER_USER + 1), users) - 1
    user = np.repeat(np.arange(users), _MIN_EVENTS_PER_USER + extra)
    # Each row lists the items of one category, from the most popular to the least.
    shelves = rng.permutation(items).reshape(len(_CATEGORIES), _ITEMS_PER_CATEGORY)
    shares = 1 / np.arange(1, _ITEMS_PER_CATEGORY + 1)
    rank = rng.choice(_ITEMS_PER_CATEGORY, len(user), p=shares / shares.sum())
    item = shelves[_visited_categories(rng, user), rank]
    second = np.sort(user * _SECONDS + rng.integers(_SECONDS, size=len(user))) % _SECONDS

    _, first = np.unique(user * items + item, return_index=True)
    kept = first[np.argsort(second[first], kind="stable")]
    events = {
        "user_id": _names("u", users).take(user[kept]),
        "item_id": _names("i", items).take(item[kept]),
        "time": np.datetime_as_string(_START + second[kept]),
    }
    catalog = {
        "item_id": _names("i", items),
        "category": pa.array(_CATEGORIES).take(np.argsort(shelves.ravel()) // _ITEMS_PER_CATEGORY),
        "price": rng.lognormal(3, 1, items),
    }
    return pa.table(events), pa.table(catalog)
