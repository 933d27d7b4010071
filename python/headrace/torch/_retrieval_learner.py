"""A retrieval model's part in the training loop: its candidates, its loss and its validation."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._recipe.catalogue import take_rows
from headrace._recipe.encoder import NUMBERS
from headrace._recipe.fields import SEEN, TARGET
from headrace._train import sequences
from headrace._train.items import positions_of
from headrace._train.options import Monitor
from headrace._train.progress import progress
from headrace._train.retrieval_scores import METRICS, RetrievalScorecard
from headrace._train.sequences import Positions, SequenceWeights
from headrace.torch._learner import Learner, Step
from headrace.torch._retriever import Retriever
from headrace.torch._softmax import softmax_over_candidates
from headrace.torch._trainer import Trainer
from headrace.torch._transfer import to_device
from headrace.torch.models._sasrec import SASRec
from headrace.torch.models._towers import Dropout

_READ_ROWS = 16384
_POSITION_BITS = 24


class _Examples(NamedTuple):
    """This worker's part of a batch. The user's tower gives a vector for each of ``keys``."""

    columns: dict[str, Any]
    keys: NDArray[np.int64]
    """Of each vector: its row in this worker's slice, and its position in that."""
    counted: NDArray[np.int64]
    """The vectors that have a target. The next two follow them."""
    targets: NDArray[np.int64]
    weights: NDArray[np.float64]


class _Batch(NamedTuple):
    examples: _Examples
    candidates: NDArray[np.int64]
    """Ascending indices of the catalogue, the same on all workers."""
    chances: NDArray[np.float32]
    first_row: int
    seed: int
    weight: float
    """Of the examples of all workers."""


class RetrievalLearner(Learner):
    model: Retriever

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sequence_weights: SequenceWeights | None = None
        self._is_sequential = isinstance(self.model.tower("user"), SASRec)

    def monitor(self, name: str) -> Monitor:
        return Monitor(name, {self.labels[0].column: METRICS}, has_loss=False)

    def steps(self, dataset: Dataset) -> Generator[Step, None, None]:
        config = self.model.config
        is_small = dataset.num_rows <= sequences.MAX_ROWS
        if self._is_sequential and is_small and self._sequence_weights is None:
            rows = dataset._variant(batch_size=_READ_ROWS, shuffle=False, rank=0, world_size=1)
            longest = config.features[config.history or ""].max_length or 1
            self._sequence_weights = SequenceWeights(lambda: map(self._positions, rows), longest)
        return super().steps(dataset)

    def _positions(self, batch: Batch) -> Positions:
        return Positions.of(batch[self.model.config.history or ""], batch[TARGET])

    def _prepare_step(self, batches: Sequence[Any]) -> Step:
        prepared = [self._with_candidates(batch, self._examples(batch)) for batch in batches]
        return Step(prepared, sum(batch.num_rows for batch in batches), None)

    def _examples(self, batch: Batch) -> _Examples:
        lookups = self.model.encoder.vectors | self.model.encoder.sequences
        names = {NUMBERS, *(each.column or name for name, each in lookups.items())}
        columns, items = {name: batch[name] for name in names}, batch[TARGET]
        keys = np.arange(batch.num_rows) << _POSITION_BITS
        weights: NDArray[Any] = np.ones(batch.num_rows)
        if self._is_sequential:
            positions = self._positions(batch)
            if self._sequence_weights is None:
                weights = np.isin(np.arange(len(positions.items)), positions.lasts) * 1.0
            else:
                weights = self._sequence_weights.weigh(positions)
            rows = np.repeat(np.arange(batch.num_rows), positions.lengths)
            is_kept = np.bincount(rows, weights, batch.num_rows) > 0
            kept, within = np.flatnonzero(is_kept), is_kept[rows]
            columns = {name: take_rows(column, kept) for name, column in columns.items()}
            keys = (keys[rows] + positions.within_rows())[within]
            items, weights = positions.items[within], weights[within]
        targets = positions_of(items, self.model.catalogue.ids)
        counted = np.flatnonzero((weights > 0) & (targets >= 0))
        return _Examples(columns, keys, counted, targets[counted], weights[counted])

    def _with_candidates(self, batch: Batch, examples: _Examples) -> _Batch:
        """The targets of all workers, and uniform draws, each item once."""
        settings, catalogue = self.model.config.training, self.model.catalogue
        totals = [batch.num_rows, len(examples.targets), math.fsum(examples.weights)]
        own = np.concatenate([totals, np.unique(examples.targets)])
        parts = self.group.ahead.gather_arrays("choosing negatives", own)
        rows, draws, weights = np.array([part[: len(totals)] for part in parts]).T
        random = np.random.default_rng([settings.seed, batch.epoch, batch.step])
        uniform = random.choice(catalogue.trained, settings.negatives)
        in_batch = np.concatenate([part[len(totals) :] for part in parts]).astype(np.int64)
        candidates = np.union1d(in_batch, uniform)
        # The chance that neither kind of draw takes an item.
        missed = (1 - catalogue.shares[candidates]) ** draws.sum()
        missed *= (1 - 1 / len(catalogue.trained)) ** settings.negatives
        first_row, seed = int(rows[: self.group.rank].sum()), int(random.integers(2**62))
        chances = (1 - missed).astype(np.float32)
        return _Batch(examples, candidates, chances, first_row, seed, float(weights.sum()))

    def _losses(self, step: Step) -> Iterator[Tensor]:
        model, total = self.model, sum(batch.weight for batch in step.batches) or 1
        for examples, candidates, chances, first_row, seed, _ in step.batches:
            tower = model.tower("user")
            dropout = Dropout(examples.keys + (first_row << _POSITION_BITS), seed)
            inputs = model.user_inputs(examples.columns)
            with model.autocast():
                users = (tower.all_positions if self._is_sequential else tower)(inputs, dropout)
                items = model.item_vectors(candidates)
            counted, targets, sampled, weights = (
                to_device(each, self.device)
                for each in (
                    examples.counted,
                    np.searchsorted(candidates, examples.targets),
                    chances,
                    (examples.weights / total).astype(np.float32),
                )
            )
            users = users.float().index_select(0, counted)
            yield softmax_over_candidates(users, items.float(), targets, sampled) @ weights

    def measure(
        self, dataset: Dataset, check: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        model, was_training = self.model, self.model.training
        dataset.set_epoch(0)
        try:
            model.eval()
            with (
                self.average.applied(),
                progress("Evaluating", dataset.num_rows, shown=self.shows_progress) as report,
            ):
                card = RetrievalScorecard(self.labels[0].column, model.items(), multiply=_multiply)
                for batch in dataset:
                    card.update(model.score_users(batch), batch[TARGET], batch.get(SEEN))
                    report(min(card.rows * self.group.size, dataset.num_rows), None)
                    check()
        finally:
            model.train(was_training)
        return card.result(self.group), {}


def _multiply(users: NDArray[np.float32], items: NDArray[np.float32]) -> NDArray[np.float32]:
    """On PyTorch's threads, beside which NumPy's would spin."""
    return np.asarray((torch.from_numpy(users) @ torch.from_numpy(items).T).numpy())


class RetrievalTrainer(Trainer):
    _learner_type = RetrievalLearner
