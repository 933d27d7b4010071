"""Takes erased ids out of the items that a retrieval model recommends."""

from __future__ import annotations

import numpy as np

from headrace._cli.saved_tables import SavedTables
from headrace._cli.table_ids import Ids
from headrace._errors import ConfigError
from headrace._recipe import export_items
from headrace._recipe.catalogue import Catalogue
from headrace._recipe.export_chain import EXPORT_FILE, Link


def erase_items(saved: SavedTables, ids: Ids) -> Ids:
    """Gives those that a run or an export had. The caller holds the claim."""
    if EXPORT_FILE in saved.storage.names():
        return export_items.erase_items(Link(saved.storage), ids)
    config, run = saved.config(), saved.run
    assert config is not None
    catalogue = Catalogue.open(config, run)
    is_erased = np.isin(catalogue.ids, ids)
    if not catalogue.counts[~is_erased].any():
        raise ConfigError(f"that would leave {saved.name} no trained item. Delete the run instead.")
    if is_erased.any():
        Catalogue(config, catalogue.rows.filter(~is_erased)).save(run)
    return catalogue.ids[is_erased]
