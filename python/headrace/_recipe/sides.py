"""A retrieval model's configuration as that of its item side, and as that of both sides."""

from __future__ import annotations

from headrace._recipe.config import Config

RETRIEVAL_MODELS = ("two_tower", "sasrec")


def item_side(config: Config) -> Config:
    """Its ``features`` are the item's."""
    update = {"features": config.item_features, "target": None, "history": None}
    return config.model_copy(update=update)


def both_sides(config: Config) -> Config:
    """Its ``features`` are the item's, and then the user's."""
    return config.model_copy(update={"features": config.item_features | config.features})
