"""The GPU that tables work with. Only a program that has imported PyTorch gets its allocator."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._errors import ConfigError

if TYPE_CHECKING:
    import torch

    from headrace._embedding.config import Table


def check_name(device: object) -> str:
    """Checks a device's name, given as text or as a ``torch.device``."""
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", str(device)):
        raise ConfigError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}.')
    return str(device)


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_available() else None


def gpu_of(tables: Mapping[str, Table]) -> int | None:
    """Plain "cuda" is PyTorch's current GPU once it has one, and else this worker's on its host."""
    names = {table.device for table in tables.values()} - {"cpu"}
    numbers = {int(name.removeprefix("cuda:")) for name in names - {"cuda"}}
    if len(numbers) > 1:
        raise ConfigError(
            f"the tables are on the GPUs {sorted(numbers)}, but a worker has one. Start a worker "
            "for each."
        )
    if numbers or not names:
        return next(iter(numbers), None)
    cuda = _torch_cuda()
    if cuda is not None and cuda.is_initialized():
        return int(cuda.current_device())
    return int(os.environ.get("LOCAL_RANK", "0"))


class TorchAllocator:
    """PyTorch gives a freed block only to the stream that it was taken for, so nothing waits."""

    def __init__(self, cuda: Any, ordinal: int) -> None:
        self._cuda, self._ordinal = cuda, ordinal
        # The engine sets it to the stream that its own work runs on.
        self.stream = 0

    @classmethod
    def if_present(cls, ordinal: int | None) -> TorchAllocator | None:
        cuda = None if ordinal is None else _torch_cuda()
        return None if cuda is None or ordinal is None else cls(cuda, ordinal)

    def allocate(self, size: int) -> int:
        try:
            return int(self._cuda.caching_allocator_alloc(size, self._ordinal, self.stream))
        except self._cuda.OutOfMemoryError:
            return 0

    def release(self, address: int) -> None:
        self._cuda.caching_allocator_delete(address)


class Gpu:
    """Makes ``native`` pool on a GPU from now on."""

    def __init__(self, native: _core.Embeddings, ordinal: int) -> None:
        self.ordinal = ordinal
        self.is_emulated = _core.gpu_attach(native, ordinal, TorchAllocator.if_present(ordinal))

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device("cpu") if self.is_emulated else torch.device("cuda", self.ordinal)

    @property
    def stream(self) -> int:
        """PyTorch's current stream on this GPU."""
        import torch

        return 0 if self.is_emulated else int(torch.cuda.current_stream(self.ordinal).cuda_stream)
