"""The model behind the command line: a configuration's inputs, tables and dense model together."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from headrace import _core
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import read_manifest
from headrace._errors import CheckpointError, ConfigError
from headrace._recipe.config import Config, ModelConfig
from headrace._recipe.encoder import NUMBERS, Encoder, Wants, role_name
from headrace._recipe.migrate import stored_config
from headrace._train.options import Schedule
from headrace._train.run_folder import RunFolder
from headrace._train.warm_start import TableTransfer, WarmStart
from headrace.torch import models
from headrace.torch._batches import TensorBatch
from headrace.torch._compiler import eager_optimizer
from headrace.torch._embedding import Embedding
from headrace.torch._fused import split_columns
from headrace.torch._learner import read_dense
from headrace.torch._matching import ByFeature, Matcher, State, input_orders, match_by_name
from headrace.torch._optimizer import Optimizer
from headrace.torch._trainer import Trainer
from headrace.torch._transfer import require_device
from headrace.torch.models._sasrec import SASRec
from headrace.torch.models._slots import BuiltInModel
from headrace.torch.models._towers import TwoTower

MODELS: dict[str, type[BuiltInModel]] = {
    "wide_deep": models.WideDeep,
    "deepfm": models.DeepFM,
    "dlrm": models.DLRM,
    "dcn_v2": models.DCNv2,
    "din": models.DIN,
    "mmoe": models.MMoE,
    "two_tower": TwoTower,
    "sasrec": SASRec,
}
_Model = TypeVar("_Model", bound="Recommender")
_OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


def model_class(name: str) -> type[nn.Module]:
    """One of ours, or ``MODULE:CLASS`` from Python's path or the working folder, not a run."""
    if name in MODELS:
        return MODELS[name]
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module:
        raise ConfigError(
            f'there is no model "{name}". {_core.suggest(name, list(MODELS))} Name your own as '
            "MODULE:CLASS."
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(
            importlib.import_module(module.removesuffix(".py").replace("/", ".")), attribute, None
        )
    except (ModuleNotFoundError, TypeError) as error:
        raise ConfigError(
            f'cannot import the model "{name}": {error}. Run from its folder, or add that to '
            "PYTHONPATH."
        ) from None
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        raise ConfigError(f'the module "{module}" has no nn.Module class "{attribute}".')
    return found


def with_defaults(model: ModelConfig) -> ModelConfig:
    """Checks the arguments, and spells out those of our models that were left to their defaults."""
    signature = inspect.signature(model_class(model.name))
    try:
        bound = signature.bind(None, **model.arguments())
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "nothing but a shape"
        raise ConfigError(f"model {model.name}: {error}. It takes {known}.") from None
    if model.name not in MODELS:
        return model
    # The gain follows the number of rows, which is not known yet.
    filled = ModelConfig.model_fields.keys() - {"product_gain"}
    arguments = default_arguments(model.name) | bound.kwargs
    keys = {key: value for key, value in arguments.items() if key in filled}
    return ModelConfig.model_validate(model.model_dump() | keys)


def default_arguments(name: str) -> dict[str, Any]:
    """What a model's arguments are if the configuration leaves them null."""
    parameters = inspect.signature(model_class(name)).parameters
    defaults = {key: each.default for key, each in parameters.items()}
    return (
        defaults | {"layer_norm": True} if name in MODELS and "layer_norm" in defaults else defaults
    )


def wants_of(kind: type[nn.Module]) -> Wants:
    return Wants(getattr(kind, "wants_wide", False), getattr(kind, "wants_sequences", False))


def shape_of(config: Config, encoder: Encoder) -> models.Shape:
    numbers = tuple(encoder.numbers)
    return models.Shape(
        numbers=len(numbers),
        vectors=len(encoder.vectors),
        dim=config.model.dim,
        outputs=len(config.labels) or config.model.dim,
        wide=len(encoder.wide),
        histories=tuple(
            models.History(each.max_length or 1, encoder.target_of(name))
            for name, each in encoder.sequences.items()
        ),
        number_names=numbers,
        vector_names=tuple(encoder.vectors),
        wide_names=tuple(encoder.wide),
        history_names=tuple(encoder.sequences),
        label_names=tuple(config.labels),
    )


class Recommender(nn.Module):
    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        super().__init__()
        self.config, kind = config, model_class(config.model.name)
        self.wants = wants_of(kind)
        self.encoder = encoder = Encoder(config, self.wants)
        self.embeddings = encoder.new_embeddings() if embeddings is None else embeddings
        self.lookup = Embedding(self.embeddings, tables_in_state_dict=False)
        self.shape = shape_of(config, encoder)
        torch.manual_seed(config.training.seed)
        # What turns true logits into those of the training rows, whose negatives were sampled.
        self._sampling_offsets: Tensor | None = None
        self.dense = self._new_dense()

    def _new_dense(self) -> nn.Module:
        return model_class(self.config.model.name)(self.shape, **self.config.model.arguments())

    @classmethod
    def open(cls: type[_Model], run: RunFolder) -> _Model:
        """Without optimizer state. The tables stay in their files, unless they are a delta."""
        checkpoint, config = run.model(), read_config(run)
        tables = checkpoint.tables()
        model = cls(
            config,
            Embeddings.open(tables) if read_manifest(tables).parent is None else _replayed(tables),
        )
        model.load_state_dict(read_dense(checkpoint, model.state_dict()))
        return model

    def forward(self, batch: TensorBatch) -> Tensor:
        found, names = self.lookup(batch), self.encoder.sequences
        outputs = self.run_dense(
            batch[NUMBERS],
            found.packed,
            [found[name] for name in names],
            [found.lengths(name) for name in names],
        )
        if self._sampling_offsets is None:
            return outputs
        return outputs.reshape(-1, len(self.config.labels)) + self._sampling_offsets

    def run_dense(
        self,
        numbers: Tensor,
        packed: Tensor,
        histories: Sequence[Tensor],
        lengths: Sequence[Tensor],
    ) -> Tensor:
        shape = self.shape
        vectors, wide = (
            split_columns(packed, [shape.vectors * shape.dim, shape.wide])
            if shape.wide
            else (packed, None)
        )
        inputs = models.Inputs(numbers, vectors, wide, histories, lengths)
        with self.autocast():
            outputs: Tensor = self.dense(inputs)
        return outputs

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Only in training, so that scores are the same on any machine and in an export."""
        if not self.training or self.config.training.precision != "bfloat16":
            return contextlib.nullcontext()
        return torch.autocast(self.lookup._anchor.device.type, torch.bfloat16)

    def matcher(self, earlier: Config) -> Matcher:
        """For a warm start from a run of that configuration."""

        def match(
            old: State, new: State, tables: Sequence[TableTransfer], report: WarmStart
        ) -> State:
            # All weights are the dense model's.
            old, new = (
                {name.removeprefix("dense."): value for name, value in state.items()}
                for state in (old, new)
            )
            kind = MODELS.get(earlier.model.name)
            shape = shape_of(earlier, Encoder(earlier, wants_of(kind) if kind else self.wants))
            if kind and self.config.model.name in MODELS:
                assert isinstance(self.dense, BuiltInModel)
                parent = kind(shape, **earlier.model.arguments())
                state = ByFeature(parent, self.dense, tables[0]).match(old, new, report)
            else:
                state = match_by_name(old, new, input_orders(shape, self.shape), report)
            return {f"dense.{name}": value for name, value in state.items()}

        return match

    def trainer(self, device: str, *, training: bool, kind: type[Trainer] = Trainer) -> Trainer:
        config, settings, optimizer = self.config, self.config.training, None
        self.to(find_device(device))
        if training and settings.precision == "bfloat16" and not has_bfloat16(find_device(device)):
            raise ConfigError(
                f'the device "{device}" has no bfloat16 arithmetic, and emulating it would be '
                "slower than float32. Set training.precision to float32."
            )
        if training and settings.negative_rate < 1:
            is_binary = [label.task == "binary" for label in config.labels.values()]
            offset = -math.log(settings.negative_rate)
            self._sampling_offsets = torch.tensor(is_binary, device=find_device(device)) * offset
        if training:
            parameters = list(self.dense.parameters())
            extra: dict[str, Any] = (
                {"initial_accumulator_value": 0.1}
                if settings.optimizer == "adagrad"
                else {"fused": True}
            )
            dense = (
                eager_optimizer(_OPTIMIZERS[settings.optimizer])(
                    parameters, settings.lr, weight_decay=settings.weight_decay, **extra
                )
                if parameters
                else None
            )
            optimizer = Optimizer(
                dense,
                self.embeddings,
                settings.global_clipnorm,
                clipvalue=settings.clipvalue,
                row_clipnorm=settings.row_clipnorm,
            )
        return kind(
            self,
            config.target or config.settled_labels(),
            optimizer,
            weight=config.weight and role_name(config.weight),
            group=config.group and role_name(config.group),
            accumulation=settings.accumulation,
            schedule=Schedule(settings.warmup_steps, settings.decay),
            average=training and settings.average,
        )


def read_config(run: RunFolder) -> Config:
    stored, version = run.config()
    if stored is None:
        raise CheckpointError(
            f"{run.name} was trained from Python. Build that model, and call Trainer.load()."
        )
    return stored_config(stored, version)


def find_device(name: str) -> torch.device:
    """Plain "cuda" is the GPU of this worker's number on its machine."""
    device = require_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if name == "cuda" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(_core.has_bfloat16())


def _replayed(tables: Any) -> Embeddings:
    manifest = read_manifest(tables)
    frozen = {
        name: replace(table, frozen=True) for name, table in manifest.declared_tables().items()
    }
    embeddings = Embeddings(frozen, manifest.declared_features(), manifest.seed)
    embeddings.load(tables, optimizer_state=False)
    return embeddings
