"""Markdown for the generated reference pages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

# A flag or a key stays on one line, and a narrow column leaves its room to the meanings.
TABLE_STYLE = "<style>td code {white-space: nowrap} th {min-width: 0 !important}</style>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)
