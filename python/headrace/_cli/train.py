"""``headrace train``: turns the flags and the YAML into one validated configuration."""

from __future__ import annotations

import sys
from argparse import Namespace

from headrace._cli.imports import lasting_objects
from headrace._cli.workers import handed_to_workers
from headrace._distributed.group import current_group
from headrace._errors import ConfigError
from headrace._recipe.config_file import Request
from headrace._storage.outputs import require_apart
from headrace._train.run_folder import RUN_FILE, RunFolder

_FLAGS = {
    "data": ("data",),
    "validation": ("validation",),
    "output": ("output",),
    "target": ("target",),
    "ignore": ("ignore",),
    "preset": ("preset",),
    "warm_start": ("warm_start",),
    "workers": ("workers",),
    "device": ("device",),
    "model": ("model", "name"),
    "epochs": ("training", "epochs"),
    "batch_size": ("training", "batch_size"),
    "seed": ("training", "seed"),
    "checkpoint_every": ("checkpoints", "every"),
}


def train(arguments: Namespace) -> None:
    config = _request_of(arguments).validated()
    if config.output is None:
        raise ConfigError("name a folder for the run with --output.")
    if handed_to_workers(arguments, config.workers):
        return
    resume = current_group().was_restarted() or arguments.resume
    if not (resume and RUN_FILE in RunFolder(config.output).storage.names()):
        require_apart(config.output, [*config.data, *config.validation])
    # Importing PyTorch takes seconds, which neither a mistake nor the launcher should cost.
    with lasting_objects():
        from headrace.torch._run import run_training

    run_training(config, resume=resume)


def _request_of(arguments: Namespace) -> Request:
    request = Request(arguments.config)
    if arguments.config:
        # The user's own model may lie beside it.
        sys.path.append(str(arguments.config.resolve().parent))
    described = request.values.get("model")
    if (
        arguments.model
        and isinstance(described, dict)
        and described.get("name", arguments.model) != arguments.model
    ):
        # The other keys are that model's own.
        request.values["model"] = {key: described[key] for key in described.keys() & {"dim"}}
    for flag, key in _FLAGS.items():
        if (value := getattr(arguments, flag)) not in (None, []):
            request.set(key, value, f"--{flag.replace('_', '-')}")
    if arguments.label:
        request.set_labels(arguments.label)
    for assignment in arguments.set:
        request.assign(assignment)
    return request
