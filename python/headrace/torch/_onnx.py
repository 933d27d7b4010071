"""The dense model of a run in ONNX form."""

from __future__ import annotations

import torch
from torch import Tensor

from headrace.torch._recommender import Recommender
from headrace.torch._tracing import Scores, require_same_scores, to_onnx

_TRACED_ROWS = 3
_CHECKED_ROWS = (1, 16)
_VECTOR_SCALE = 0.1


def _random_inputs(model: Recommender, rows: int) -> dict[str, Tensor]:
    shape, random = model.shape, torch.Generator().manual_seed(rows)
    width = shape.vectors * shape.dim + shape.wide
    inputs = {
        "numbers": torch.randn(rows, shape.numbers, generator=random),
        "packed": _VECTOR_SCALE * torch.randn(rows, width, generator=random),
    }
    for index, history in enumerate(shape.histories):
        lengths = torch.randint(history.length + 1, (rows,), generator=random)
        vectors = _VECTOR_SCALE * torch.randn(rows, history.length, shape.dim, generator=random)
        is_filled = torch.arange(history.length) < lengths[:, None]
        inputs |= {f"history_{index}": vectors * is_filled[..., None], f"length_{index}": lengths}
    return inputs


def checked_onnx(model: Recommender) -> bytes:
    """Raises ``ConfigError`` unless ONNX Runtime gives the model's own scores."""

    def compute(tensors: list[Tensor]) -> Tensor:
        numbers, packed, *sequences = tensors
        return model.run_dense(numbers, packed, sequences[::2], sequences[1::2])

    scores, name = Scores(model, compute, model.config.settled_labels()), model.config.model.name
    onnx = to_onnx(scores, _random_inputs(model, _TRACED_ROWS), name)
    batches = [_random_inputs(model, rows) for rows in _CHECKED_ROWS]
    with torch.no_grad():
        require_same_scores(onnx, ((each, scores(list(each.values()))) for each in batches), name)
    return onnx
