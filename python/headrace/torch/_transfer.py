"""Copies to and from a device, without waiting for the work that is queued there."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._errors import ConfigError

_ALIGNMENT = 256


def require_device(name: torch.device | str) -> torch.device:
    """Gives plain "cuda" its number, which other threads would not agree on."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ConfigError(f'there is no device "{name}". Use cpu, cuda or cuda:N.') from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"there is no GPU {device.index or 0}: PyTorch sees {torch.cuda.device_count()}. Use "
            "the CPU, or fewer workers."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _pinning_through(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """PyTorch would otherwise pin through GPU 0, and create a context there."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Goes through pinned memory, because a plain ``to`` waits for a GPU."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return Transfer([tensor], device)[0]


class Readback:
    """Starts to copy a tensor to the host. Any later wait for its stream brings it along."""

    def __init__(self, tensor: Tensor) -> None:
        stream = _current_stream(tensor.device)
        with _pinning_through(tensor.device):
            self._tensor = tensor.to("cpu", non_blocking=stream is not None)
        self._copied = None if stream is None else stream.record_event()

    def tolist(self) -> Any:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._tensor.tolist()


class Transfer:
    """Packs tensors of the host into one buffer, pinned for a GPU, and starts to copy that.

    On a ``stream`` of its own, the copy overlaps with computing.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        device: torch.device,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._layouts = [(tensor.dtype, tensor.shape, tensor.nbytes) for tensor in tensors]
        self._starts = [
            0,
            *accumulate(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors),
        ]
        with _pinning_through(device):
            self._bytes = torch.empty(
                self._starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
            )
            for index, tensor in enumerate(tensors):
                self._view(index).copy_(tensor)
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                self._bytes = self._bytes.to(device, non_blocking=True)
        self._copied = None if stream is None else stream.record_event()

    def __getitem__(self, index: int) -> Tensor:
        """The first call makes the current stream wait for the copy."""
        if self._copied is not None:
            stream = torch.cuda.current_stream(self._bytes.device)
            stream.wait_event(self._copied)
            self._bytes.record_stream(stream)
            self._copied = None
        return self._view(index)

    def _view(self, index: int) -> Tensor:
        dtype, shape, size = self._layouts[index]
        # Plain views share a version: autograd would take a change of one for a change of all.
        return (
            self._bytes.data[self._starts[index] : self._starts[index] + size]
            .view(dtype)
            .view(shape)
        )
