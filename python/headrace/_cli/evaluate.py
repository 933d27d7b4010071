"""``headrace evaluate``."""

from __future__ import annotations

import json
import sys
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from headrace._cli.model_text_options import with_text_flags
from headrace._cli.parquet_output import drafted
from headrace._cli.trained_run import TrainedRun
from headrace._cli.workers import handed_to_workers, say
from headrace._distributed.group import current_group
from headrace._distributed.place import rank
from headrace._errors import ConfigError
from headrace._evaluation.evaluate import MAX_MODELS, Evaluation, evaluate
from headrace._evaluation.reading import Question
from headrace._evaluation.report import render_evaluation
from headrace._evaluation.retrieval import evaluate_retrieval
from headrace._evaluation.scorer import RetrievalScorer, Scorer
from headrace._evaluation.tables import differences_table, metrics_table, model_tables
from headrace._recipe.export_chain import EXPORT_FILE
from headrace._recipe.joint_index import index_jointly
from headrace._serve.predictor import Predictor
from headrace._storage.interface import reporting
from headrace._storage.outputs import require_file_output
from headrace._storage.storage import open_storage
from headrace._storage.stores import without_secrets
from headrace._train.page import Table
from headrace._train.retrieval_scores import CUTOFFS
from headrace._train.scores import describe_metrics, with_baseline


def run(arguments: Namespace) -> None:
    if len(arguments.models) > MAX_MODELS:
        raise ConfigError(f"name at most {MAX_MODELS} models, not {len(arguments.models)}.")
    writes_report = arguments.report is not None and rank() == 0
    if writes_report:
        _require_report_place(arguments)
    if handed_to_workers(arguments, arguments.workers):
        return
    names = list(map(without_secrets, arguments.models))
    models = [_open(place, arguments.device) for place in arguments.models]
    models = [x._replace(config=with_text_flags(x.config, arguments)) for x in models]
    question = Question(
        arguments.data,
        _shared_column(models, "weight"),
        _shared_column(models, "group") if arguments.group is None else arguments.group,
        arguments.by,
        arguments.importance,
        sorted(set(arguments.k)) or CUTOFFS,
        arguments.allow_seen,
    )
    _require_one_kind(names, models, arguments)
    index_jointly(models[0].config, arguments.data, current_group())
    if rankers := [model for model in models if isinstance(model, Scorer)]:
        evaluation = evaluate(rankers, question, current_group())
    else:
        retrievers = [model for model in models if isinstance(model, RetrievalScorer)]
        evaluation = evaluate_retrieval(retrievers, question, current_group())
    if arguments.json:
        say(json.dumps(_as_json(names, evaluation)))
    else:
        say(_as_text(names, question, evaluation))
    if writes_report:
        name = without_secrets(arguments.report)
        content = render_evaluation(names, question, evaluation).encode(errors="replace")
        with reporting(f"cannot write {name}"), drafted(arguments.report) as draft:
            draft.write_bytes(content)
            # Another job may have written it meanwhile.
            _require_report_place(arguments)
        print(f"Wrote {name}", file=sys.stderr)


def _require_report_place(arguments: Namespace) -> None:
    inputs = [*arguments.data, *arguments.models]
    require_file_output(
        arguments.report, inputs=inputs, overwrite=arguments.overwrite, flag="--report"
    )


def _open(place: str, device: str) -> Scorer | RetrievalScorer:
    if EXPORT_FILE not in open_storage(place).names():
        return _open_run(TrainedRun(place), device)
    predictor = Predictor(place)
    if predictor._model.opened.export.config.target is None:
        return predictor._scorer()
    model = predictor._retriever()
    return RetrievalScorer(model.config, model.wants, model.score_users, model.items)


def _open_run(run: TrainedRun, device: str) -> Scorer | RetrievalScorer:
    from headrace.torch._recommender import Recommender, read_config
    from headrace.torch._scorer import scorer_of

    if read_config(run).target is None:
        ranker = Recommender.open(run)
        return scorer_of(ranker, ranker.trainer(device, training=False))
    from headrace.torch._retriever import Retriever
    from headrace.torch._transfer import require_device

    model = Retriever.open(run).to(require_device(device))
    return RetrievalScorer(model.config, model.wants, model.score_users, model.items)


def _require_one_kind(
    names: Sequence[str], models: Sequence[Scorer | RetrievalScorer], arguments: Namespace
) -> None:
    """Also refuses the flags of the other kind."""
    kinds = {type(model): name for name, model in zip(names, models, strict=True)}
    if len(kinds) > 1:
        raise ConfigError(
            f"{kinds[Scorer]} is a ranking model, and {kinds[RetrievalScorer]} a retrieval model. "
            "Evaluate each on its own."
        )
    if Scorer in kinds and (arguments.k or arguments.allow_seen):
        raise ConfigError(
            f"{'--k' if arguments.k else '--allow-seen'} is for retrieval models, and {names[0]} "
            "is a ranking model. Leave it out."
        )
    if RetrievalScorer in kinds and arguments.importance:
        raise ConfigError(
            f"--importance is for ranking models, and {names[0]} is a retrieval model. "
            "Leave it out."
        )


def _shared_column(models: Sequence[Scorer | RetrievalScorer], role: str) -> str | None:
    """The weight or the group: that of the first model that has one."""
    columns: list[str | None] = [getattr(model.config, role) for model in models]
    chosen = next(filter(None, columns), None)
    if len(set(columns)) > 1 and rank() == 0:
        print(
            f'The models differ in their {role}. All are measured with "{chosen}".', file=sys.stderr
        )
    return chosen


def _as_json(names: Sequence[str], evaluation: Evaluation) -> dict[str, Any]:
    results = evaluation.results
    if len(results) == 1:
        return results[0]
    return {
        "rows": results[0]["rows"],
        "models": [{"model": name, **each} for name, each in zip(names, results, strict=True)],
        "differences": [
            each | {"model": names[each["model"]], "baseline": names[each["baseline"]]}
            for each in evaluation.differences
        ],
    }


def _as_text(names: Sequence[str], question: Question, evaluation: Evaluation) -> str:
    results = evaluation.results
    if len(results) == 1:
        parts = [f"{results[0]['rows']:,} rows\n{describe_metrics(with_baseline(results[0]))}"]
        return "\n\n".join([*parts, *map(_aligned, model_tables(results[0], question.by))])
    tables = [metrics_table(names, results), differences_table(names, evaluation.differences)]
    for name, result in zip(names, results, strict=True):
        own = model_tables(result, question.by)
        tables += [table._replace(title=f"{table.title}: {name}") for table in own]
    return "\n\n".join(_aligned(table) for table in tables if table.rows)


def _aligned(table: Table) -> str:
    rows = [[cell.replace("\n", "\\n") for cell in row] for row in (table.heads, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if index < table.text_columns else gap + cell)
        lines.append("  ".join(cells).rstrip())
    return f"{table.title}\n" + textwrap.indent("\n".join(lines), "  ")
