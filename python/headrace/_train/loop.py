"""The policy of a training run: when to validate, save and stop. All workers decide as one."""

from __future__ import annotations

import contextlib
import math
import textwrap
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

from headrace._data.dataset import Dataset
from headrace._distributed.group import Group
from headrace._distributed.signals import deferred_signals
from headrace._embedding.embeddings import Embeddings
from headrace._errors import CheckpointError, ConfigError, Interrupted
from headrace._train.boards import Boards
from headrace._train.checkpoint import Checkpoint
from headrace._train.held_out import is_holdout_of
from headrace._train.options import Checkpoints, Monitor
from headrace._train.progress import progress
from headrace._train.report import render_report
from headrace._train.run_folder import SUMMARY_FILE, RunFolder
from headrace._train.saver import Files, Saver
from headrace._train.scores import defined, describe_validation
from headrace._train.terminal import printable

_CURVE_POINTS = 200
_LIKELY_EPOCHS = 10


class StepResult(NamedTuple):
    """The same on all workers: ``rows`` and ``loss`` are summed over them."""

    rows: int
    loss: float
    skipped: bool
    lr: float


class Learner(Protocol):
    """What a framework does for the loop."""

    embeddings: Sequence[Embeddings]

    def steps(self, dataset: Dataset) -> Generator[Any, None, None]: ...
    def train(self, step: Any, number: int, total: int) -> StepResult: ...
    def measure(
        self, dataset: Dataset, check: Callable[[], None]
    ) -> tuple[dict[str, Any], dict[str, Any]]: ...
    def capture(self) -> Files: ...
    def restore(self, checkpoint: Checkpoint) -> None: ...


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    epochs: int
    accumulation: int
    validation: Dataset | None
    validate_every: int | None
    monitor: Monitor
    patience: int | None
    min_gain: float
    recount: bool
    restore_best: bool
    checkpoints: Checkpoints
    # If false, the run's folder is a temporary one, which only holds the best weights.
    keeps_output: bool
    verbose: bool
    on_step: Callable[[int, float], None] | None
    on_record: Callable[[dict[str, Any]], None]
    # Whether the starting weights were trained before, so that they compete for best.
    starts_warm: bool
    # Gives further keys of the summary, from the rows trained on. All workers call it at the end.
    profile: Callable[[int], dict[str, Any]] | None = None


@dataclass
class Progress:
    """All that a checkpoint holds of the loop."""

    step: int = 0
    rows: int = 0
    skipped_steps: int = 0
    # The step of the last record; -1 while the starting weights wait for theirs.
    recorded_step: int = 0
    # Sums since the last record and since the last point of the curve: loss times rows, and rows.
    since_record: list[float] = field(default_factory=lambda: [0, 0])
    since_point: list[float] = field(default_factory=lambda: [0, 0])
    history: list[dict[str, Any]] = field(default_factory=list)
    curve: list[list[Any]] = field(default_factory=list)
    best_cost: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    stopped_early: bool = False
    # For the plots: of the last validation, and of the best.
    bands: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(
            ("reading", "tables", "dense model", "waiting for peers", "validation", "checkpoints"),
            0.0,
        )
    )


class _Signalled(Exception):
    pass


class Loop:
    """Attributes may be set by callbacks on any worker, and take effect on all."""

    def __init__(self, learner: Learner, plan: Plan, run: RunFolder, group: Group) -> None:
        self.wants_stop = self.wants_checkpoint = False
        validates_start = plan.starts_warm and plan.validation is not None
        self.progress = Progress(recorded_step=-1 if validates_start else 0)
        self._learner, self._plan, self._run, self._group = learner, plan, run, group
        # With patience, training may well end after a few of its epochs.
        likely_epochs = plan.epochs if plan.patience is None else min(plan.epochs, _LIKELY_EPOCHS)
        self._curve_steps = math.ceil(likely_epochs * self._epoch_steps / _CURVE_POINTS)
        self._saver = Saver(run, plan.checkpoints, group, learner.embeddings)
        self._speaks = plan.verbose and group.rank == 0
        self._writes = plan.keeps_output and group.rank == 0
        self._signals: list[int] = []
        self._resumed_from = 0
        self._costs_are_stale = False

    @property
    def _epoch_steps(self) -> int:
        """A resume may move the dataset to a snapshot of another length."""
        return math.ceil(len(self._plan.dataset) / self._plan.accumulation)

    @property
    def _total_steps(self) -> int:
        return self._plan.epochs * self._epoch_steps

    def run(self) -> list[dict[str, Any]]:
        storage = self._run.storage
        with contextlib.ExitStack() as stack:
            self._signals = stack.enter_context(deferred_signals())
            stack.callback(self._saver.close)
            self._resume()
            summary = self._group.on_first("opening the run", self._run.summary)
            if summary and (self._is_over() or self._resumed_from == 0):
                if self._resumed_from == 0:
                    load_position(self._plan.dataset, self._run.model())
                self._learner.restore(self._run.model())
                return list(summary["history"])
            if self._costs_are_stale:
                self._measure_again()
            self._group.on_first("opening the run", lambda: storage.remove(SUMMARY_FILE))
            if self._writes:
                stack.callback(storage.publish, "tensorboard")
            with storage.doing("write", "tensorboard"):
                self._boards = Boards(
                    storage.local / "tensorboard" if self._writes else None, self.progress.step
                )
            stack.callback(self._boards.close)
            try:
                self._train()
            except _Signalled:
                raise self._interrupt() from None
            self._finish()
        return self.progress.history

    def _is_over(self) -> bool:
        return self.progress.stopped_early or self.progress.step >= self._total_steps

    def _resume(self) -> None:
        names = self._group.on_first("opening the run", self._run.checkpoints)
        if not names:
            if self._plan.dataset._start.step > 0:
                raise ConfigError(
                    "the dataset is in mid-epoch. Use fit(resume=True) to continue a run."
                )
            return
        checkpoint = self._group.jointly(
            "resuming", lambda: Checkpoint(self._run.storage, names[-1])
        )
        state = checkpoint.state
        if state["accumulation"] != self._plan.accumulation:
            raise CheckpointError(
                f"{checkpoint.where} was trained with accumulation={state['accumulation']}. Resume "
                "with the same."
            )
        before = self._plan.dataset.state_dict()
        load_position(self._plan.dataset, checkpoint)
        try:
            self._learner.restore(checkpoint)
        except CheckpointError:
            self._plan.dataset.load_state_dict(before)
            raise
        self.progress = Progress(**state["progress"])
        self._resumed_from = self.progress.step
        if regains_patience(state, self._plan.patience):
            self.progress.stopped_early = False
        self._costs_are_stale = self._group.on_first(
            "resuming", lambda: state.get("yardstick") != self._yardstick()
        )
        self._saver.restored([each for each in state["saved"] if each["name"] in names])
        self._say(f"Resuming from step {self.progress.step:,} of {self._total_steps:,}")

    def _yardstick(self) -> list[str]:
        """What costs are measured with. Only those of one yardstick can be compared."""
        data = self._plan.validation
        if data is None:
            return []
        return [data._identity()[0], repr(data._settings["filters"]), self._plan.monitor.name]

    def _measure_again(self) -> None:
        """Lets the kept checkpoints compete for best by this job's yardstick."""
        now, plan, saved = self.progress, self._plan, self._saver.saved
        rivals = [each for each in saved if each["cost"] is not None]
        earlier, now.best_cost, now.best_step = now.best_cost, None, None
        now.bands.pop("best", None)
        for each in rivals:
            each["cost"] = None
            if plan.validation is None:
                continue
            self._learner.restore(Checkpoint(self._run.storage, each["name"]))
            with self._timing("validation"):
                figures, bands = self._learner.measure(plan.validation, lambda: None)
            each["cost"] = cost = plan.monitor.cost(figures)
            if cost is not None and (now.best_cost is None or cost < now.best_cost):
                now.best_cost, now.best_step, now.bands["best"] = cost, each["step"], bands
        if rivals and plan.validation is not None:
            self._learner.restore(Checkpoint(self._run.storage, saved[-1]["name"]))
            self._saver.restored(saved)
            self._say("Validated the kept checkpoints again, to compare them with what follows")
        # A checkpoint of version 1 does not name its yardstick, which may well be the same.
        if earlier is None or now.best_cost is None or not math.isclose(earlier, now.best_cost):
            now.validations_since_best = 0

    def _train(self) -> None:
        now, plan = self.progress, self._plan
        if self._is_record_due():
            self._after_step(must_save=True)
        while not self._is_over():
            epoch, done = divmod(now.step, self._epoch_steps)
            if plan.recount and epoch > 0 and done == 0:
                for embeddings in self._learner.embeddings:
                    embeddings.clear_candidates()
            step_rows = plan.accumulation * plan.dataset._settings["batch_size"]
            with (
                progress(
                    f"Epoch {epoch + 1}/{plan.epochs}",
                    plan.dataset.num_rows,
                    done_before=done * step_rows,
                    shown=self._speaks,
                ) as report,
                self._steps() as steps,
            ):
                for number in range(done + 1, self._epoch_steps + 1):
                    wishes = self._take_step(steps)
                    report(min(number * step_rows, plan.dataset.num_rows), _mean(now.since_record))
                    self._after_step(wishes)
                    if now.stopped_early:
                        break

    @contextlib.contextmanager
    def _steps(self) -> Iterator[Iterator[Any]]:
        steps = self._learner.steps(self._plan.dataset)
        yield steps
        steps.close()

    def _take_step(self, steps: Iterator[Any]) -> Sequence[bool] | None:
        """Returns the wishes of all workers as the step began, unless callbacks may add to them."""
        now, on_step = self.progress, self._plan.on_step
        with self._timing("reading"):
            step = next(steps)
        tables_before, peers_before = self._table_seconds(), self._group.seconds
        own = [on_step is not None, *self._wishes()]
        with self._timing("dense model"), self._group.carrying("the wishes", own) as carried:
            result = self._learner.train(step, now.step, self._total_steps)
            has_callbacks, *wishes = (carried.result() > 0).tolist()
        rows, loss = result.rows, result.loss
        for name, seconds in (
            ("tables", self._table_seconds() - tables_before),
            ("waiting for peers", self._group.seconds - peers_before),
        ):
            now.seconds[name] += seconds
            now.seconds["dense model"] -= seconds
        now.step += 1
        now.rows += rows
        now.skipped_steps += result.skipped
        if math.isfinite(loss):
            for sums in (now.since_record, now.since_point):
                sums[0] += loss * rows
                sums[1] += rows
        if now.step % self._curve_steps == 0:
            now.curve.append([now.step, _mean(now.since_point)])
            self._boards.write(now.step, {"train/loss": now.curve[-1][1], "train/lr": result.lr})
            now.since_point = [0, 0]
        if on_step is not None:
            on_step(now.step, loss)
        return None if has_callbacks or self._group.size == 1 else wishes

    def _is_record_due(self) -> bool:
        now, every = self.progress, self._plan.validate_every
        ends_something = (
            now.stopped_early
            or now.step % self._epoch_steps == 0
            or (every is not None and now.step % every == 0)
        )
        return now.step > now.recorded_step and ends_something

    def _after_step(self, wishes: Sequence[bool] | None = None, *, must_save: bool = False) -> None:
        now, every, cost = self.progress, self._plan.checkpoints.every, None
        signalled, requested = self._decide(wishes)
        if self._is_record_due() and not signalled:
            cost = self._record()
            signalled, also_requested = self._decide()
            requested |= also_requested or now.step % self._epoch_steps == 0 or now.stopped_early
        requested |= must_save or (every is not None and now.step % every == 0)
        is_best = self._saver.ranks_among_best(cost) and (
            self._plan.keeps_output or self._plan.restore_best
        )
        if is_best or (requested and self._plan.keeps_output):
            self._save(cost)
        if signalled and (self._is_record_due() or not self._is_over()):
            raise _Signalled

    def _wishes(self) -> list[bool]:
        return [
            bool(self._signals),
            self.wants_checkpoint or self._saver.is_overdue(),
            self.wants_stop,
            self._saver.has_failed(),
        ]

    def _decide(self, wishes: Sequence[bool] | None = None) -> tuple[bool, bool]:
        """Whether any worker got a signal, and whether any wants a checkpoint."""
        if wishes is None:
            before = self._group.seconds
            wishes = list((self._group.sum("deciding to go on", self._wishes()) > 0).tolist())
            self.progress.seconds["waiting for peers"] += self._group.seconds - before
        signalled, requested, stop, failed = wishes
        if requested:
            self.wants_checkpoint = False
        self.progress.stopped_early |= stop
        if failed:
            self._saver.wait()
        return signalled, requested

    def _check_signals(self) -> None:
        if self._group.sum("validating", [bool(self._signals)])[0]:
            raise _Signalled

    def _record(self) -> float | None:
        """Validates, adds to the history, and returns the monitored cost."""
        now, plan, cost = self.progress, self._plan, None
        epoch = math.ceil(now.step / self._epoch_steps)
        record: dict[str, Any] = {
            "epoch": epoch,
            "step": now.step,
            "rows": now.rows,
            "loss": _mean(now.since_record),
            "skipped_steps": now.skipped_steps,
        }
        if plan.validation is not None:
            with self._timing("validation"):
                record["validation"], now.bands["last"] = validation, _ = self._learner.measure(
                    plan.validation, self._check_signals
                )
            figures = {
                f"{label}/{name}": value
                for label, values in validation["metrics"].items()
                for name, value in values.items()
            }
            self._boards.write(
                now.step,
                {
                    f"validation/{name}": value
                    for name, value in {"loss": validation["loss"], **figures}.items()
                },
            )
            cost = plan.monitor.cost(validation)
            if cost is not None:
                now.validations_since_best += 1
            if cost is not None and (now.best_cost is None or cost < now.best_cost):
                if now.best_cost is None or now.best_cost - cost > plan.min_gain * abs(cost):
                    now.validations_since_best = 0
                now.best_cost, now.best_step = cost, now.step
                now.bands["best"] = now.bands["last"]
            now.stopped_early |= (
                plan.patience is not None
                and now.validations_since_best >= plan.patience
                and now.step < self._total_steps
            )
        now.history.append(record)
        now.recorded_step, now.since_record = now.step, [0, 0]
        if self._writes:
            self._run.write_json("history.json", now.history)
        self._say_record(record)
        plan.on_record(record)
        return cost

    def _state(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "data": self._plan.dataset.state_dict(),
            "accumulation": self._plan.accumulation,
            "patience": self._plan.patience,
            "yardstick": self._yardstick(),
        }

    def _save(self, cost: float | None) -> None:
        with self._timing("checkpoints"):
            self._saver.save(self.progress.step, cost, self._learner.capture(), self._state())

    def _interrupt(self) -> Interrupted:
        step = self.progress.step
        if not self._plan.keeps_output:
            return Interrupted(f"interrupted after step {step:,}.")
        if not self._saver.saved or self._saver.saved[-1]["step"] < step:
            self._save(None)
        self._saver.wait()
        return Interrupted(
            f"interrupted after step {step:,}, which is saved in {self._run.name}. Continue with "
            "--resume."
        )

    def _finish(self) -> None:
        now, plan, saver = self.progress, self._plan, self._saver
        with self._timing("checkpoints"):
            saver.wait()
            best = saver.best() if plan.restore_best else None
            if best is not None and best["step"] != now.step:
                self._learner.restore(Checkpoint(self._run.storage, best["name"]))
                self._say(
                    f"Restored the best weights by validation {plan.monitor.name}, of step "
                    f"{best['step']:,}"
                )
            if not plan.keeps_output:
                return
            source = best or saver.saved[-1]
            saver.write_model(source, self._learner.capture(), self._state())
        held_out_rows = 0
        if plan.validation is not None and is_holdout_of(plan.dataset, plan.validation):
            held_out_rows = plan.validation.num_rows
        summary = {
            "workers": self._group.size,
            "resumed_from_step": self._resumed_from,
            "epochs": math.ceil(now.step / self._epoch_steps),
            "steps": now.step,
            "rows": plan.dataset.num_rows + held_out_rows,
            "held_out_rows": held_out_rows,
            "rows_trained": now.rows,
            "skipped_steps": now.skipped_steps,
            "stopped_early": now.stopped_early,
            "best_step": now.best_step,
            "model_step": source["step"],
            "seconds": now.seconds,
            "history": now.history,
            "tables": {
                name: stats
                for each in self._learner.embeddings
                for name, stats in each.stats().items()
            },
        }

        if plan.profile is not None:
            summary |= plan.profile(now.rows)

        def write() -> None:
            report = render_report(
                self._run.name, summary, now.curve, now.bands.get("best" if best else "last", {})
            )
            self._run.write_json("history.json", now.history)
            self._run.storage.write("report.html", report.encode(errors="replace"))
            self._run.write_json(SUMMARY_FILE, summary)

        self._group.on_first("finishing", write)

    def _table_seconds(self) -> float:
        return sum(each._seconds for each in self._learner.embeddings)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.progress.seconds[name] += time.perf_counter() - start

    def _say(self, line: str) -> None:
        if self._speaks:
            print(printable(line), flush=True)

    def _say_record(self, record: Mapping[str, Any]) -> None:
        now = self.progress
        busy = sum(seconds for name, seconds in now.seconds.items() if name != "validation")
        loss = "undefined" if record["loss"] is None else f"{record['loss']:.4f}"
        skipped = (
            f", {now.skipped_steps:,} steps skipped as not finite" if now.skipped_steps else ""
        )
        if now.step == 0:
            self._say("Before training:")
        else:
            self._say(
                f"Epoch {record['epoch']}/{self._plan.epochs}, step {now.step:,}: loss {loss}, "
                f"{now.rows / busy:,.0f} rows/s{skipped}"
            )
        if "validation" in record:
            self._say(textwrap.indent(describe_validation(record["validation"]), "  "))


def load_position(dataset: Dataset, checkpoint: Checkpoint) -> None:
    """Refuses any data but that which the checkpoint was trained on."""
    try:
        dataset.load_state_dict(checkpoint.state["data"])
    except CheckpointError as error:
        raise CheckpointError(
            f"{checkpoint.where}: {error} To learn from other data, use --warm-start and a new "
            "--output."
        ) from None


def regains_patience(state: Mapping[str, Any], patience: int | None) -> bool:
    """Whether the state's patience has run out, and this one has not."""
    waited, before = state["progress"]["validations_since_best"], state.get("patience")
    return before is not None and waited >= before and (patience is None or waited < patience)


def _mean(sums: Sequence[float]) -> float | None:
    return defined(sums[0] / sums[1]) if sums[1] else None
