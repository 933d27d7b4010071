from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from headrace import _arguments
from headrace._arguments import StrPath
from headrace._data.dataset import Dataset
from headrace._distributed.group import ALONE, current_group
from headrace._errors import ConfigError, DataError
from headrace._train.held_out import require_held_out
from headrace._train.labels import Label, as_labels
from headrace._train.loop import Loop, Plan
from headrace._train.options import Checkpoints, at_least
from headrace._train.run_folder import RUN_FILE, RunFolder
from headrace._train.terminal import printable
from headrace._train.warm_start import WarmStart
from headrace.torch._embedding import Embedding
from headrace.torch._learner import Learner
from headrace.torch._matching import Matcher, match_any_model
from headrace.torch._optimizer import Optimizer
from headrace.torch._transfer import require_device

_DEFAULT_CHECKPOINTS = Checkpoints()


class Callback:
    """Hooks into ``Trainer.fit``. Subclass it, and override the methods that you need.

    They run on every worker, with the same figures.
    """

    def on_step(self, trainer: Trainer, step: int, loss: float) -> None:
        """Called by ``trainer`` after each ``step``, counted from 1, with that step's ``loss``."""

    def on_record(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """Called by ``trainer`` with each new ``record`` of the history.

        There is one for each validation, and one for the end of each epoch.
        """


class Trainer:
    """Trains, evaluates, saves and exports a PyTorch model, on one worker or many.

    Args:
        model: A module that takes a ``TensorBatch`` and returns logits, or values for regression:
            as ``[rows, labels]``, as ``[rows]`` for one label, or as a mapping by label.
        labels: The columns to predict, as names or ``hr.Label`` objects. The loss is the weighted
            sum of their mean losses.
        optimizer: A ``headrace.torch.Optimizer``, or a PyTorch optimizer for the dense model. By
            default, Adam with a learning rate of 0.001.
        weight: A column of sample weights, for the loss and the metrics.
        group: A column, such as the user, by which rows are grouped for GAUC and NDCG.
        accumulation: The number of batches in one optimizer step. The step equals that of one batch
            of all their rows.
        schedule: A function from the step and the total number of steps to a factor on all learning
            rates, such as an ``hr.Schedule``.
        device: Where the model and its batches go; by default, where its parameters are.
        average: Whether to evaluate, save and end with a running average of the dense weights, as
            ``hr.Proximal`` does for embedding rows.
    """

    _learner_type: ClassVar[type[Learner]] = Learner

    def __init__(
        self,
        model: nn.Module,
        labels: str | Label | Iterable[str | Label],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        weight: str | None = None,
        group: str | None = None,
        accumulation: int = 1,
        schedule: Callable[[int, int], float] | None = None,
        device: torch.device | str | None = None,
        average: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be an nn.Module, not {type(model)}.")
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise ConfigError(f"optimizer must be a PyTorch optimizer, not {type(optimizer)}.")
        at_least(1, "accumulation", accumulation)
        self.model = model if device is None else model.to(require_device(device))
        embeddings = list(
            dict.fromkeys(
                layer.embeddings for layer in model.modules() if isinstance(layer, Embedding)
            )
        )
        if isinstance(optimizer, Optimizer) and not set(embeddings) <= set(optimizer._embeddings):
            raise ConfigError("the optimizer lacks tables of the model, which would never learn.")
        self._group = (
            ALONE if embeddings and all(each._alone for each in embeddings) else current_group()
        )
        self._loop: Loop | None = None
        self._starts_warm = False

        def new_optimizer() -> Optimizer:
            if isinstance(optimizer, Optimizer):
                return optimizer
            return Optimizer(optimizer or torch.optim.Adam(model.parameters()), embeddings)

        self._profile: Callable[[int], dict[str, Any]] | None = None
        self._learner = self._learner_type(
            model,
            embeddings,
            as_labels(labels),
            self._group,
            next((parameter.device for parameter in model.parameters()), torch.device("cpu")),
            _arguments.optional(_arguments.text, "weight", weight),
            _arguments.optional(_arguments.text, "group", group),
            accumulation,
            schedule,
            new_optimizer,
            averages=_arguments.flag("average", average),
        )

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that steps the dense model and the embedding tables."""
        return self._learner.optimizer

    def fit(
        self,
        dataset: Dataset,
        epochs: int = 1,
        *,
        validation: Dataset | None = None,
        validate_every: int | None = None,
        monitor: str = "loss",
        patience: int | None = None,
        min_gain: float = 0.0,
        recount: bool = True,
        restore_best: bool = True,
        callbacks: Iterable[Callback] = (),
        output: StrPath | RunFolder | None = None,
        checkpoints: Checkpoints = _DEFAULT_CHECKPOINTS,
        resume: bool = False,
        verbose: bool = True,
    ) -> list[dict[str, Any]]:
        """Trains, and returns the history: a record for each validation and each epoch's end.

        On SIGTERM or Ctrl-C it saves a checkpoint, and raises ``hr.Interrupted``.

        Args:
            dataset: The training data.
            epochs: The number of passes over it.
            validation: The validation data. It must share no file or table with ``dataset``, unless
                the two have different filters.
            validate_every: Validates every this many steps, as well as at the end of each epoch.
            monitor: The validation figure that chooses the best weights: "loss", a metric of the
                first label such as "auc", or "LABEL/METRIC".
            patience: Stops early after this many validations without a new best. One whose
                monitored figure is undefined does not count.
            min_gain: The relative improvement that a new best needs to reset the patience.
            recount: Whether the counts towards a table's ``admit_after`` restart in each epoch.
            restore_best: Whether to end with the best weights, embedding tables included.
            callbacks: Hooks to run after each step and each record.
            output: A new folder or URI for checkpoints, the final model, logs and a report.
            checkpoints: When to save checkpoints in ``output``, and which to keep.
            resume: Whether to continue from the newest checkpoint in ``output``, if there is one. A
                job that its launcher has restarted always does.
            verbose: Whether to print the progress.
        """
        learner, group, listed = (
            self._learner,
            self._group,
            _arguments.listed("callbacks", callbacks),
        )
        for name, value in (
            ("epochs", epochs),
            ("validate_every", validate_every),
            ("patience", patience),
        ):
            at_least(1, name, value)
        if not all(isinstance(callback, Callback) for callback in listed) or not isinstance(
            checkpoints, Checkpoints
        ):
            raise ConfigError(
                "callbacks must be headrace.torch.Callback objects, and checkpoints an "
                "hr.Checkpoints."
            )
        if validation is None and (validate_every or patience):
            raise ConfigError("validate_every and patience need validation data.")
        if validation is dataset:
            raise ConfigError("validation needs a Dataset of its own, with other rows.")
        if resume and output is None:
            raise ConfigError("resume needs the output to continue from.")
        settings = {
            "epochs": epochs,
            "validate_every": validate_every,
            "monitor": monitor,
            "patience": patience,
            "min_gain": min_gain,
            "recount": recount,
            "restore_best": restore_best,
        }
        group.require_same(
            "how they train",
            settings
            | {
                "accumulation": learner.accumulation,
                "labels": repr(learner.labels),
                "checkpoints": repr(checkpoints),
                "validation": validation is not None,
                "output": output is not None,
            },
        )
        for each in (dataset,) if validation is None else (dataset, validation):
            self._require_shared(each)
            if len(each) == 0:
                raise DataError(
                    f"the {'training' if each is dataset else 'validation'} data has no rows."
                )
        # `headrace train`, which gives a RunFolder, has checked its sources already.
        if validation is not None and not isinstance(output, RunFolder):
            group.jointly(
                "checking the validation data", lambda: require_held_out(dataset, validation)
            )

        def on_step(step: int, loss: float) -> None:
            for callback in listed:
                callback.on_step(self, step, loss)

        def on_record(record: dict[str, Any]) -> None:
            for callback in listed:
                callback.on_record(self, record)

        chosen = learner.monitor(monitor)
        kept = checkpoints if output is not None else Checkpoints(keep_last=1, every_seconds=None)
        plan = Plan(
            dataset,
            epochs,
            learner.accumulation,
            validation,
            validate_every,
            chosen,
            patience,
            _arguments.number("min_gain", min_gain),
            _arguments.flag("recount", recount),
            restore_best,
            kept,
            output is not None,
            verbose,
            on_step if listed else None,
            on_record,
            self._starts_warm,
            self._profile,
        )
        with contextlib.ExitStack() as stack:
            run = self._open_run(stack, output, resume=group.was_restarted() or resume)
            if verbose and group.rank == 0 and group.size > 1:
                print(
                    *(printable(str(each.plan())) for each in learner.embeddings),
                    sep="\n",
                    flush=True,
                )
            stack.enter_context(_flushing_denormals())
            learner.optimizer.zero_grad()
            learner.model.train()
            self._loop = Loop(learner, plan, run, group)
            stack.callback(setattr, self, "_loop", None)
            stack.callback(learner.average.finish)
            self._starts_warm = False
            return self._loop.run()

    def stop(self) -> None:
        """Ends training on all workers after this step. Call it from a callback on any worker."""
        self._running().wants_stop = True

    def request_checkpoint(self) -> None:
        """Saves a checkpoint after this step. Call it from a callback on any worker."""
        self._running().wants_checkpoint = True

    def evaluate(self, dataset: Dataset) -> dict[str, Any]:
        """Returns ``rows``, ``loss`` and the labels' ``metrics`` on all of ``dataset``."""
        self._require_shared(dataset)
        return self._learner.measure(dataset)[0]

    def predict(self, dataset: Dataset) -> Iterator[dict[str, NDArray[np.float32]]]:
        """Yields this worker's scores for each batch of ``dataset``, by label.

        The scores are probabilities, or values for regression.
        """
        self._require_shared(dataset)
        names = [label.column for label in self._learner.labels]
        return (
            dict(zip(names, scores.T, strict=True)) for _, scores in self._learner.scores(dataset)
        )

    def export(
        self,
        folder: StrPath,
        dataset: Dataset,
        *,
        tables: str | None = None,
        parent: StrPath | None = None,
    ) -> None:
        """Exports the model for ``hr.Predictor`` and ``headrace serve``.

        A ``ConfigError`` names any part of the model that cannot be traced to ONNX.

        Args:
            folder: A new folder or URI.
            dataset: A dataset with the fields of training. The export stores them, and is checked
                on the first rows.
            tables: The type of the exported rows: "float32", "float16", "bfloat16" or "int8". By
                default, as trained.
            parent: An older export. Only the rows that differ from it are written.
        """
        self._require_shared(dataset)
        with self._learner.average.applied():
            # Training needs none of the packages that this imports.
            from headrace.torch._module_export import export_module

            export_module(self._learner, folder, dataset, tables, parent)

    def load(self, run: StrPath) -> None:
        """Loads the weights of ``run``, a run or a checkpoint. On any error, nothing changes."""
        self._learner.restore(RunFolder(run).model(), training=False)

    def warm_start(self, run: StrPath) -> WarmStart:
        """Loads those weights of ``run`` that match this model's by name and shape.

        From then on, new ids in the loaded tables start at zero. If the next ``fit`` has validation
        data, these weights compete for best. Features in another order are refused. On any error,
        nothing changes.

        Returns:
            A printable report of what was loaded, created and dropped.
        """
        return self._warm_start(RunFolder(run), match_any_model)

    def _warm_start(self, run: RunFolder, matcher: Matcher) -> WarmStart:
        report = self._learner.warm_start(run.model(), matcher)
        self._starts_warm = True
        return report

    def _running(self) -> Loop:
        if self._loop is None:
            raise ConfigError("this is for a callback, during fit().")
        return self._loop

    def _require_shared(self, dataset: Dataset) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"expected an hr.Dataset, not {type(dataset)}.")
        if self._group.size > 1:
            # A table may have moved on between the moments at which the workers opened it.
            snapshots = self._group.on_first("comparing settings", lambda: dataset._snapshots)
            dataset._pin(snapshots if dataset._world_size > 1 else dataset._snapshots)
            files, settings = dataset._identity() if dataset._world_size > 1 else ("", {})
            self._group.require_same(
                "their data",
                {
                    "the fingerprint of the file list": files,
                    **settings,
                    "the number of steps": len(dataset),
                },
            )

    def _open_run(
        self, stack: contextlib.ExitStack, output: StrPath | RunFolder | None, *, resume: bool
    ) -> RunFolder:
        if isinstance(output, RunFolder):
            return output
        if output is None:
            output = self._group.on_first(
                "opening the run",
                lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")),
            )
        run = RunFolder(output)
        stack.enter_context(run.claim(self._group, resume=resume))
        self._group.on_first(
            "opening the run", lambda: None if RUN_FILE in run.storage.names() else run.begin(None)
        )
        return run


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Adam's moments decay into subnormal numbers, which are a hundred times slower."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
