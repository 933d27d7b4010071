"""Headrace trains wide-and-deep recommenders, from Parquet files to a saved model.

This package holds the data loader (``Dataset``), the embedding tables (``Embeddings``) and the
scorer of exported models (``Predictor``). Importing it imports no ML framework; the front ends are
``headrace.torch``, ``headrace.keras`` and ``headrace.tensorflow``.
"""

from headrace import _load_arrow, _no_telemetry  # noqa: F401

# isort: split
from headrace import metrics
from headrace._data.batch import Batch
from headrace._data.csv import Csv
from headrace._data.dataset import Dataset
from headrace._data.field import Cross, Field
from headrace._data.ragged import Ragged
from headrace._data.source import Mix
from headrace._distributed.place import rank, world_size
from headrace._embedding.config import Feature, Table
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.initializers import Constant, Normal, Uniform
from headrace._embedding.lookup import Lookup
from headrace._embedding.optimizers import SGD, Adagrad, Adam, Ftrl, Proximal, RowWiseAdagrad
from headrace._errors import (
    CapacityError,
    CheckpointError,
    ConfigError,
    DataError,
    Error,
    Interrupted,
    StoreError,
    WorkerError,
)
from headrace._serve.predictor import Predictor
from headrace._train.labels import Label
from headrace._train.options import Checkpoints, Schedule

__version__: str = "0.1.0"

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Batch",
    "CapacityError",
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "Constant",
    "Cross",
    "Csv",
    "DataError",
    "Dataset",
    "Embeddings",
    "Error",
    "Feature",
    "Field",
    "Ftrl",
    "Interrupted",
    "Label",
    "Lookup",
    "Mix",
    "Normal",
    "Predictor",
    "Proximal",
    "Ragged",
    "RowWiseAdagrad",
    "Schedule",
    "StoreError",
    "Table",
    "Uniform",
    "WorkerError",
    "metrics",
    "rank",
    "world_size",
]
