"""The choices that follow from the data's size: how long to train, and how strong a penalty."""

from __future__ import annotations

from headrace._recipe.config import Config, Stopping

# From here on a second pass costs much and gains little.
LARGE_DATA_ROWS = 5_000_000
_PENALTY = 1.5e-3
_PENALTY_HALVING_ROWS = 400_000
_ROWS_PER_PRODUCT_GAIN = 10_000
_MAX_PRODUCT_GAIN = 14.0
_MAX_EPOCHS = 100
_PATIENCE = 3
# A validation figure that improves by less than this share has not improved.
_MIN_GAIN = 2e-4
# Recall and NDCG are noisier than a loss, and creep up for dozens of epochs.
_MIN_RETRIEVAL_GAIN = 1e-2
_HOLDOUT_PERIODS = (10, 20)
_ENOUGH_HELD_OUT_ROWS = 1500
_MAX_HELD_OUT_ROWS = 50_000
# A tenth of fewer rows cannot tell one epoch from the next.
_MIN_ROWS_TO_HOLD_OUT = 1000
_EPOCHS_FOR_TINY_DATA = 10


def default_penalty(rows: int, model: str) -> float:
    """The tables' ``l2``: level for small data, and falling faster than the rows grow beyond it.

    Large data gets few passes, and its rare ids carry signal that a penalty would erase.
    """
    # Other models lack DeepFM's amplified products, and so would lose weak interactions.
    strength = _PENALTY if model == "deepfm" else _PENALTY / 5
    return float(f"{strength / (1 + (rows / _PENALTY_HALVING_ROWS) ** 2):.2g}")


def default_product_gain(rows: int) -> float:
    """A penalty erases the products of vectors, unless DeepFM amplifies them.

    In small data most such products are noise, and should be erased.
    """
    return round(min(max(rows / _ROWS_PER_PRODUCT_GAIN, 1.0), _MAX_PRODUCT_GAIN), 1)


def with_size_chosen(config: Config, rows: int) -> Config:
    """Fills in the penalty, the gain and the rule for stopping, where the user has not set them."""
    table, model = config.table, config.model
    if model.name == "deepfm" and model.product_gain is None:
        model = model.model_copy(update={"product_gain": default_product_gain(rows)})
    if table.l2 is None:
        table = table.model_copy(update={"l2": default_penalty(rows, config.model.name)})
    training = config.training.model_copy(update={"stopping": _stopping(config, rows)})
    return config.model_copy(update={"model": model, "table": table, "training": training})


def _stopping(config: Config, rows: int) -> Stopping | None:
    settings = config.training
    if settings.epochs is not None:
        return None
    # A rate that decays needs to know when training ends.
    if config.warm_start or rows >= LARGE_DATA_ROWS or settings.decay != "constant":
        return Stopping(max_epochs=1)
    if config.validation:
        return Stopping(max_epochs=_MAX_EPOCHS, patience=_PATIENCE)
    if rows < _MIN_ROWS_TO_HOLD_OUT:
        return Stopping(max_epochs=_EPOCHS_FOR_TINY_DATA)
    shortest, usual = _HOLDOUT_PERIODS
    period = max(shortest, min(usual, rows // _ENOUGH_HELD_OUT_ROWS), rows // _MAX_HELD_OUT_ROWS)
    return Stopping(max_epochs=_MAX_EPOCHS, patience=_PATIENCE, holdout=period)


def min_gain_of(config: Config) -> float:
    if config.training.stopping is None:
        return 0
    return _MIN_GAIN if config.target is None else _MIN_RETRIEVAL_GAIN


def describe_stopping(config: Config) -> str | None:
    """What was chosen, if the user gave no number of epochs."""
    chosen, settings = config.training.stopping, config.training
    if chosen is None or settings.epochs is not None:
        return None
    if chosen.patience is None:
        passes = "one pass" if chosen.max_epochs == 1 else f"{chosen.max_epochs} epochs"
        return f"Making {passes} over all rows. --epochs sets another number."
    rows = f"1 row in {chosen.holdout} is held out. " if chosen.holdout else ""
    return (
        f"{rows}Training stops once {settings.patience_limit} validations in a row bring no gain, "
        f"or after {chosen.max_epochs} epochs."
    )
