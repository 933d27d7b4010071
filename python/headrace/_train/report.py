"""A run's ``report.html``: one file, with no script and nothing fetched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.filesize import decimal

from headrace._train import page
from headrace._train.charts import line_chart
from headrace._train.page import Table, figure
from headrace._train.scores import describe_misses, metric_title

# A label's curve shows the first of these that it has.
_PLOTTED = ("auc", "rmse", "ndcg@10")


def render_report(
    name: str, summary: Mapping[str, Any], curve: Sequence[Sequence[Any]], bands: Mapping[str, Any]
) -> str:
    validated = {
        record["step"]: record["validation"]
        for record in summary["history"]
        if "validation" in record
    }
    facts = [
        f"{summary['steps']:,} steps over {summary['rows_trained']:,} rows on {summary['workers']} "
        f"worker{'s' * (summary['workers'] > 1)}.",
        f"The model has the weights of step {summary['model_step']:,}.",
        "Training stopped early." * summary["stopped_early"],
        f"{summary['skipped_steps']:,} steps were skipped as not finite."
        * (summary["skipped_steps"] > 0),
    ]
    sections = {
        "Validation": _metrics(validated.get(summary["model_step"])),
        "Features": _features(summary),
        "Learning curves": _curves(curve, validated),
        "ROC and calibration": ranking_charts(bands),
        "Where the time went": _time(summary["seconds"]),
        "Tables": _tables(summary["tables"]),
    }
    origin = {
        "Model": summary.get("model"),
        "Data": ", ".join(summary.get("data", ())),
        "Validation data": ", ".join(summary.get("validation_data", ())),
        "Parent": summary.get("parent"),
    }
    parts = [page.facts(origin), page.paragraph(" ".join(filter(None, facts)))]
    parts += [page.paragraph(text, warning=True) for text in describe_leaks(summary)]
    parts += [page.section(title, content) for title, content in sections.items()]
    return page.document(name, "".join(parts))


def describe_leaks(summary: Mapping[str, Any]) -> list[str]:
    return [
        f'"{column}" alone nearly decides "{label}". If it is known only after the outcome, it is '
        "a leak: train again with it in --ignore."
        for label, columns in summary.get("leaks", {}).items()
        for column in columns
    ]


def _table(
    heads: Sequence[str], rows: Mapping[str, Sequence[str]], bars: Sequence[float] = ()
) -> str:
    return page.table(Table("", heads, [[name, *cells] for name, cells in rows.items()], bars=bars))


def _features(summary: Mapping[str, Any]) -> str:
    """Only a run of ``headrace train`` knows its columns."""
    if "importance" not in summary:
        return ""
    kinds, unknown, importance = summary["columns"], summary["unknown"], summary["importance"]
    measured = next(iter(importance.values()))
    names = list(dict.fromkeys([*measured, *kinds]))
    rows = [
        [
            name,
            ", ".join(kinds[name]),
            f"{unknown[name]:.1%}" if name in unknown else "",
            *(figure(own[name]) if name in own else "not measured" for own in importance.values()),
        ]
        for name in names
    ]
    heads = ["column", "kind", "unknown ids", *(f"importance for {x}" for x in importance)]
    bars = [measured.get(name) for name in names] if len(importance) == 1 else []
    note = (
        "Importance is the loss added by permuting a column among a sample of "
        f"{summary['importance_rows']:,} {summary['importance_on']} rows. Unknown ids are those "
        "without a row, in a sample of the training rows."
    )
    if summary["importance_on"] == "training":
        note += " On training rows, a column that the model has memorised looks important too."
    if len(measured) < len(names):
        note += (
            f" To save time, only the {len(measured):,} columns that say most on their own were "
            "measured: headrace evaluate --importance measures all."
        )
    return page.paragraph(note) + page.table(Table("", heads, rows, text_columns=2, bars=bars))


def _charts(charts: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>' if any(charts) else ""


def _metrics(validation: Mapping[str, Any] | None) -> str:
    if validation is None:
        return "<p>Without validation data, there are no metrics or plots of them.</p>"
    metrics, head = validation["metrics"], "label"
    if "popularity" in validation:
        [(target, own)] = metrics.items()
        metrics = {"the model": own, "popularity": validation["popularity"]}
        head = f"{target}, ranked by"
    names = list(dict.fromkeys(name for values in metrics.values() for name in values))
    cells = {
        label: ["" if values.get(name) is None else f"{values[name]:.4f}" for name in names]
        for label, values in metrics.items()
    }
    notes = map(page.paragraph, describe_misses(validation))
    return _table([head, *map(metric_title, names)], cells) + "".join(notes)


def _curves(curve: Sequence[Sequence[Any]], validated: Mapping[int, Any]) -> str:
    losses = {
        "training": [(step, loss) for step, loss in curve if loss is not None],
        "validation": [
            (step, each["loss"]) for step, each in validated.items() if each["loss"] is not None
        ],
    }
    charts = [line_chart("Loss", losses, "step", "loss")]
    for label, values in next(iter(validated.values()), {"metrics": {}})["metrics"].items():
        name = next(name for name in _PLOTTED if name in values)
        lines: dict[str, list[tuple[float, float]]] = {}
        for step, each in validated.items():
            own = {"the model": each["metrics"][label], "popularity": each.get("popularity")}
            for line, figures in own.items():
                if figures and figures[name] is not None:
                    lines.setdefault(line, []).append((step, figures[name]))
        charts.append(line_chart(f"Validation of {label}", lines, "step", metric_title(name)))
    return _charts(charts)


def ranking_charts(bands: Mapping[str, Any]) -> str:
    charts = []
    for label, rising in bands.items():
        values = np.array(rising).reshape(-1, 3)
        if not values[:, :2].sum(axis=0).all():
            continue
        true, false = np.vstack(
            [[0, 0], values[::-1, :2].cumsum(axis=0) / values[:, :2].sum(axis=0)]
        ).T
        charts.append(
            line_chart(
                f"ROC of {label}",
                {label: list(zip(false, true, strict=True))},
                "false positive rate",
                "true positive rate",
                diagonal=True,
            )
        )
        tenths = [part.sum(axis=0) for part in np.array_split(values, min(10, len(values)))]
        points = [(scores / (yes + no), yes / (yes + no)) for yes, no, scores in tenths]
        charts.append(
            line_chart(
                f"Calibration of {label}",
                {label: points},
                "mean score",
                "share of positives",
                diagonal=True,
            )
        )
    return _charts(charts)


def _time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    rows = {name: [f"{part:,.1f}", f"{part / total:.0%}"] for name, part in seconds.items()}
    return _table(["on the first worker", "seconds", "share"], rows, list(seconds.values()))


def _tables(tables: Mapping[str, Any]) -> str:
    rows = {
        name: [
            f"{each['rows']:,}",
            decimal(each["bytes"]),
            *(f"{each[key]:,}" for key in ("candidates", "admissions", "evictions")),
        ]
        for name, each in sorted(tables.items(), key=lambda item: -item[1]["bytes"])
    }
    return _table(["table", "rows", "memory", "not yet admitted", "admissions", "evictions"], rows)
