"""Keeps the workers' copies of a dense model equal, under PyTorch and under Keras."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._distributed.group import Group, Part
from headrace._errors import ConfigError

_BUCKET_VALUES = 1 << 20


def require_own_devices(devices: Sequence[Any]) -> None:
    """Refuses two workers on one GPU, where NCCL would hang. Takes ``Group.devices()``."""
    for worker, device in enumerate(devices):
        if device is not None and devices.index(device) != worker:
            raise ConfigError(
                f"workers {devices.index(device)} and {worker} both use the GPU {device[1]} of "
                f"{device[0]}. "
                "Give each its own, as with torch.cuda.set_device(LOCAL_RANK), or start fewer "
                "workers."
            )
    if None in devices and any(devices):
        raise ConfigError(
            f"worker {devices.index(None)} has its model on the CPU, but others on a GPU."
        )


def copy_from_first(group: Group, tensors: Sequence[Tensor]) -> None:
    """Overwrites ``tensors`` with the first worker's, in one broadcast."""
    if group.size == 1:
        return
    sizes = [tensor.nbytes for tensor in tensors]
    shapes = zlib.crc32(str([tuple(tensor.shape) for tensor in tensors]).encode())
    check = f"{len(tensors)} dense tensors of {sum(sizes):,} bytes, shape checksum {shapes:08x}"
    flat = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    parts = [pair for pair in zip(tensors, flat.split(sizes), strict=True) if pair[0].nbytes]
    if group.rank == 0:
        for tensor, part in parts:
            part.copy_(tensor.detach().contiguous().view(-1).view(torch.uint8))
    group.broadcast("copying the dense model", flat.numpy(), check)
    if group.rank > 0:
        for tensor, part in parts:
            # A part of the buffer may not be aligned for its dtype; a clone is.
            tensor.detach().copy_(part.clone().view(tensor.dtype).view(tensor.shape))


def copy_arrays_from_first(group: Group, arrays: Sequence[NDArray[Any]]) -> None:
    """Overwrites writable, contiguous arrays of any dtype with the first worker's."""
    copy_from_first(group, [torch.from_numpy(each[..., None].view(np.uint8)) for each in arrays])


def row_fraction(group: Group, rows_by_lookup: Sequence[int], num_parameters: int) -> float:
    """This worker's fraction of the step's rows: the weight of a loss that is a mean over them.

    ``rows_by_lookup`` has the step's rows for each ``Embeddings``. With none anywhere, workers
    weigh the same. Raises ``WorkerError`` if the workers differ in ``num_parameters``.
    """
    rows = max(rows_by_lookup, default=0)
    [total] = group.sum("a step", [rows], f"{num_parameters:,} dense parameters")
    return float(rows / total) if total else 1 / group.size


class GradientSum:
    """Sums the workers' dense gradients, each worker's times its own scale."""

    def __init__(self, group: Group, device: torch.device | str = "cpu") -> None:
        self._group, self._device = group, torch.device(device)
        require_own_devices(group.devices(self._device))
        self._transport = group.transport_for(self._device)
        self._flat, self._works = torch.empty(0), list[Any]()
        self._shapes: list[torch.Size] = []

    def start(
        self, gradients: Sequence[Tensor | None], shapes: Sequence[torch.Size], scale: float
    ) -> None:
        """Sends buckets that travel while the caller does other work. ``None`` counts as zeros."""
        self._shapes = list(shapes)
        self._flat = _flatten(gradients, shapes, scale, self._device)
        self._send(self._flat.split(_BUCKET_VALUES))

    def finish(self) -> tuple[list[Tensor], Tensor]:
        """The sums that ``start`` began, and for each the number of workers that had a gradient.

        On a GPU, only the stream waits for them.
        """
        self._wait()
        return _unflatten(self._flat, self._shapes)

    def sum_array(self, gradients: NDArray[np.float32], scale: float) -> NDArray[np.float32]:
        """Sums flat gradients on the host. Nothing overlaps with it, so they go as one bucket."""
        total = gradients.copy()
        flat = torch.from_numpy(total)
        _scale(flat, scale)
        self._send([flat])
        self._wait()
        return total

    def _send(self, buckets: Sequence[Tensor]) -> None:
        self._works = [self._transport.start_sum(bucket) for bucket in buckets if len(bucket)]
        size, workers = sum(bucket.nbytes for bucket in buckets), self._group.size
        self._group.collectives += len(self._works)
        self._group.bytes_sent += 2 * size * (workers - 1) // workers

    def _wait(self) -> None:
        with self._group.waiting():
            for work in self._works:
                self._transport.finish_sum(work)


class CarriedSum:
    """Sums float32 gradients on the host, within two exchanges that a step makes anyway.

    In the first, each worker receives one slice of everybody's gradients. It sums, measures and
    clips that, and sends it to all in the second.
    """

    def __init__(
        self,
        group: Group,
        gradients: Sequence[Tensor | None],
        shapes: Sequence[torch.Size],
        scale: float,
        clipvalue: float | None,
    ) -> None:
        self._group, self._shapes, self._clipvalue = group, shapes, clipvalue
        self._flat = _flatten(gradients, shapes, scale, torch.device("cpu"))
        self._values = len(self._flat) - len(shapes)
        self._starts = [len(self._flat) * rank // group.size for rank in range(group.size + 1)]
        flat = self._flat.numpy()
        self._slices = [flat[start:end].view(np.uint8) for start, end in pairwise(self._starts)]
        self.check = f"{self._values:,} dense parameters in {len(shapes):,} tensors"

    def scatter(self) -> Part:
        return self._slices

    def reduce(self, slices: Part) -> float:
        rank = self._group.rank
        total = self._slices[rank].view(np.float32)
        with np.errstate(all="ignore"):
            for other in (*slices[:rank], *slices[rank + 1 :]):
                total += other.view(np.float32)
        values = self._flat[self._starts[rank] : min(self._starts[rank + 1], self._values)]
        norm = float(torch.linalg.vector_norm(values))
        if self._clipvalue is not None and math.isfinite(norm):
            norm = float(torch.linalg.vector_norm(values.clamp_(-self._clipvalue, self._clipvalue)))
        return norm * norm

    def share(self) -> Part:
        return [self._slices[self._group.rank]] * self._group.size

    def gather(self, sums: Part) -> None:
        for worker, total in enumerate(sums):
            if worker != self._group.rank:
                self._slices[worker][:] = total

    def finish(self) -> tuple[list[Tensor], Tensor]:
        """As ``GradientSum.finish``."""
        return _unflatten(self._flat, self._shapes)


def _flatten(
    gradients: Sequence[Tensor | None],
    shapes: Sequence[torch.Size],
    scale: float,
    device: torch.device,
) -> Tensor:
    """All values times ``scale``, and then for each gradient a 1 if it is present."""
    parts = [
        torch.zeros(shape.numel(), dtype=torch.float32, device=device)
        if gradient is None
        else gradient.to_dense().reshape(-1).to(device)
        for gradient, shape in zip(gradients, shapes, strict=True)
    ]
    present = torch.tensor(
        [gradient is not None and scale != 0 for gradient in gradients],
        dtype=torch.float32,
        device="cpu",
        pin_memory=device.type == "cuda",
    ).to(device, non_blocking=True)
    flat = torch.cat([*parts, present])
    _scale(flat[: len(flat) - len(present)], scale)
    return flat


def _unflatten(flat: Tensor, shapes: Sequence[torch.Size]) -> tuple[list[Tensor], Tensor]:
    *sums, present = flat.split([*(shape.numel() for shape in shapes), len(shapes)])
    return [total.view(shape) for total, shape in zip(sums, shapes, strict=True)], present


def _scale(gradients: Tensor, scale: float) -> None:
    if scale == 0:
        # A worker without rows has a mean loss of NaN, which a product would keep.
        gradients.zero_()
    elif scale != 1:
        gradients.mul_(scale)
