"""A SavedModel whose tables are plain TensorFlow variables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import keras

from headrace._arguments import StrPath
from headrace._errors import ConfigError
from headrace.keras import _host
from headrace.keras._embedding import LAYERS


def export(model: keras.Model, folder: StrPath, features: Mapping[str, Any]) -> None:
    """Writes a model and its tables as a SavedModel that TensorFlow serves without Headrace.

    The SavedModel has the function ``serve`` and the signature ``serving_default``. Exporting needs
    Keras's TensorFlow back end. With several workers, all must call this, and the first writes.

    Args:
        model: A model with ``headrace.keras.Embedding`` layers.
        folder: Where to write the SavedModel.
        features: The ``tf.TypeSpec`` of each input by its name, such as ``data.element_spec[0]``
            of a dataset with labels.
    """
    if not _host.ON_TENSORFLOW:
        raise ConfigError(
            "a SavedModel needs the tensorflow back end. Save the model, and load it there."
        )
    import tensorflow as tf

    from headrace.keras._frozen import FrozenTables

    # The order of the model's variables is the same on every worker.
    owners = {id(layer.placeholder): layer for layer in LAYERS}
    layers = [owners[id(variable)] for variable in model.variables if id(variable) in owners]
    frozen = {
        embeddings: FrozenTables(embeddings)
        for embeddings in dict.fromkeys(layer.embeddings for layer in layers)
    }
    if any(embeddings._files.group.rank > 0 for embeddings in frozen):
        return
    module = tf.Module()
    module.tables, module.weights = (
        list(frozen.values()),
        [variable.value for variable in model.variables],
    )
    specs = {
        name: tf.TensorSpec.from_spec(spec, name) if isinstance(spec, tf.TensorSpec) else spec
        for name, spec in features.items()
    }
    try:
        for layer in layers:
            layer._link.substitute = frozen[layer.embeddings].look_up
        module.serve = tf.function(
            lambda inputs: model(inputs, training=False), input_signature=[specs], autograph=False
        )
        tf.saved_model.save(
            module, os.fspath(folder), signatures=module.serve.get_concrete_function()
        )
    finally:
        for layer in layers:
            layer._link.substitute = None
