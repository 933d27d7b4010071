"""A dense model in ONNX form."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from headrace._errors import ConfigError
from headrace.torch._recommender import Recommender

_TRACED_ROWS = 3
_CHECKED_ROWS = (1, 16)
_VECTOR_SCALE = 0.1
_ONLY_FATAL_ERRORS = 4


class _Scores(nn.Module):
    """The dense model on plain tensors, ending in the scores themselves."""

    def __init__(self, model: Recommender) -> None:
        super().__init__()
        self.model, self._labels = model, model.config.settled_labels()

    def forward(self, tensors: list[Tensor]) -> Tensor:
        numbers, packed, *sequences = tensors
        outputs = self.model.run_dense(numbers, packed, sequences[::2], sequences[1::2]).reshape(
            -1, len(self._labels)
        )
        columns = [
            outputs[:, index].sigmoid()
            if label.task == "binary"
            else outputs[:, index] * label.scale + label.mean
            for index, label in enumerate(self._labels)
        ]
        return torch.stack(columns, 1)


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


def _to_onnx(model: Recommender) -> bytes:
    inputs = _random_inputs(model, _TRACED_ROWS)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Scores(model).eval(),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=["scores"],
                dynamic_shapes=([{0: torch.export.Dim("rows")}] * len(inputs),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(
            f"ONNX cannot express the model {model.config.model.name}: {error.__cause__ or error}"
        ) from None
    assert program is not None
    proto = program.model_proto
    # The exporter notes the source file and line of every node.
    for node in proto.graph.node:
        del node.metadata_props[:]
    return bytes(proto.SerializeToString())


def _require_same_scores(model: Recommender, onnx: bytes) -> None:
    """The exporter quietly fixes whatever a model computes in Python, such as ``len(x)``."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    for rows in _CHECKED_ROWS:
        inputs = _random_inputs(model, rows)
        with torch.no_grad():
            expected = _Scores(model).eval()(list(inputs.values())).numpy()
        failure = (
            f"the ONNX form of the model {model.config.model.name} does not give the run's scores "
            f"for a batch of {rows}, so nothing was written. In forward(), use x.shape[0] and not "
            "len(x), and no random numbers or Python conditions on tensors."
        )
        try:
            session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
            feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
            [found] = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no other base.
            raise ConfigError(f"{failure} ({error})") from None
        slack = 1e-4 * np.abs(expected).max(axis=0).clip(min=1)
        if found.shape != expected.shape or not np.allclose(found, expected, 1e-3, slack):
            raise ConfigError(failure)


def require_exporter() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(name) is None:
            raise ModuleNotFoundError(name=name)


def checked_onnx(model: Recommender) -> bytes:
    """Raises ``ConfigError`` unless ONNX Runtime gives the model's own scores."""
    onnx = _to_onnx(model)
    _require_same_scores(model, onnx)
    return onnx
