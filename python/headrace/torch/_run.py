"""A whole training run from one configuration, as ``headrace train`` does it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from headrace._data.dataset import Dataset
from headrace._distributed.group import current_group
from headrace._distributed.place import rank
from headrace._errors import ConfigError
from headrace._evaluation.run_profile import origin_of, profile_run
from headrace._recipe.catalogue import Catalogue
from headrace._recipe.config import Config
from headrace._recipe.config_file import for_storing, to_yaml
from headrace._recipe.describe import describe
from headrace._recipe.encoder import Encoder
from headrace._recipe.infer import complete
from headrace._recipe.infer_retrieval import complete_retrieval, with_task_checked
from headrace._recipe.inherit import inherited, without_stale_settings
from headrace._recipe.joint_index import index_jointly
from headrace._recipe.resume import continued, leaves
from headrace._recipe.saved_snapshots import at_saved_snapshots
from headrace._recipe.sides import both_sides
from headrace._recipe.stopping import describe_stopping, min_gain_of
from headrace._train.checkpoint import Checkpoint
from headrace._train.held_out import require_held_out_from
from headrace._train.loop import load_position, regains_patience
from headrace._train.options import Checkpoints
from headrace._train.report import describe_leaks
from headrace._train.run_folder import RunFolder
from headrace.torch._footprint import footprint_of, require_room
from headrace.torch._recommender import (
    MODELS,
    Recommender,
    default_arguments,
    find_device,
    model_class,
    read_config,
    shape_of,
    wants_of,
    with_defaults,
)
from headrace.torch._retrieval_learner import RetrievalTrainer
from headrace.torch._retriever import Retriever
from headrace.torch._scorer import scorer_of
from headrace.torch._trainer import Trainer


def run_training(asked: Config, *, resume: bool = False) -> dict[str, Any]:
    """Trains, or with ``resume`` continues the run in the output. Returns the run's summary."""
    group, run = current_group(), RunFolder(asked.output or "")
    with run.claim(group, resume=resume):
        summary, checkpoints = group.on_first(
            "opening the run", lambda: (run.summary(), run.checkpoints())
        )
        parent = earlier = None
        if checkpoints or summary:
            begun = read_config(run)
            config = continued(begun, asked, default_arguments(begun.model.name))
        else:
            if asked.warm_start:
                parent = RunFolder(asked.warm_start)
                earlier = read_config(parent)
            config = _completed(asked, earlier)
        encoder = Encoder(config, wants_of(model_class(config.model.name)))
        if summary and (not checkpoints or _is_over(run, checkpoints[-1], summary, config)):
            # The stored data may be gone by now, which a finished run does not mind.
            if asked.data:
                config = at_saved_snapshots(config, run.model().state["data"])
                load_position(_open_training_data(encoder, config), run.model())
            _say(f"{run.name} has already finished.")
            return dict(summary)
        stored = for_storing(config)
        if checkpoints:
            saved = group.on_first(
                "opening the run", lambda: Checkpoint(run.storage, checkpoints[-1]).state["data"]
            )
            config = at_saved_snapshots(config, saved)
        group.require_same(
            "their configuration",
            dict(leaves(stored.stored(), skipped=("data", "validation", "device"))),
        )

        # Tables on "cuda" then go to the model's GPU.
        device, settings = find_device(config.device), config.training
        shape = shape_of(config, encoder)
        footprint = footprint_of(config, shape, MODELS.get(config.model.name))
        index_jointly(config, [*config.data, *config.validation], group)
        validation = None
        if config.validation:
            validation = held_out = encoder.open(
                config.validation, footprint.validation_batch(settings.batch_size or 1)
            )
            group.on_first(
                "checking the validation data", lambda: require_held_out_from(config.data, held_out)
            )
        elif period := _holdout_of(config):
            validation = encoder.open(
                config.data,
                footprint.validation_batch(settings.batch_size or 1),
                holdout=period,
                held_out=True,
            )
        dataset = _open_training_data(encoder, config)
        rows = math.ceil(min(settings.batch_size or 1, dataset.num_rows) / group.size)
        group.jointly(
            "checking the memory", lambda: require_room(config, shape, footprint, rows, device)
        )
        model, trainer = _new_model(config, run if checkpoints else None, parent)
        _say(
            f"Training {config.model.name} on {dataset.num_rows:,} rows, {settings.batch_size:,} "
            "at a time"
        )
        if stopping := describe_stopping(config):
            _say(stopping)
        dataset = model.encoder.shuffled_as_chosen(dataset, group)
        if parent and earlier:
            report = trainer._warm_start(parent, model.matcher(earlier))
            _say(f"Starting from {stored.warm_start}:\n{report}")
        group.on_first("opening the run", lambda: run.begin(stored.stored()))
        if not checkpoints:
            group.on_first(
                "opening the run",
                lambda: run.storage.write("config.yaml", to_yaml(stored).encode()),
            )
        if isinstance(model, Retriever) and not checkpoints:
            group.on_first("opening the run", lambda: model.catalogue.save(run))
        # Each worker drops out units of its own.
        torch.manual_seed(settings.seed + 1 + group.rank)
        if isinstance(model, Retriever):
            trainer._profile = lambda _: origin_of(config) | {"items": len(model.catalogue)}
        else:
            trainer._profile = partial(profile_run, scorer_of(model, trainer), validation, group)
        trainer.fit(
            dataset,
            settings.epoch_limit,
            validation=validation,
            **settings.model_dump(include={"validate_every", "monitor", "recount", "restore_best"}),
            patience=settings.patience_limit,
            min_gain=min_gain_of(config),
            output=run,
            checkpoints=Checkpoints(**config.checkpoints.model_dump()),
            resume=True,
        )
        summary = group.on_first("finishing", run.summary)
        for line in describe_leaks(summary):
            _say(line)
        _say(f"Saved to {run.name}, with config.yaml and report.html")
        return dict(summary)


def _new_model(
    config: Config, resumed: RunFolder | None, parent: RunFolder | None
) -> tuple[Recommender, Trainer]:
    if config.target is None:
        ranker = Recommender(config)
        return ranker, ranker.trainer(config.device, training=True)
    model = Retriever(config)
    model.catalogue = current_group().jointly(
        "listing the items",
        lambda: Catalogue.open(config, resumed) if resumed else Catalogue.gather(config, parent),
    )
    _say(f"Choosing among {len(model.catalogue):,} items")
    return model, model.trainer(config.device, training=True, kind=RetrievalTrainer)


def _open_training_data(encoder: Encoder, config: Config) -> Dataset:
    settings = config.training
    options: dict[str, Any] = {"shuffle": settings.shuffle, "seed": settings.seed}
    return encoder.open(
        config.data, settings.batch_size or 1, holdout=_holdout_of(config), **options
    )


def _holdout_of(config: Config) -> int | None:
    return config.training.stopping.holdout if config.training.stopping else None


def _is_over(run: RunFolder, newest: str, summary: dict[str, Any], config: Config) -> bool:
    """Whether a run that has finished stays so under this configuration."""
    if not summary["stopped_early"]:
        return bool(summary["epochs"] >= config.training.epoch_limit)
    state, patience = Checkpoint(run.storage, newest).state, config.training.patience_limit
    if "patience" not in state and patience != read_config(run).training.patience_limit:
        raise ConfigError(
            f"{run.name} stopped early, and its version cannot go on with another "
            "training.patience. Use --warm-start and a new --output."
        )
    return not regains_patience(state, patience)


def _completed(asked: Config, earlier: Config | None) -> Config:
    """A new run's configuration. What was not asked for is inherited, or inferred from the data."""
    config = with_task_checked(asked if earlier is None else inherited(asked, earlier))
    for flag, given in (
        ("--data", config.data),
        ("--label or --target", config.labels or config.target),
    ):
        if not given:
            raise ConfigError(f"{flag} is needed, as a flag or in the YAML.")
    config, unused = (complete if config.target is None else complete_retrieval)(
        config.model_copy(update={"model": with_defaults(config.model)}), earlier
    )
    _say(describe(config, unused))
    if earlier is None:
        return config
    wants = wants_of(model_class(config.model.name))
    old, new = (Encoder(both_sides(each), wants).vectors for each in (earlier, config))
    config = without_stale_settings(config, asked, {feature.table for feature in new.values()})
    if config.model.name == "deepfm" and not new.items() <= old.items():
        # Without gates, a new vector would take part in the factorisation machine at once.
        model = config.model.model_copy(update={"options": {"gated": True} | config.model.options})
        config = config.model_copy(update={"model": model})
    return config


def _say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)
