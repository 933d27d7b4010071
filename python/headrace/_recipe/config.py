"""The configuration of ``headrace train``: the keys of its YAML, and the content of ``run.json``.

The docstrings of the sections and their keys are the text of docs/reference/yaml.md.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace._data.csv import Csv, ModelCsv, ScoredCsv
from headrace._data.presets import PRESETS
from headrace._recipe.csv_config import CsvConfig
from headrace._train.labels import Label


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_mapping(value: Any) -> Any:
    """Lets names alone stand for entries with nothing set."""
    if isinstance(value, dict):
        return {name: {} if entry is None else entry for name, entry in value.items()}
    names = _as_list(value)
    if not all(isinstance(name, str | int) for name in names) or len(set(names)) < len(names):
        raise ValueError(
            "expected names, each given once, or a mapping from names to their settings"
        )
    return {name: {} for name in names}


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else {} if value is None else value
    )


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Count = Annotated[int, BeforeValidator(_no_bool), Field(ge=1, lt=2**62)]
Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Widths = Annotated[list[Count], BeforeValidator(_as_list)]
Values = float | str | list[float | str]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


class LabelConfig(Section):
    """A column to predict. See docs/features.md for what is inferred from its values."""

    task: Literal["binary", "regression"] | None = None
    """Binary classification or regression. Inferred if null."""
    weight: NotNegative = 1.0
    """The factor on this label's loss in the sum over all labels."""
    positive: Values | None = None
    """The value or values of the positive class. Inferred if null."""
    negative: Values | None = None
    """The value or values of the negative class. Inferred if null."""
    mean: float | None = None
    """For regression, the prediction is ``mean + scale * output``. If null, the label's mean."""
    scale: Positive | None = None
    """For regression, the factor on the model's output. If null, the label's standard deviation."""
    stored_units: bool = False
    """Reads a duration as its stored count, not as seconds. Set for models of format version 1."""


class FeatureConfig(Section):
    """One input of the model. See docs/features.md for what the model receives of each type.

    A statistic or a property of the data that is null, such as ``mean`` or ``hash``, is inferred. A
    key that belongs to another type of feature is an error.
    """

    type: Literal["number", "id", "history", "cross", "time", "vector"] | None = None
    """How the column becomes an input of the model. Inferred if null."""
    column: str | None = None
    """The column to read, if it differs from the feature's name."""
    default: int | float | str | None = None
    """The value that replaces a missing one. If null, the model learns a vector for "missing"."""
    optional: bool | None = None
    """Whether a file may lack the column. If null, it may when there is a ``default``."""
    verbatim: bool = False
    """Hashes text exactly as written, and takes an integer ``default`` as the id itself. For a
    number, takes a time as its stored count and leaves nulls missing. Set for models of format
    version 1.
    """
    stored_units: bool = False
    """Reads a duration as its stored count, not as seconds. Set for models of format version 1."""
    mean: float | None = None
    """For a number: the mean of its signed log1p, for standardisation."""
    deviation: Positive | None = None
    """For a number: the standard deviation of its signed log1p."""
    boundaries: list[float] | None = None
    """For a number: the borders between its buckets. Inferred as up to 16 quantile buckets."""
    minimum: float | None = None
    """For a number, or an id with ``round``: smaller values are clamped to this."""
    maximum: float | None = None
    """For a number, or an id with ``round``: larger values are clamped to this."""
    hash: bool | None = None
    """For an id or a history: whether every value is hashed as text. Otherwise an integer is its
    own id, and only words are hashed.
    """
    lists: bool | None = None
    """For an id: whether a row holds a list of ids."""
    round: bool = False
    """For an id: accepts any number, clamps it to ``minimum`` and ``maximum``, and rounds it."""
    split: str | None = None
    """For an id or a history: a separator at which text is cut into a list."""
    table: str | None = None
    """For an id, a history or a cross: the name of its embedding table. Features that name the same
    table share its rows. If null, the table of ``target``, or else the feature's own name.
    """
    pooling: Literal["sum", "mean", "sqrtn"] = "mean"
    """How the vectors of a row's ids become one. ``sqrtn`` is their sum over the square root of
    their number.
    """
    max_length: Count | None = None
    """For an id or a history: keeps only this many ids from the end of each list. A history's is
    inferred as at most 50.
    """
    target: str | None = None
    """For a history: the id feature whose earlier values it lists, and whose table it shares."""
    columns: Names = []
    """For a cross: the two or more features or columns to combine."""
    inputs: dict[str, FeatureConfig] = {}
    """For a cross: how each of its columns that is not an id feature is read as an id."""
    parts: Annotated[list[Literal["hour", "weekday"]], Field(min_length=1)] | None = None
    """For a time: which of its parts, in UTC, the model receives."""
    length: Count | None = None
    """For a vector: its number of elements."""
    means: list[float] | None = None
    """For a vector: the mean of each element, for standardisation."""
    deviations: list[Positive] | None = None
    """For a vector: the standard deviation of each element."""

    @property
    def is_cross(self) -> bool:
        return self.type == "cross" or bool(self.columns)

    @property
    def is_optional(self) -> bool:
        """Whether a file may lack its column."""
        return self.default is not None if self.optional is None else self.optional


class TableConfig(Section):
    """The settings of embedding tables. See docs/tables.md.

    The small tables that hold the buckets of numbers and times take only ``optimizer``, ``lr``,
    ``weight_decay``, ``l2``, ``frozen`` and ``device`` from ``table``.
    """

    optimizer: Literal["adam", "adagrad", "row_wise_adagrad", "sgd", "ftrl", "proximal"] = (
        "proximal"
    )
    """The optimizer of the rows."""
    l2: NotNegative | None = None
    """The L2 penalty of ``proximal``; other optimizers ignore it. If null, it is chosen from the
    number ``n`` of training rows: ``0.0015 / (1 + (n / 400,000)²)`` for ``deepfm``, a fifth of that
    for other ranking models, and ``0.1 / n`` for retrieval.
    """
    lr: NotNegative = 2e-3
    """The learning rate of the rows."""
    weight_decay: NotNegative = 0.0
    """Adds this multiple of a row to its gradient, in the steps in which the row has one."""
    admit_after: Count = 5
    """An id gets a row once training has seen it this many times, and reads as zeros until then.
    With ``target`` the default is 1, and the item's tables always use 1.
    """
    ttl_steps: Count | None = None
    """Evicts a row that training has not looked up for this many steps."""
    max_rows: Count | None = None
    """After each step, evicts rows until the table has at most this many."""
    eviction: Literal["lru", "lfu"] = "lru"
    """Which rows ``max_rows`` evicts first: the least recently or the least often used."""
    max_candidates: Count | None = None
    """How many ids without a row are counted towards ``admit_after``; the rarest are forgotten. If
    null, 2^24, or with ``max_rows`` four times that limit and at least 2^20.
    """
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """The type in which rows are stored. Optimizer state stays float32."""
    fixed_rows: Count | None = None
    """Hashes all ids into this many rows, so that ids may collide. If null, each id has its own."""
    frozen: bool = False
    """Whether training leaves the table as it is: it adds, changes and evicts no rows."""
    spill_folder: str | None = None
    """A folder in which the rows are kept as a memory-mapped file, so that they can exceed RAM."""
    replicated: bool | None = None
    """Whether each worker holds the whole table, not a shard. If null, only a frozen table of at
    most 64 MiB, by its ``fixed_rows`` or ``max_rows``, is replicated.
    """
    device: Literal["cpu", "cuda"] = "cpu"
    """Where the table is kept. See docs/gpu.md."""
    device_memory: Count | str | None = None
    """With ``device: cuda``, keeps only the most used rows on the GPU, in this much memory per
    table and worker: bytes, or a size such as ``1GiB``.
    """


class ModelConfig(Section):
    """The dense model, which turns numbers and embedding vectors into predictions.

    Beside ``name``, ``dim`` and ``options``, each key is an argument of some of the built-in
    models. If it is null, it has that model's default. A key that the model does not take is an
    error.
    """

    name: str = "deepfm"
    """A built-in model, or ``MODULE:CLASS`` for your own: see docs/own-models.md. The default is
    ``two_tower`` if ``target`` is set, and ``dlrm`` if ``bottom`` is set.
    """
    dim: Count = 16
    """The length of every embedding vector. With ``target`` the default is 64."""
    hidden: Widths | None = None
    """The widths of the MLP's hidden layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The dropout rate."""
    layer_norm: bool | None = None
    """Whether the MLP applies layer normalisation before each ReLU."""
    product_gain: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """For ``deepfm``: the initial factor on the pairwise products. If null, the number of training
    rows / 10,000, from 1 to 14.
    """
    bottom: Widths | None = None
    """For ``dlrm``: the widths of the hidden layers over the numbers."""
    cross_layers: Count | None = None
    """For ``dcn_v2``: the number of cross layers, at most 4,096."""
    structure: Literal["stacked", "parallel"] | None = None
    """For ``dcn_v2``: whether the MLP follows the cross layers or runs beside them."""
    low_rank: Count | None = None
    """For ``dcn_v2``: the rank of each cross layer's matrix. Full rank if null."""
    attention: Widths | None = None
    """For ``din``: the widths of the attention network's hidden layers."""
    experts: Count | None = None
    """For ``mmoe``: the number of experts, at most 4,096."""
    tower: Widths | None = None
    """For ``mmoe``: the widths of the hidden layers in each label's tower."""
    layers: Count | None = None
    """For ``sasrec``: the number of transformer blocks."""
    heads: Count | None = None
    """For ``sasrec``: the number of attention heads."""
    options: dict[str, Any] = {}
    """Further keyword arguments for the model's class, such as your own class takes."""

    @model_validator(mode="before")
    @classmethod
    def _bottom_means_dlrm(cls, given: Any) -> Any:
        """No other built-in model has one."""
        has_bottom = isinstance(given, dict) and given.get("bottom") is not None
        return {"name": "dlrm", **given} if has_bottom else given

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name", "dim", "options"}, exclude_none=True) | self.options


class Stopping(Section):
    """How a run without ``epochs`` ends. Each new run chooses this anew from its data."""

    max_epochs: Count
    """The most epochs to train."""
    patience: Count | None = None
    """Stops after this many validations in a row without a gain."""
    holdout: Count | None = None
    """One row in this many is held out as validation data."""


class TrainingConfig(Section):
    """The training loop and the dense model's optimizer. See docs/training.md."""

    epochs: Count | None = None
    """The number of passes over the data. With it, no rows are held out. If null, the run chooses a
    rule for stopping, and records it in ``stopping``.
    """
    stopping: Stopping | None = None
    """Written by the run: the rule for stopping that it chose. Set ``epochs`` or ``patience`` to
    decide yourself.
    """
    batch_size: Count | None = None
    """The rows of one batch, over all workers. If null, about 1/256 of the data (1/128 with
    ``target``), from 32 to 4,096. For a ranking model that doubles at 20 million rows and at each
    fourfold of that, up to 65,536 or a quarter of a shuffle block.
    """
    seed: Whole = 0
    """The seed of the initial weights and of the order of the rows."""
    shuffle: bool = True
    """Whether each epoch reads the rows in a new random order."""
    lanes: Annotated[Count, Field(le=4096)] | None = None
    """How many places in the data a shuffled batch draws from. Up to this many workers decode only
    their own rows. If null, 8, and more for large data: see docs/reading.md.
    """
    full_shuffle: bool | None = None
    """Whether all rows are first shuffled through scratch files. If null, a new run turns it on
    when it finds the data sorted by a label.
    """
    memory_limit: int | str = "2GiB"
    """The memory that reading and shuffling may use: bytes, or a size such as ``512MiB``."""
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    """The dense model's optimizer, from ``torch.optim``. Beside ``lr`` and ``weight_decay`` it has
    PyTorch's defaults, except that Adagrad's accumulator starts at 0.1.
    """
    lr: NotNegative = 2e-3
    """The dense model's learning rate. That of the embedding tables is ``table.lr``."""
    weight_decay: NotNegative = 0.0
    """The dense optimizer's weight decay."""
    warmup_steps: Whole = 0
    """All learning rates rise linearly from 0 over this many steps."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How all learning rates fall to 0 between the warm-up and the last step."""
    accumulation: Count = 1
    """The number of batches whose gradients make one optimizer step."""
    global_clipnorm: Positive | None = None
    """Clips the norm of all gradients together, dense and embedding, to this."""
    clipvalue: Positive | None = None
    """Clips each element of a gradient to this magnitude."""
    row_clipnorm: Positive | None = None
    """Clips the norm of each embedding row's gradient to this."""
    validate_every: Count | None = None
    """Validates every this many steps, as well as at the end of each epoch."""
    monitor: str = "loss"
    """The validation figure that chooses the best weights: ``loss``, a metric of the first label
    such as ``auc``, or ``LABEL/METRIC``. With ``target`` the default is ``ndcg@10``.
    """
    patience: Count | None = None
    """Stops after this many validations without a new best."""
    restore_best: bool = True
    """Whether the run ends with the weights of the best validation, not the last ones."""
    average: bool = True
    """Whether the model that is validated and saved is a running average of the dense weights, as
    it is of ``proximal`` rows.
    """
    recount: bool = True
    """Whether the counts towards ``table.admit_after`` restart in each epoch, so that repeating the
    data admits no rare id.
    """
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the negative rows that the data kept, if they were downsampled. The model then
    scores as if it had been trained on all of them.
    """
    negatives: Whole = 1024
    """For a retrieval model: how many items each step samples uniformly as negatives, beside the
    batch's own targets. See docs/retrieval.md.
    """
    precision: Literal["float32", "bfloat16"] = "float32"
    """With ``bfloat16``, training multiplies in that type through PyTorch's autocast, in place of
    the fused CPU operators. It suits ``dcn_v2`` and wide layers. Weights, tables and scores stay
    float32. A device without bfloat16 arithmetic (on x86-64, ``avx512_bf16``) is refused.
    """
    wire: Literal["float32", "float16", "bfloat16"] = "float32"
    """The type in which embedding rows and their gradients travel between workers. See
    docs/workers.md.
    """

    @property
    def epoch_limit(self) -> int:
        return self.epochs or (self.stopping.max_epochs if self.stopping else 1)

    @property
    def patience_limit(self) -> int | None:
        return self.patience or (self.stopping.patience if self.stopping else None)


class CheckpointsConfig(Section):
    """When checkpoints are saved, and which are kept.

    A run also saves at the end of each epoch, and at each best validation.
    """

    every: Count | None = None
    """Saves a checkpoint every this many steps."""
    every_seconds: Count | None = 600
    """Saves a checkpoint when this many seconds have passed without one. Null turns that off."""
    keep_last: Count = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Count = 1
    """How many of the best checkpoints, by ``training.monitor``, are kept."""
    deltas: Whole = 0
    """After each full checkpoint, this many hold only the embedding rows that changed."""


class Config(Section):
    """A run needs ``data``, ``output``, and either ``labels`` or ``target``."""

    version: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = 2
    """The version of the file's format. Every key of version 1 is also one of version 2."""
    data: Names = []
    """The training data: files, folders, globs or URIs. The flag is ``--data``."""
    validation: Names = []
    """The validation data, which chooses the best weights and when to stop. The flag is
    ``--validation``.
    """
    output: str | None = None
    """A new folder or URI for the run. The flag is ``--output``."""
    warm_start: str | None = None
    """An earlier run whose weights and settings this one starts from: see docs/warm-start.md. The
    flag is ``--warm-start``.
    """
    workers: Count = 1
    """The number of worker processes on this machine. The flag is ``--workers``."""
    device: str = "cpu"
    """Where the dense model trains: ``cpu``, ``cuda`` or ``cuda:N``. The flag is ``--device``."""
    preset: Literal["criteo"] | None = None
    """Names the columns of a well-known layout of headerless files. The flag is ``--preset``."""
    csv: CsvConfig = CsvConfig()
    """How CSV and TSV files are written, where detection is not enough. See docs/text-files.md."""
    labels: Annotated[
        dict[str, Annotated[LabelConfig, _short_for("task")]], BeforeValidator(_as_mapping)
    ] = {}
    """The columns to predict. A name or a list of names will do, and ``NAME: binary`` is short for
    ``NAME: {task: binary}``. The flag is ``--label``.
    """
    target: str | None = None
    """The item column of a retrieval model, in place of ``labels``. ``features`` then describe the
    user: see docs/retrieval.md. The flag is ``--target``.
    """
    item_columns: Names = []
    """For retrieval: the columns that describe the item. A new run adds those that
    ``headrace prepare`` recorded.
    """
    item_features: Annotated[
        dict[str, Annotated[FeatureConfig, _short_for("type")]], BeforeValidator(_as_mapping)
    ] = {}
    """For retrieval: the features of the item, which are ``target`` and ``item_columns``."""
    history: str | None = None
    """For retrieval: the feature that lists the user's earlier items, which are not recommended
    again. If null, the column ``history``, or else a list of the target's ids.
    """
    positive_column: str | None = None
    """For retrieval: rows with a 0 in this column are sampled negatives, and are skipped. For rows
    from ``headrace prepare --negatives`` it is ``label``.
    """
    weight: str | None = None
    """A column of sample weights, for the loss and the metrics. Not for retrieval."""
    group: str | None = None
    """A column, such as the user, that groups rows for GAUC and NDCG. Not for retrieval."""
    ignore: Names = []
    """Columns that do not become features. The flag is ``--ignore``."""
    features: Annotated[
        dict[str, Annotated[FeatureConfig, _short_for("type")]], BeforeValidator(_as_mapping)
    ] = {}
    """The model's inputs. If none is named, they are inferred from the data. A list of names will
    do, and ``NAME: id`` is short for ``NAME: {type: id}``.
    """
    infer_features: bool | Literal["auto"] | None = None
    """Whether columns that ``features`` does not name also become features. If null, they do only
    when it names none. With ``auto``, ``features`` only changes some of the features that there
    would be without it, as ``--set features.NAME.KEY=VALUE`` does.
    """
    inferred: bool = False
    """Written by the run, for a later warm start: whether its features were inferred."""
    unused: dict[str, str] = {}
    """Written by the run: the reason why each unused column did not become a feature."""
    model: Annotated[ModelConfig, _short_for("name")] = ModelConfig()
    """The dense model. ``model: dlrm`` is short for ``model: {name: dlrm}``. The flag is
    ``--model``.
    """
    table: TableConfig = TableConfig()
    """The settings of all embedding tables."""
    tables: dict[str, TableConfig] = {}
    """The settings of single tables, by name. A key left out has its value in ``table``."""
    training: TrainingConfig = TrainingConfig()
    """The training loop and the dense model's optimizer."""
    checkpoints: CheckpointsConfig = CheckpointsConfig()
    """When checkpoints are saved, and which are kept."""

    def stored(self) -> dict[str, Any]:
        """With every default spelled out, so that a later release's defaults cannot change it."""
        return self.model_dump(mode="json") | {
            "tables": {
                name: table.model_dump(mode="json", exclude_unset=True)
                for name, table in self.tables.items()
            }
        }

    def text_options(self, *, labelled: bool = True, scored: bool = False) -> Csv:
        names = self.csv.names or (PRESETS[self.preset].names if self.preset else ())
        settings = self.csv.model_dump()
        settings["names"] = [name for name in names if labelled or name not in self.labels]
        return ScoredCsv(**settings) if scored else ModelCsv(**settings)

    def settled_labels(self) -> list[Label]:
        return [
            Label(name, **label.model_dump(exclude_none=True, exclude={"stored_units"}))
            for name, label in self.labels.items()
        ]
