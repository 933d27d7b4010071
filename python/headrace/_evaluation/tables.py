"""An evaluation as tables of text, which both the terminal and the report show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from headrace._evaluation.slices import MISSING
from headrace._train.page import Table, figure
from headrace._train.scores import is_higher_better, metric_title, with_baseline


def metrics_table(names: Sequence[str], results: Sequence[Mapping[str, Any]]) -> Table:
    return _by_label("Metrics", "model", list(zip(names, results, strict=True)))


def slices_table(column: str, slices: Mapping[str, Any]) -> Table:
    named = [("(missing)" if value == MISSING else value, each) for value, each in slices.items()]
    return _by_label(f"By {column}", column, named)


def _by_label(title: str, head: str, results: Sequence[tuple[str, Mapping[str, Any]]]) -> Table:
    entries = [
        (name, label, result["rows"], values)
        for name, result in results
        for label, values in with_baseline(result).items()
    ]
    metrics = list(dict.fromkeys(metric for *_, values in entries for metric in values))
    rows = [
        [name, label, f"{count:,}", *(figure(values[x]) if x in values else "" for x in metrics)]
        for name, label, count, values in entries
    ]
    return Table(title, [head, "label", "rows", *map(metric_title, metrics)], rows, text_columns=2)


def differences_table(names: Sequence[str], differences: Sequence[Mapping[str, Any]]) -> Table:
    rows = []
    for each in differences:
        interval, verdict = "undefined", "unclear"
        if each["interval"] is not None:
            low, high = each["interval"]
            interval = f"{low:+.5f} to {high:+.5f}"
            if low > 0 or high < 0:
                verdict = "better" if (low > 0) == is_higher_better(each["metric"]) else "worse"
        pair = [names[each["model"]], names[each["baseline"]]]
        measured = [each["label"], metric_title(each["metric"])]
        rows.append([*pair, *measured, f"{each['difference']:+.5f}", interval, verdict])
    heads = ["model", "baseline", "label", "metric", "difference", "95% interval", "model is"]
    return Table("Differences", heads, rows, text_columns=4)


def unknown_table(shares: Mapping[str, float]) -> Table:
    """Columns whose ids are all known are left out."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    rows = [[name, f"{share:.2%}"] for name, share in ranked if share]
    return Table("Unknown ids", ["column", "share"], rows)


def targets_table(result: Mapping[str, Any]) -> Table:
    """For a retrieval model: the targets that it cannot recommend, or does only on request."""
    kinds = {
        "unknown_targets": "not among the model's items",
        "repeats": "in their own history (see --allow-seen)",
    }
    rows = [[kind, f"{result[key]:.2%}"] for key, kind in kinds.items() if result.get(key)]
    return Table("Targets", ["that are", "share"], rows)


def importance_tables(importance: Mapping[str, Mapping[str, float | None]]) -> list[Table]:
    return [
        Table(
            f"Importance for {label}",
            ["column", "loss added by permuting it"],
            [[name, figure(value)] for name, value in values.items()],
            bars=list(values.values()),
        )
        for label, values in importance.items()
    ]


def model_tables(result: Mapping[str, Any], by: str | None) -> list[Table]:
    """All but the model's overall metrics."""
    tables = [] if by is None else [slices_table(by, result["slices"])]
    tables += importance_tables(result.get("importance", {}))
    tables += [unknown_table(result.get("unknown", {})), targets_table(result)]
    return [table for table in tables if table.rows]
