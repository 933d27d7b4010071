from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from headrace import _core
from headrace._embedding import archive
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.gpu import Gpu
from headrace._embedding.inputs import as_matrix
from headrace._embedding.lookup import Lookup
from headrace._errors import CheckpointError, ConfigError
from headrace.torch._batches import TensorBatch
from headrace.torch._compiler import never_compiled
from headrace.torch._probe import Anchor, probe_of
from headrace.torch._team import borrow_team
from headrace.torch._transfer import to_device

# The tables that were looked up since their last backward pass, with their `_clears` at the time.
_WEIGHED: weakref.WeakKeyDictionary[Embeddings, int] = weakref.WeakKeyDictionary()
# It tells whether a backward pass is running. It is never entered, and so sets no hooks.
_TRACKER = ModuleTracker()


class Embedding(nn.Module):
    """A module that turns the id columns of a batch into vectors from embedding tables.

    Under ``train()``, new ids get rows, and the backward pass leaves gradients in the tables for
    ``headrace.torch.Optimizer`` to apply. Under ``eval()``, the tables are only read.

    Args:
        embeddings: The tables, and the features that read them.
        tables_in_state_dict: Whether ``state_dict()`` holds a copy of the tables. For large
            tables, turn it off and use ``embeddings.save()``, which needs no copy in memory.
    """

    def __init__(self, embeddings: Embeddings, *, tables_in_state_dict: bool = True) -> None:
        super().__init__()
        if not isinstance(embeddings, Embeddings):
            raise ConfigError(f"expected hr.Embeddings, not {type(embeddings)}.")
        self.embeddings = embeddings
        self.tables_in_state_dict = tables_in_state_dict
        self._tries_gpu = True
        # Ids carry no gradient, so without this placeholder backward would never reach the tables.
        self._anchor = Anchor(torch.zeros(1))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # PyTorch unpickles every parameter as a plain one.
        self._anchor.__class__ = Anchor

    # PyTorch's compiler must call the tables, not trace them.
    @never_compiled
    def forward(
        self, batch: Mapping[str, Any], features: Sequence[str] | None = None
    ) -> TensorLookup:
        """Looks up the ids of a batch, and returns each feature's vectors.

        Args:
            batch: A mapping from column names to ids, such as a batch from ``Loader``.
            features: The features to look up; by default, all. The batch needs only their columns.
        """
        if self.training:
            probe_of(self.embeddings).before_forward()
            self._refuse_counting_twice()
        source = (
            batch._for_lookup(self.embeddings, self.training, features)
            if isinstance(batch, TensorBatch)
            else batch
        )
        on_gpu = self._pools_on_gpu()
        if self._anchor.is_cpu:
            borrow_team()
        found = self.embeddings._lookup(source, self.training, features, on_gpu=on_gpu)
        if found._row_fraction is not None and torch.is_grad_enabled():
            self._weigh(found._row_fraction, is_partial=features is not None)
        learns = self.training and torch.is_grad_enabled()
        anchor = self._anchor if learns else self._anchor.detach()
        return TensorLookup(
            self.embeddings, found, anchor, self.embeddings._gpu if on_gpu else None
        )

    def _weigh(self, row_fraction: float, *, is_partial: bool) -> None:
        """A pass's first lookup has the batch's rows. Later partial ones may be of candidates."""
        embeddings = self.embeddings
        if is_partial and _WEIGHED.get(embeddings) == embeddings._clears:
            return
        probe_of(embeddings).after_forward(row_fraction)
        if self.training:
            _WEIGHED[embeddings] = embeddings._clears

    def _refuse_counting_twice(self) -> None:
        """Activation checkpointing looks a batch up again, during the backward pass."""
        if not _TRACKER.is_bw:
            return
        for name, table in self.embeddings.tables.items():
            if not table.frozen and (table.admit_after > 1 or table.eviction == "lfu"):
                raise ConfigError(
                    f'activation checkpointing would count the ids of table "{name}" twice. Call '
                    "the layer outside of the checkpointed function, and pass its vectors in."
                )

    def _pools_on_gpu(self) -> bool:
        device, embeddings = self._anchor.device, self.embeddings
        if device.type == "cuda" and (embeddings._gpu is not None or self._tries_gpu):
            try:
                embeddings._use_gpu(device.index)
            except ConfigError as error:
                if embeddings._gpu is not None:
                    raise
                self._tries_gpu = False
                warnings.warn(f"pooling on the CPU, which is slower: {error}", RuntimeWarning, 2)
        return embeddings._gpu is not None and embeddings._gpu.device == device

    def extra_repr(self) -> str:
        return f"tables={len(self.embeddings.tables)}, features={len(self.embeddings.features)}"

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.tables_in_state_dict:
            destination[prefix + "tables"] = torch.from_numpy(archive.to_array(self.embeddings))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "tables"
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and name != key]
        if key not in state_dict:
            missing_keys += [key] if self.tables_in_state_dict else []
        elif not isinstance(state_dict[key], Tensor) or state_dict[key].dtype != torch.uint8:
            raise CheckpointError(
                f'"{key}" holds saved tables as bytes, and must not be converted.'
            )
        else:
            archive.from_array(self.embeddings, state_dict[key].cpu().numpy())


class TensorLookup(Mapping[str, Any]):
    """What ``Embedding`` returns: a mapping from each feature's name to its vectors.

    A pooled feature is ``[rows, dim]``. A sequence is ``[rows, max_length, dim]`` if it is padded,
    and otherwise an ``hr.Ragged`` of vectors. The tensors are on the layer's device, and their
    gradients flow to the tables.

    Attributes:
        num_rows: The number of rows in the batch.
    """

    def __init__(
        self, embeddings: Embeddings, found: Lookup, anchor: Tensor, gpu: Gpu | None
    ) -> None:
        self._gpu = gpu
        self._embeddings = embeddings
        self._found = found
        self._anchor = anchor
        self.num_rows = found.num_rows

    @cached_property
    def packed(self) -> Tensor:
        """The pooled features' vectors as one ``[rows, width]`` tensor, in the order declared."""
        packed: Tensor = self._join(None)[0]
        return packed

    def __getitem__(self, name: str) -> Any:
        return self._found._shape(name, self._features[name])

    def __contains__(self, name: object) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def lengths(self, name: str) -> Tensor:
        """The number of vectors in each row of a sequence, without padding."""
        return to_device(self._found.lengths(name), self._anchor.device)

    def mask(self, name: str) -> Tensor:
        """For a padded sequence, ``[rows, max_length]``: true at ids and false at padding."""
        return to_device(self._found.mask(name), self._anchor.device)

    @cached_property
    def _features(self) -> dict[str, Tensor]:
        # Slices of `packed` would give a feature that the model ignores a gradient of zeros.
        return dict(zip(self._found, self._join(list(self._found)), strict=True))

    @never_compiled
    def _join(self, names: list[str] | None) -> tuple[Tensor, ...]:
        # The lookup decided whether the vectors learn; the mode when they are first read does not.
        with torch.enable_grad():
            tensors: tuple[Tensor, ...] = _Vectors.apply(
                self._anchor, self._embeddings, self._found, names, self._gpu
            )
        return tensors


class _Vectors(torch.autograd.Function):
    """Joins the tables to autograd: the packed vectors, or else those of each feature."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        embeddings: Embeddings,
        found: Lookup,
        names: list[str] | None,
        gpu: Gpu | None,
    ) -> tuple[Tensor, ...]:
        ctx.embeddings, ctx.found, ctx.packed, ctx.gpu = embeddings, found, names is None, gpu
        ctx.anchor = anchor
        ctx.set_materialize_grads(False)
        if gpu is not None and names is None:
            return (_core.gpu_packed(embeddings._native, found._native),)
        if gpu is not None:
            return tuple(
                _core.gpu_vectors(embeddings._native, found._native, i) for i in range(len(found))
            )
        arrays = [found.packed] if names is None else map(found._native.vectors, range(len(names)))
        return tuple(torch.from_numpy(array).to(anchor.device) for array in arrays)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        embeddings: Embeddings = ctx.embeddings
        probe = probe_of(embeddings)
        probe.before_backward()
        _WEIGHED.pop(embeddings, None)
        if probe.weight != 1:
            grads = tuple(None if grad is None else grad / probe.weight for grad in grads)
        with embeddings._timed():
            (_backward_on_host if ctx.gpu is None else _backward_on_gpu)(ctx, grads)
        probe.after_backward(ctx.anchor)
        return None, None, None, None, None


def _backward_on_host(ctx: Any, grads: Sequence[Tensor | None]) -> None:
    arrays = [None if grad is None else grad.numpy(force=True) for grad in grads]
    if not ctx.packed:
        matrices = [None if a is None else as_matrix("a gradient", a, a.shape) for a in arrays]
        ctx.embeddings._native.backward(ctx.found._native, matrices)
    elif arrays[0] is not None:
        ctx.embeddings.backward(ctx.found, arrays[0])


def _backward_on_gpu(ctx: Any, grads: Sequence[Tensor | None]) -> None:
    # Rows may lie apart, but the elements of one may not.
    rows = [
        grad
        if grad is None or (grad.stride(1) == 1 and not grad.is_neg())
        else grad.resolve_neg().contiguous()
        for grad in grads
    ]
    matrices = [(0, 0) if grad is None else (grad.data_ptr(), grad.stride(0)) for grad in rows]
    if ctx.packed:
        _core.gpu_backward_packed(
            ctx.embeddings._native, ctx.found._native, matrices[0], ctx.gpu.stream
        )
    else:
        _core.gpu_backward(ctx.embeddings._native, ctx.found._native, matrices, ctx.gpu.stream)
