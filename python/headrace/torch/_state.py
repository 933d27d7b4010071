"""Nested PyTorch state as safetensors, with its structure as JSON. Reading it runs no code."""

from __future__ import annotations

import base64
import contextlib
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from headrace._errors import CheckpointError
from headrace.torch._embedding import Embedding
from headrace.torch._internals import COMPILED_MODULE

_STRUCTURE = "__structure__"


def to_bytes(state: Any) -> bytes:
    """Each tensor is named by its path, so that a model's weights keep their own names."""
    tensors: dict[str, Tensor] = {}

    def describe(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            while path in tensors:
                path += "'"
            tensors[path] = (
                value.detach()
                .to_dense()
                .to("cpu", memory_format=torch.contiguous_format, copy=True)
            )
            return {"tensor": path}
        if isinstance(value, Mapping):
            return {
                "dict": [
                    [describe(key, path), describe(item, f"{path}/{key}".removeprefix("/"))]
                    for key, item in value.items()
                ]
            }
        if isinstance(value, list | tuple):
            return {
                "list" if isinstance(value, list) else "tuple": [
                    describe(item, f"{path}/{i}") for i, item in enumerate(value)
                ]
            }
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise CheckpointError(
            f'"{path}" is a {type(value).__name__}, but a checkpoint holds only tensors and '
            "plain data."
        )

    structure = bytearray(json.dumps(describe(state, "")).encode())
    return safetensors.torch.save(
        tensors | {_STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)}
    )


def from_bytes(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def build(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        [(kind, inner)] = value.items()
        if kind == "tensor":
            return tensors[inner].clone()
        if kind == "dict":
            return {build(key): build(item) for key, item in inner}
        return (list if kind == "list" else tuple)(map(build, inner))

    return build(json.loads(tensors[_STRUCTURE].numpy().tobytes()))


def plain_name(name: str) -> str:
    """A weight's name without the wrappers of ``torch.compile``."""
    return ".".join(part for part in name.split(".") if part != COMPILED_MODULE)


def with_plain_names(state: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in state.items()}


@contextlib.contextmanager
def without_tables(model: nn.Module) -> Iterator[None]:
    """Keeps the tables out of the model's state dict: they have files of their own."""
    before = {
        layer: layer.tables_in_state_dict
        for layer in model.modules()
        if isinstance(layer, Embedding)
    }
    try:
        for layer in before:
            layer.tables_in_state_dict = False
        yield
    finally:
        for layer, setting in before.items():
            layer.tables_in_state_dict = setting


def random_state(device: torch.device) -> str:
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }
    return base64.b64encode(to_bytes(state)).decode()


def set_random_state(text: str, device: torch.device) -> None:
    state = from_bytes(base64.b64decode(text))
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
