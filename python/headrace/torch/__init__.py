"""The PyTorch front end: batches as tensors, an embedding layer, its optimizer and a trainer."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "this needs PyTorch. Install it with: pip install 'headrace[torch]'", name="torch"
    )

from headrace.torch import models
from headrace.torch._batches import Loader, TensorBatch
from headrace.torch._embedding import Embedding, TensorLookup
from headrace.torch._layers import MLP, DotInteraction, FactorizationMachine
from headrace.torch._optimizer import Optimizer
from headrace.torch._softmax import sampled_softmax
from headrace.torch._trainer import Callback, Trainer

__all__ = [
    "MLP",
    "Callback",
    "DotInteraction",
    "Embedding",
    "FactorizationMachine",
    "Loader",
    "Optimizer",
    "TensorBatch",
    "TensorLookup",
    "Trainer",
    "models",
    "sampled_softmax",
]
