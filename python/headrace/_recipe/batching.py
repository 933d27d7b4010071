"""The batch size and the lanes that follow from the data's size, and never from the workers."""

from __future__ import annotations

import math

from headrace import _core
from headrace._recipe.config import Config
from headrace._recipe.encoder import Encoder, Wants
from headrace._recipe.stopping import LARGE_DATA_ROWS

# What a Dataset chooses for all but large data, and what every run had that stores no number.
FEWEST_LANES = 8
_USUAL_BATCH = 4096
_LARGEST_BATCH = 65536
# A larger batch would take most of what is shuffled together, or not fit in memory_limit.
_MIN_STEPS_PER_BLOCK = 4


def default_batch_size(rows: int) -> int:
    """Small data needs the updates of small batches, and large data the speed of large ones.

    From ``LARGE_DATA_ROWS`` on, four times the rows double both the batch and the number of steps.
    """
    if rows < LARGE_DATA_ROWS:
        return int(min(max(2 ** round(math.log2(max(rows / 256, 1))), 32), _USUAL_BATCH))
    doublings = ((rows // LARGE_DATA_ROWS).bit_length() - 1) // 2
    return min(_USUAL_BATCH << doublings, _LARGEST_BATCH)


def with_batching_chosen(config: Config, rows: int) -> Config:
    """Fills in ``batch_size`` and ``lanes``, if unset, once features and labels are complete."""
    batch_size, lanes = config.training.batch_size, config.training.lanes
    if batch_size is None:
        batch_size = default_batch_size(rows)
        if batch_size > _USUAL_BATCH:
            block_steps = _shuffled(config, _USUAL_BATCH).block_steps
            batches = max(block_steps // _MIN_STEPS_PER_BLOCK, 1)
            batch_size = min(batch_size, _USUAL_BATCH << (batches.bit_length() - 1))
    if lanes is None:
        lanes = FEWEST_LANES if rows < LARGE_DATA_ROWS else _shuffled(config, batch_size).lanes
    training = config.training.model_copy(update={"batch_size": batch_size, "lanes": lanes})
    return config.model_copy(update={"training": training})


def _shuffled(config: Config, batch_size: int) -> _core.Dataset:
    return Encoder(config, Wants(False, False)).open(config.data, batch_size, shuffle=True)._native
