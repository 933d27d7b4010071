"""The page that ``headrace evaluate --report`` writes."""

from __future__ import annotations

from collections.abc import Sequence

from headrace._evaluation.evaluate import Evaluation
from headrace._evaluation.reading import Question
from headrace._evaluation.tables import differences_table, metrics_table, model_tables
from headrace._storage.stores import without_secrets
from headrace._train import page
from headrace._train.report import ranking_charts


def render_evaluation(names: Sequence[str], question: Question, evaluation: Evaluation) -> str:
    facts = {
        "Data": ", ".join(map(without_secrets, question.data)),
        "Weight": question.weight,
        "Group": question.group,
        "Items of the history": "may be recommended again" if question.seen_allowed else None,
    }
    parts = [page.facts(facts)]
    for table in (
        metrics_table(names, evaluation.results),
        differences_table(names, evaluation.differences),
    ):
        parts.append(page.section(table.title, page.table(table)))
    for name, result, bands in zip(names, evaluation.results, evaluation.bands, strict=True):
        contents = {"ROC and calibration": ranking_charts(bands)}
        contents |= {each.title: page.table(each) for each in model_tables(result, question.by)}
        for title, content in contents.items():
            parts.append(page.section(f"{title}: {name}" if len(names) > 1 else title, content))
    title = names[0] if len(names) == 1 else f"{len(names)} models"
    return page.document(f"Evaluation of {title}", "".join(parts))
