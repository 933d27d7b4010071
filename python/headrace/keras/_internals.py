"""Keras's private names that have no public equal.

They are the reason for the upper bound on Keras in pyproject.toml. The others are members that
``Embedding`` and ``Optimizer`` inherit. tests/python/test_private_apis.py checks what Headrace
expects of each.
"""

from __future__ import annotations

from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute


def outermost_layer(layer: keras.layers.Layer) -> Any:
    """During ``layer.call``, the model that is being called, or else ``layer`` itself."""
    return layer._get_call_context().entry_layer


def is_using_legacy_format() -> bool:
    """Whether this thread is saving or loading a model as a legacy ``.h5`` file."""
    return bool(get_global_attribute("use_legacy_config", False))


def schedule_of(optimizer: keras.optimizers.Optimizer) -> Any:
    """The optimizer's ``LearningRateSchedule``, or ``None`` if it has none."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None
