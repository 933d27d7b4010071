"""A PyTorch model's part in the training loop: its steps, scores and state."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headrace._data.dataset import Dataset
from headrace._distributed.dense import copy_from_first
from headrace._distributed.group import Group
from headrace._embedding import table_files
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.stepping import NORM_PHASE
from headrace._errors import CheckpointError, ConfigError
from headrace._train.ahead import ReadAhead
from headrace._train.checkpoint import DENSE_FILE, Checkpoint
from headrace._train.labels import Label, Targets, present_values, targets_of
from headrace._train.loop import StepResult
from headrace._train.options import Monitor
from headrace._train.progress import progress
from headrace._train.saver import Files
from headrace._train.scores import Scorecard
from headrace._train.warm_start import (
    WarmStart,
    adopt,
    table_transfers,
    with_zero_start,
    zero_start_tables,
)
from headrace.torch import _state
from headrace.torch._averaging import WeightAverage
from headrace.torch._batches import TensorBatch
from headrace.torch._matching import Matcher, State, shape_of
from headrace.torch._optimizer import Optimizer
from headrace.torch._transfer import Readback, side_stream, to_device

_TRAINING_FILE = "training.safetensors"


class Step(NamedTuple):
    """Each batch carries its targets, and weights that hold each label's share of the loss.

    A label's weights add up to its share on every worker. ``fractions`` has, for each label, this
    worker's fraction of the weights of all, or is ``None`` for the only worker.
    """

    batches: list[Any]
    rows: int
    fractions: NDArray[np.float32] | None


@dataclass
class Learner:
    model: nn.Module
    embeddings: Sequence[Embeddings]
    labels: Sequence[Label]
    group: Group
    device: torch.device
    weight: str | None
    group_column: str | None
    accumulation: int
    schedule: Callable[[int, int], float] | None
    new_optimizer: Callable[[], Optimizer]
    averages: bool = False
    shows_progress: bool = False

    def __post_init__(self) -> None:
        self._ahead, self._stream = ReadAhead[Any](), side_stream(self.device)
        self._optimizer: Optimizer | None = None
        self.average = WeightAverage(self.model)
        self._is_binary = torch.tensor(
            [label.task == "binary" for label in self.labels], device=self.device
        )
        self._all_binary = bool(self._is_binary.all())
        self._means, self._scales, self._shares = np.array(
            [
                (x.mean, x.scale, x.weight) if x.task == "regression" else (0, 1, x.weight)
                for x in self.labels
            ],
            np.float64,
        ).T
        self._on_host = {
            name
            for each in self.embeddings
            for _, *names in each._columns
            for name in names
            if name
        }

    @property
    def optimizer(self) -> Optimizer:
        """Made only for training, so that predicting needs no optimizer state."""
        if self._optimizer is None:
            self._optimizer = self.new_optimizer()
        return self._optimizer

    def monitor(self, name: str) -> Monitor:
        return Monitor.of_labels(name, self.labels, grouped=self.group_column is not None)

    def steps(self, dataset: Dataset) -> Generator[Step, None, None]:
        return self._ahead.steps(dataset, self.accumulation, self._prepare_step)

    def _prepare(
        self, batch: Any, extras: Sequence[NDArray[Any]] = (), *, training: bool
    ) -> TensorBatch:
        floats = [array.astype(np.float32) for array in extras]
        tensors = TensorBatch(
            _columns_of(batch),
            self.device,
            on_host=self._on_host,
            _extras=floats,
            _stream=self._stream,
        )
        for each in self.embeddings:
            tensors._prepare(each, training)
        return tensors

    def _prepare_step(self, batches: Sequence[Any]) -> Step:
        targets = [targets_of(_columns_of(batch), self.labels, self.weight) for batch in batches]
        # A mean of means would be wrong for slices and batches of unequal weight.
        own = np.sum([each.weights.sum(axis=0) for each in targets], axis=0).astype(np.float64)
        shares = _divide(self._shares, own)
        with self.group.ahead.carrying("weighing a step", own) as totals:
            prepared = [
                self._prepare(
                    batch, [(values - self._means) / self._scales, weights * shares], training=True
                )
                for batch, (values, weights) in zip(batches, targets, strict=True)
            ]
            rows = sum(len(each.values) for each in targets)
            if self.group.size == 1:
                return Step(prepared, rows, None)
            return Step(prepared, rows, _divide(own, totals.result()).astype(np.float32))

    def train(self, step: Step, number: int, total: int) -> StepResult:
        optimizer, loss = self.optimizer, torch.zeros((), device=self.device)
        if not self.model.training:
            self.model.train()
        skipped_before = optimizer.skipped_steps
        # Lookups too see the step's rates, by which lazy rows are caught up.
        with (
            _scaled_rates(optimizer, 1 if self.schedule is None else self.schedule(number, total)),
            optimizer._summing(),
        ):
            for part in self._losses(step):
                part.backward()
                loss += part.detach()
            lr = float(optimizer.param_groups[0]["lr"])
            own = Readback(loss)
            with (
                warnings.catch_warnings(),
                self.group.carrying(
                    "the loss", lambda: [step.rows, own.tolist()], NORM_PHASE
                ) as totals,
            ):
                warnings.filterwarnings("ignore", "a gradient was not finite")
                optimizer.step()
                rows, total_loss = totals.result().tolist()
        optimizer.zero_grad()
        if self.averages and optimizer.skipped_steps == skipped_before:
            self.average.update()
        return StepResult(int(rows), total_loss, optimizer.skipped_steps > skipped_before, lr)

    def _losses(self, step: Step) -> Iterator[Tensor]:
        """Each batch's part of the step's loss."""
        for batch in step.batches:
            weights = batch._sent[1]
            if step.fractions is not None:
                weights = weights * to_device(step.fractions, self.device)
            yield self._loss(self.outputs(batch), batch._sent[0], weights)

    def _loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if self._all_binary:
            return nn.functional.binary_cross_entropy_with_logits(
                outputs, targets, weights, reduction="sum"
            )
        entropies = nn.functional.binary_cross_entropy_with_logits(
            outputs, targets, reduction="none"
        )
        return (torch.where(self._is_binary, entropies, (outputs - targets) ** 2) * weights).sum()

    def outputs(self, batch: Any) -> Tensor:
        """As ``[rows, labels]``."""
        outputs = self.model(batch)
        names = [label.column for label in self.labels]
        if isinstance(outputs, Mapping) and all(name in outputs for name in names):
            outputs = torch.stack([outputs[name].reshape(-1) for name in names], 1)
        if isinstance(outputs, Tensor) and outputs.dim() < 2:
            outputs = outputs.reshape(-1, 1)
        rows = getattr(batch, "num_rows", None)
        if (
            not isinstance(outputs, Tensor)
            or outputs.shape[1:] != (len(names),)
            or (rows is not None and rows != outputs.shape[0])
        ):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs)
            raise ConfigError(
                f"the model must return [rows, {len(names)}] outputs, or a tensor for each of "
                f"{names}, but returned {found}."
            )
        return outputs.float()

    def scores(self, dataset: Dataset) -> Generator[tuple[Any, NDArray[np.float32]], None, None]:
        """Each batch of an epoch, with its ``[rows, labels]`` scores."""
        was_training = self.model.training
        self.model.eval()
        # Validation is the same every time, whatever the dataset's shuffling.
        dataset.set_epoch(0)
        try:
            for batch in self._ahead.steps(
                dataset, 1, lambda batches: self._prepare(batches[0], training=False)
            ):
                yield batch._batch, self._score(batch)
        finally:
            self.model.train(was_training)

    def _score(self, batch: TensorBatch) -> NDArray[np.float32]:
        with torch.no_grad(), self.average.applied():
            outputs = self.outputs(batch)
            scores = torch.where(self._is_binary, outputs.sigmoid(), outputs).cpu().numpy()
        return np.asarray(scores * self._scales + self._means, np.float32)

    def measure(
        self, dataset: Dataset, check: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        scorecard = Scorecard(self.labels, grouped=self.group_column is not None)
        copy_from_first(self.group, list(self.model.buffers()))
        with progress("Evaluating", dataset.num_rows, shown=self.shows_progress) as report:
            for batch, scores in self.scores(dataset):
                targets: Targets = targets_of(batch, self.labels, self.weight)
                scorecard.update(
                    targets,
                    scores,
                    None
                    if self.group_column is None
                    else present_values(batch, self.group_column, "group"),
                )
                report(min(scorecard.rows * self.group.size, dataset.num_rows), None)
                check()
        return scorecard.result(self.group)

    def _dense_state(self) -> dict[str, Any]:
        with _state.without_tables(self.model):
            return _state.with_plain_names(self.model.state_dict())

    def capture(self) -> Files:
        copy_from_first(self.group, list(self.model.buffers()))
        own = _state.random_state(self.device).encode()
        states = [state.decode() for state in self.group.send("a checkpoint", {0: own})]

        def files() -> dict[str, bytes]:
            training = {"optimizer": self.optimizer.state_dict(), "random": states}
            if self.averages:
                training["average"] = self.average.state_dict()
            with self.average.applied():
                dense = _state.to_bytes(self._dense_state())
            return {DENSE_FILE: dense, _TRAINING_FILE: _state.to_bytes(training)}

        return files

    def restore(self, checkpoint: Checkpoint, *, training: bool = True) -> None:
        """Everything is read and checked, on every worker, before anything changes."""

        def read() -> tuple[State, Any, list[Path], list[list[str]]]:
            dense = read_dense(checkpoint, self._dense_state())
            if checkpoint.num_tables != len(self.embeddings):
                raise CheckpointError(
                    f"{checkpoint.where} has {checkpoint.num_tables} sets of tables, but the model "
                    f"has {len(self.embeddings)}."
                )
            state = _state.from_bytes(checkpoint.read(_TRAINING_FILE)) if training else None
            folders = [checkpoint.tables(i, each._group) for i, each in enumerate(self.embeddings)]
            # A run that began with a warm start goes on admitting ids at zero.
            zeroed = [zero_start_tables(folder) if training else [] for folder in folders]
            return dense, state, folders, zeroed

        optimizer = self.optimizer if training else None
        dense, state, folders, zeroed = self.group.jointly("loading a checkpoint", read)
        targets = list(map(with_zero_start, self.embeddings, zeroed))
        commits = self.group.jointly(
            "loading a checkpoint",
            lambda: [
                table_files.stage(target, folder, optimizer_state=training)
                for target, folder in zip(targets, folders, strict=True)
            ],
        )
        if optimizer is not None:
            try:
                optimizer.load_state_dict(state["optimizer"])
            except ValueError as error:
                raise CheckpointError(
                    f"{checkpoint.where} was trained with another optimizer: {error}"
                ) from None
            if self.group.rank < len(state["random"]):
                _state.set_random_state(state["random"][self.group.rank], self.device)
        self._put(dense, commits, targets)
        if training and self.averages and "average" in state:
            self.average.load_state_dict(state["average"])

    def warm_start(self, checkpoint: Checkpoint, matcher: Matcher) -> WarmStart:
        """On any error, nothing changes."""
        report = WarmStart()
        transfers = self.group.jointly(
            "a warm start", lambda: table_transfers(checkpoint, self.embeddings, report)
        )
        targets = [with_zero_start(each.embeddings, each.kept) for each in transfers]

        def stage() -> tuple[State, list[Callable[[], None]]]:
            commits = [
                each.stage(target, report) for each, target in zip(transfers, targets, strict=True)
            ]
            old = _stored_dense(checkpoint)
            return matcher(old, self._dense_state(), transfers, report), commits

        self._put(*self.group.jointly("a warm start", stage), targets)
        return report

    def _put(
        self, dense: State, commits: Sequence[Callable[[], None]], targets: Sequence[Embeddings]
    ) -> None:
        self.average.reset()
        with _state.without_tables(self.model):
            names = self.model.state_dict()
            self.model.load_state_dict({name: dense[_state.plain_name(name)] for name in names})
        for embeddings, commit, target in zip(self.embeddings, commits, targets, strict=False):
            commit()
            adopt(embeddings, target)


def _divide(values: NDArray[np.float64], totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gives 0 where the total is 0."""
    return np.asarray(np.divide(values, totals, out=np.zeros_like(totals), where=totals > 0))


def _columns_of(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise ConfigError(f"the dataset's map must return a mapping of columns, not {type(batch)}.")
    return batch


def _stored_dense(checkpoint: Checkpoint) -> dict[str, Any]:
    """Version 1 of a run has the names that a compiled model gave."""
    return _state.with_plain_names(_state.from_bytes(checkpoint.read(DENSE_FILE)))


def read_dense(checkpoint: Checkpoint, like: Mapping[str, Any]) -> dict[str, Any]:
    dense = _stored_dense(checkpoint)
    for name in {**dense, **like}:
        if name not in dense or name not in like or shape_of(dense[name]) != shape_of(like[name]):
            raise CheckpointError(
                f'{checkpoint.where} is of another model: "{name}" differs. A warm start loads '
                "what fits."
            )
    return dense


@contextlib.contextmanager
def _scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Only during the step, so that callbacks and checkpoints see the rates that were set."""
    if factor == 1:
        yield
        return
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        for group, lr in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = lr * factor
        optimizer._send_rates()
        yield
    finally:
        for group, lr in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = lr
        optimizer._send_rates()
