"""Shares out the pass that opening a text file takes among the workers."""

from __future__ import annotations

import os
from collections.abc import Sequence

from headrace import _core
from headrace._data.index_cache import current_cache
from headrace._data.source import load_stores
from headrace._distributed.group import Group
from headrace._recipe.config import Config

_PHASE = "indexing text files"


def index_jointly(
    config: Config, paths: Sequence[str], group: Group, *, scored: bool = False
) -> None:
    """Fills the cache, if there is one, with the index of all columns. All workers must call it."""
    cache = current_cache()
    if cache is None or group.size == 1:
        return
    options, mix = _core.DatasetOptions(), _core.Mix()
    options.rank, options.world_size = group.rank, group.size
    options.csv = config.text_options(scored=scored)._to_native()
    options.known_columns = [
        *config.labels,
        *(feature.column or name for name, feature in config.features.items()),
    ]
    mix.add_part(1)
    for path in paths:
        mix.add_path(os.fsencode(os.path.expanduser(path)))
    load_stores(paths)
    own = group.jointly(_PHASE, lambda: _core.index_own_share(mix, options))
    for share in group.send(_PHASE, dict.fromkeys(range(group.size), own)):
        cache.add_bytes(share)
