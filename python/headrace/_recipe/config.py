"""The configuration of ``headrace train``: the keys of its YAML, and the content of ``run.json``.

A key that is ``None`` is inferred from the data.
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
    task: Literal["binary", "regression"] | None = None
    weight: NotNegative = 1.0
    positive: Values | None = None
    negative: Values | None = None
    mean: float | None = None
    scale: Positive | None = None
    stored_units: bool = False


class FeatureConfig(Section):
    """docs/features.md describes every key."""

    type: Literal["number", "id", "history", "cross", "time", "vector"] | None = None
    column: str | None = None
    default: int | float | str | None = None
    optional: bool | None = None
    verbatim: bool = False
    stored_units: bool = False
    # A number: the moments of its signed log1p, the borders of its buckets, and its range.
    mean: float | None = None
    deviation: Positive | None = None
    boundaries: list[float] | None = None
    minimum: float | None = None
    maximum: float | None = None
    # Ids and histories.
    hash: bool | None = None
    lists: bool | None = None
    round: bool = False
    split: str | None = None
    table: str | None = None
    pooling: Literal["sum", "mean", "sqrtn"] = "mean"
    max_length: Count | None = None
    # The id feature whose table a history shares.
    target: str | None = None
    # A cross, and how it reads those of its columns that are no id features.
    columns: Names = []
    inputs: dict[str, FeatureConfig] = {}
    # A time.
    parts: Annotated[list[Literal["hour", "weekday"]], Field(min_length=1)] | None = None
    # A vector, and the moments of each element.
    length: Count | None = None
    means: list[float] | None = None
    deviations: list[Positive] | None = None

    @property
    def is_cross(self) -> bool:
        return self.type == "cross" or bool(self.columns)

    @property
    def is_optional(self) -> bool:
        """Whether a file may lack its column."""
        return self.default is not None if self.optional is None else self.optional


class TableConfig(Section):
    optimizer: Literal["adam", "adagrad", "row_wise_adagrad", "sgd", "ftrl", "proximal"] = (
        "proximal"
    )
    # For `proximal`. By default it follows the number of rows.
    l2: NotNegative | None = None
    lr: NotNegative = 2e-3
    weight_decay: NotNegative = 0.0
    admit_after: Count = 5
    ttl_steps: Count | None = None
    max_rows: Count | None = None
    eviction: Literal["lru", "lfu"] = "lru"
    max_candidates: Count | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    fixed_rows: Count | None = None
    frozen: bool = False
    spill_folder: str | None = None
    replicated: bool | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    device_memory: Count | str | None = None


class ModelConfig(Section):
    name: str = "deepfm"
    dim: Count = 16
    hidden: Widths | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    layer_norm: bool | None = None
    product_gain: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    bottom: Widths | None = None
    cross_layers: Count | None = None
    structure: Literal["stacked", "parallel"] | None = None
    low_rank: Count | None = None
    attention: Widths | None = None
    experts: Count | None = None
    tower: Widths | None = None
    layers: Count | None = None
    heads: Count | None = None
    # Further arguments for the user's own class.
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _bottom_means_dlrm(cls, given: Any) -> Any:
        """No other built-in model has one."""
        has_bottom = isinstance(given, dict) and given.get("bottom") is not None
        return {"name": "dlrm", **given} if has_bottom else given

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name", "dim", "options"}, exclude_none=True) | self.options


class Stopping(Section):
    """How a run without ``epochs`` ends. Each new run chooses that anew."""

    max_epochs: Count
    patience: Count | None = None
    # One row in so many is validation data.
    holdout: Count | None = None


class TrainingConfig(Section):
    epochs: Count | None = None
    stopping: Stopping | None = None
    batch_size: Count | None = None
    seed: Whole = 0
    shuffle: bool = True
    # How many places in the data a shuffled batch draws from.
    lanes: Annotated[Count, Field(le=4096)] | None = None
    # Whether all rows are first shuffled through scratch files. A new run sets it for sorted data.
    full_shuffle: bool | None = None
    memory_limit: int | str = "2GiB"
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    lr: NotNegative = 2e-3
    weight_decay: NotNegative = 0.0
    warmup_steps: Whole = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    accumulation: Count = 1
    global_clipnorm: Positive | None = None
    clipvalue: Positive | None = None
    row_clipnorm: Positive | None = None
    validate_every: Count | None = None
    monitor: str = "loss"
    patience: Count | None = None
    restore_best: bool = True
    average: bool = True
    recount: bool = True
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    # For a retrieval model: the uniform negatives of a step, beside the batch's own targets.
    negatives: Whole = 1024
    precision: Literal["float32", "bfloat16"] = "float32"
    wire: Literal["float32", "float16", "bfloat16"] = "float32"

    @property
    def epoch_limit(self) -> int:
        return self.epochs or (self.stopping.max_epochs if self.stopping else 1)

    @property
    def patience_limit(self) -> int | None:
        return self.patience or (self.stopping.patience if self.stopping else None)


class CheckpointsConfig(Section):
    every: Count | None = None
    every_seconds: Count | None = 600
    keep_last: Count = 2
    keep_best: Count = 1
    deltas: Whole = 0


class Config(Section):
    # Every key of version 1 is one of version 2.
    version: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = 2
    data: Names = []
    validation: Names = []
    output: str | None = None
    warm_start: str | None = None
    workers: Count = 1
    device: str = "cpu"
    preset: Literal["criteo"] | None = None
    csv: CsvConfig = CsvConfig()
    labels: Annotated[
        dict[str, Annotated[LabelConfig, _short_for("task")]], BeforeValidator(_as_mapping)
    ] = {}
    # The item column of a retrieval model, in place of labels. `features` are then the user's.
    target: str | None = None
    # The columns that describe the item. A new run adds those that `headrace prepare` recorded.
    item_columns: Names = []
    # The target's own feature, and then those of the item's columns.
    item_features: Annotated[
        dict[str, Annotated[FeatureConfig, _short_for("type")]], BeforeValidator(_as_mapping)
    ] = {}
    # The feature that holds the user's earlier items, which are not recommended again.
    history: str | None = None
    # Rows with a 0 here are sampled negatives, and no events for a retrieval model to learn.
    positive_column: str | None = None
    weight: str | None = None
    group: str | None = None
    ignore: Names = []
    features: Annotated[
        dict[str, Annotated[FeatureConfig, _short_for("type")]], BeforeValidator(_as_mapping)
    ] = {}
    # Whether columns that `features` does not name are added to it. By default, if it names none.
    # With "auto", `features` only changes some of those that there would be without it.
    infer_features: bool | Literal["auto"] | None = None
    # For a warm start from this run: whether features were inferred, and why columns were not used.
    inferred: bool = False
    unused: dict[str, str] = {}
    model: Annotated[ModelConfig, _short_for("name")] = ModelConfig()
    table: TableConfig = TableConfig()
    tables: dict[str, TableConfig] = {}
    training: TrainingConfig = TrainingConfig()
    checkpoints: CheckpointsConfig = CheckpointsConfig()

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
