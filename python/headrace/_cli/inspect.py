"""``headrace inspect``."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from typing import Any

from rich.filesize import decimal

from headrace._cli.text_options import text_options
from headrace._data.survey import Summary, survey


def inspect(arguments: Namespace) -> None:
    found = survey(
        arguments.sources or arguments.data,
        text_options(arguments),
        2**63 - 1 if arguments.all else arguments.rows,
    )
    report = {
        "files": dict(Counter(file.format for file in found.files)),
        "bytes": sum(file.bytes for file in found.files),
        "rows": sum(file.rows for file in found.files),
        "rows_read": found.rows_read,
        "columns": {column.name: _facts(column, found.rows_read) for column in found.columns},
    }
    print(json.dumps(report) if arguments.json else _describe(report))


def _facts(column: Summary, rows: int) -> dict[str, Any]:
    read = rows > 0 and column.problem is None
    lengths = None
    if column.longest is not None:
        lengths = {
            "min": column.shortest,
            "mean": column.entries / (rows - column.nulls),
            "max": column.longest,
        }
    return {
        "type": column.type,
        "null_rate": column.nulls / rows if read else None,
        "distinct": column.distinct if read else None,
        "lengths": lengths,
        "drift": [variant._asdict() for variant in column.variants if len(column.variants) > 1],
        "problem": column.problem,
    }


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _describe(report: dict[str, Any]) -> str:
    files = ", ".join(_count(count, f"{kind} file") for kind, count in report["files"].items())
    lines = [f"{_count(report['rows'], 'row')} in {files} ({decimal(report['bytes'])})"]
    if report["rows_read"] < report["rows"]:
        lines.append(f"The figures are from {report['rows_read']:,} rows; --all reads every row.")
    has_lists = any(facts["lengths"] for facts in report["columns"].values())
    table = [["column", "type", "null", "distinct", "list length: min, mean, max" * has_lists]]
    drift, problems = [], []
    for name, facts in report["columns"].items():
        shown, lengths = name if name.isprintable() else repr(name), facts["lengths"]
        table.append(
            [
                shown,
                facts["type"] or "unreadable",
                "" if facts["null_rate"] is None else f"{facts['null_rate']:.1%}",
                "" if facts["distinct"] is None else f"{facts['distinct']:,}",
                "{min:,}, {mean:,.1f}, {max:,}".format_map(lengths) if lengths else "",
            ]
        )
        drift += [
            f"  {shown}: {each['type'] or 'lacking'} in {_count(each['files'], 'file')}, "
            f"first {each['first_file']}"
            for each in facts["drift"]
        ]
        problems += [f"  {facts['problem']}"] if facts["problem"] else []
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    lines.append("")
    for row in table:
        cells = zip(row, "<<>><", widths, strict=True)
        lines.append("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    for title, entries in (
        ("Drift between files:", drift),
        ("Cannot be read as they are:", problems),
    ):
        lines += ["", title, *entries] if entries else []
    return "\n".join(lines)
