"""Turns a module of plain tensors into ONNX, and checks the result."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from headrace._errors import ConfigError
from headrace._train.labels import Label

_ONLY_FATAL_ERRORS = 4


class Scores(nn.Module):
    """A model on a list of tensors, ending in the scores themselves.

    ``compute`` gives the model's outputs, and ``model`` holds the parameters that it uses.
    Without labels, the outputs are a user's vector, which stays as it is.
    """

    def __init__(
        self, model: nn.Module, compute: Callable[[list[Tensor]], Tensor], labels: Sequence[Label]
    ) -> None:
        super().__init__()
        self.model, self._compute, self._labels = model, compute, labels

    def forward(self, tensors: list[Tensor]) -> Tensor:
        if not self._labels:
            return self._compute(tensors)
        outputs = self._compute(tensors).reshape(-1, len(self._labels))
        columns = [
            outputs[:, index].sigmoid()
            if label.task == "binary"
            else outputs[:, index] * label.scale + label.mean
            for index, label in enumerate(self._labels)
        ]
        return torch.stack(columns, 1)


def require_exporter() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(name) is None:
            raise ModuleNotFoundError(
                f"this needs {name}. Install it with: pip install 'headrace[export]'", name=name
            )


def to_onnx(scores: Scores, inputs: Mapping[str, Tensor], name: str) -> bytes:
    """The first dimension of every input is the rows, of which there must be two or more."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                scores.eval(),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=["scores"],
                dynamic_shapes=([{0: torch.export.Dim("rows")}] * len(inputs),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(
            f"ONNX cannot express the model {name}: {error.__cause__ or error}"
        ) from None
    assert program is not None
    proto = program.model_proto
    # The exporter notes the source file and line of every node.
    for node in proto.graph.node:
        del node.metadata_props[:]
    return bytes(proto.SerializeToString())


def require_same_scores(
    onnx: bytes, cases: Iterable[tuple[Mapping[str, Tensor], Tensor]], name: str
) -> None:
    """Each case is a batch's inputs, and the model's own scores.

    The exporter quietly fixes whatever a model computes in Python, such as ``len(x)``.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    for inputs, scores in cases:
        expected = scores.numpy(force=True)
        failure = (
            f"the ONNX form of the model {name} does not give the run's scores for a batch of "
            f"{len(expected)}, so nothing was written. In forward(), use x.shape[0] and not "
            "len(x), and no random numbers or Python conditions on tensors."
        )
        try:
            session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
            feed = {x.name: inputs[x.name].numpy(force=True) for x in session.get_inputs()}
            [found] = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no other base.
            raise ConfigError(f"{failure} ({error})") from None
        slack = 1e-4 * np.abs(expected).max(axis=0).clip(min=1)
        if found.shape != expected.shape or not np.allclose(found, expected, 1e-3, slack):
            raise ConfigError(failure)
