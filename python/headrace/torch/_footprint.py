"""The memory that training a configuration takes, found before any of it is allocated."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from headrace._errors import ConfigError
from headrace._recipe.config import Config
from headrace._train.free_memory import free_memory
from headrace.torch import models

_FLOAT_BYTES = 4
_MAX_REPEATS = 4096
_STATES_PER_WEIGHT = {"adam": 2, "adamw": 2, "adagrad": 1, "sgd": 0}
_VALIDATION_ROWS = 4096
_VALIDATION_BYTES = 256 << 20
_SMALLER_MODEL = "Lower model.dim or the widths of its layers, such as model.hidden"


class Footprint(NamedTuple):
    """In bytes: the dense weights, and what a row of a batch holds during a step."""

    weights: int
    row: int

    def validation_batch(self, training_batch: int) -> int:
        return min(_VALIDATION_ROWS, max(_VALIDATION_BYTES // self.row, training_batch))


class _WithoutInitialization(TorchFunctionMode):
    """Random numbers for tensors without memory would import SymPy, which takes half a second."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return keywords["tensor"]
        return function(*arguments, **(keywords or {}))


def footprint_of(config: Config, shape: models.Shape, kind: type[nn.Module] | None) -> Footprint:
    """Without a ``kind``, only the inputs count: a user's class may do anything as it is built."""
    longest = max((history.length for history in shape.histories), default=1)
    inputs = shape.width + shape.wide + sum(each.length for each in shape.histories) * shape.dim
    # Each value has a gradient.
    floats = 2 * max(inputs, 1)
    if kind is None:
        return Footprint(0, floats * _FLOAT_BYTES)
    arguments = config.model.arguments()
    for key in ("cross_layers", "experts"):
        if isinstance(count := arguments.get(key), int) and count > _MAX_REPEATS:
            raise ConfigError(f"model.{key} can be at most {_MAX_REPEATS:,}, not {count:,}.")
    try:
        with torch.device("meta"), _WithoutInitialization():
            dense = kind(shape, **arguments)
    except (RuntimeError, TypeError):
        # Nothing is allocated here, so what fails is a size beyond 64 bits.
        raise ConfigError(f"the model is too large for any memory. {_SMALLER_MODEL}.") from None
    widest = 0
    for name, layer in dense.named_modules():
        if isinstance(layer, nn.Linear):
            uses = longest if name.startswith("attention.") else 1
            floats += layer.out_features * uses
            widest = max(widest, layer.in_features * uses)
    weights = sum(each.numel() for each in dense.parameters())
    return Footprint(weights * _FLOAT_BYTES, (floats + 2 * widest) * _FLOAT_BYTES)


def require_room(
    config: Config, shape: models.Shape, footprint: Footprint, rows: int, device: torch.device
) -> None:
    """Refuses a model that cannot train on this worker's ``rows`` at a time, and be saved."""
    states = _STATES_PER_WEIGHT[config.training.optimizer]
    states += config.training.average
    resident = footprint.weights * (2 + states)
    # A checkpoint copies the weights, and holds the optimizer's state twice while it encodes it.
    saving = footprint.weights * (1 + 2 * states)
    batch = footprint.row * rows
    places = [("memory", free_memory(), resident + saving, resident + batch)]
    if device.type == "cuda":
        places = [
            ("memory", free_memory(), saving, 0),
            ("GPU memory", torch.cuda.mem_get_info(device)[0], resident, resident + batch),
        ]
    for place, free, for_model, for_step in places:
        if max(for_model, for_step) <= free:
            continue
        advice = _SMALLER_MODEL
        if config.model.name == "dlrm" and shape.vectors > 2 * shape.dim:
            advice = (
                f"dlrm has weights for every pair of its {shape.vectors:,} features, so choose "
                "--model wide_deep, or --ignore columns"
            )
        if for_model <= free:
            advice = "Lower --batch-size; training.accumulation keeps the rows of a step"
        raise ConfigError(
            f"training needs about {max(for_model, for_step) / 2**30:,.1f} GiB of {place}, but "
            f"{free / 2**30:,.1f} GiB are free: the model has "
            f"{footprint.weights // _FLOAT_BYTES:,} dense weights, and takes {rows:,} rows at a "
            f"time. {advice}."
        )
