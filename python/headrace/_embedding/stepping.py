"""The policy of one step, for every front end: unscale, clip, and skip what is not finite."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from headrace import _arguments, _core
from headrace._distributed.group import Group, Part, sum_of
from headrace._embedding.shards import Evictions
from headrace._errors import ConfigError

if TYPE_CHECKING:
    from headrace._embedding.embeddings import Embeddings

# Every step among several workers has this exchange, after its last wait for a GPU.
NORM_PHASE = "the norm of a step"


@dataclass(frozen=True)
class Clipping:
    clipvalue: float | None = None
    row_clipnorm: float | None = None
    global_clipnorm: float | None = None
    table_clipnorm: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not _arguments.number(name, limit) > 0:
                raise ConfigError(f"{name} must be above 0, not {limit!r}.")


class DenseSum(Protocol):
    """Dense gradients that are summed over the workers within the tables' two exchanges."""

    check: str

    def scatter(self) -> Part:
        """A slice of this worker's gradients for each worker."""

    def reduce(self, slices: Part) -> float:
        """Sums the slices that came here, and returns the squared norm of that."""

    def share(self) -> Part:
        """This worker's sum, for every worker."""

    def gather(self, sums: Part) -> None:
        """Takes every worker's sum."""


def step_tables(
    group: Group,
    scaled: Sequence[tuple[Embeddings, float]],
    clipping: Clipping,
    dense_squares: Callable[[], float] = lambda: 0.0,
    dense_sum: DenseSum | None = None,
    before_merge: Callable[[], None] = lambda: None,
) -> float | None:
    """Steps each ``Embeddings`` with its gradients times its scale, as all workers decide.

    ``dense_squares`` gives the squared norm of the dense gradients that are not in ``dense_sum``;
    it is called late, so that their sum over the workers overlaps with the tables' exchange.
    ``before_merge`` is called before the tables wait for their GPU, so that one wait serves all.
    Returns the factor that all dense gradients must be clipped by, or ``None`` if the step was
    skipped because some gradient was not finite.
    """
    evictions = Evictions(each._native for each, _ in scaled if each._shards)
    squares = _exchange_gradients(group, scaled, evictions, dense_sum)
    before_merge()
    squares += sum(_merge(group, embeddings, scale, clipping) for embeddings, scale in scaled)
    # These dense gradients are the same everywhere, but only one worker's rounding may count.
    dense = dense_squares()
    if group.rank == 0:
        squares += dense
    if group.size > 1:
        squares = _exchange_norm(group, squares, evictions, dense_sum)
    if not math.isfinite(squares):
        for embeddings, _ in scaled:
            embeddings.zero_grad()
            embeddings._skipped_steps += 1
        warnings.warn("a gradient was not finite, so the step was skipped.", RuntimeWarning, 3)
        return None
    limit = math.inf if clipping.global_clipnorm is None else clipping.global_clipnorm
    factor = limit / math.sqrt(squares) if math.sqrt(squares) > limit else 1.0
    for embeddings, _ in scaled:
        with embeddings._timed():
            embeddings._native.apply(factor)
            embeddings._last_rows = 0
            embeddings._clears += 1
    evictions.finish(group)
    return factor


def _exchange_gradients(
    group: Group,
    scaled: Sequence[tuple[Embeddings, float]],
    evictions: Evictions,
    dense_sum: DenseSum | None,
) -> float:
    """Brings gradients to their owners. Returns the squared norm of the dense ones summed here."""
    if group.size == 1:
        return 0.0
    on_host, parts = [], list[Part]()
    for embeddings, scale in scaled:
        with embeddings._timed():
            if (shards := embeddings._shards) and shards.gpu:
                shards.exchange_gradients(scale)
            elif shards:
                on_host.append((embeddings, shards))
                parts.append(shards.send_gradients(scale))
    dense = [dense_sum.scatter()] if dense_sum else []
    parts = [*dense, *parts, *evictions.send()]
    if not parts:
        return 0.0
    received = group.exchange_many("a step", parts, dense_sum.check if dense_sum else "")
    for (embeddings, shards), gradients in zip(on_host, received[len(dense) :], strict=False):
        with embeddings._timed():
            shards.receive_gradients(gradients)
    evictions.receive(received[len(dense) + len(on_host) :])
    return dense_sum.reduce(received[0]) if dense_sum else 0.0


def _merge(group: Group, embeddings: Embeddings, scale: float, clipping: Clipping) -> float:
    """Sums and clips the gradients of this worker's rows, and returns their squared norm."""
    native = embeddings._native
    with embeddings._timed():
        squares = native.merge(
            1 if embeddings._shards else scale, clipping.clipvalue, clipping.row_clipnorm
        )
        if (max_norm := clipping.table_clipnorm) is not None:
            norms = np.sqrt(group.sum("the norms of tables", _core.table_squares(native)))
            _core.scale_gradients(native, (max_norm / np.fmax(norms, max_norm)).tolist())
    return squares


def _exchange_norm(
    group: Group,
    squares: float,
    evictions: Evictions,
    dense_sum: DenseSum | None,
) -> float:
    """Finishes ``dense_sum``, and returns the squared norm of all workers' gradients."""
    dense = [dense_sum.share()] if dense_sum else []
    own = np.array([squares], np.float64).view(np.uint8)
    norms, *received = group.exchange_many(
        NORM_PHASE, [[own] * group.size, *dense, *evictions.send()]
    )
    if dense_sum:
        dense_sum.gather(received[0])
    evictions.receive(received[len(dense) :])
    return float(sum_of(norms)[0])
