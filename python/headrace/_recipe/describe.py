"""The schema in a few lines, as ``headrace train`` prints it."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping

from headrace._recipe.config import Config, LabelConfig
from headrace._train.labels import show

_TITLES = {
    "number": "numbers",
    "id": "ids",
    "history": "histories",
    "time": "times",
    "vector": "vectors",
    "cross": "crosses",
}
_FULL_SHUFFLE = (
    "Order: all rows are first shuffled through scratch files in TMPDIR, as data that is sorted\n"
    "by a label needs (training.full_shuffle)."
)


def describe(config: Config, unused: Mapping[str, str]) -> str:
    lines = [("labels", ", ".join(f"{name} ({_role(x)})" for name, x in config.labels.items()))]
    lines += [("target", config.target or ""), ("of items", ", ".join(config.item_columns))]
    for kind, title in _TITLES.items():
        names = (
            f"{name} (of {feature.target or 'nothing'})" if kind == "history" else name
            for name, feature in config.features.items()
            if feature.type == kind
        )
        lines.append((title, ", ".join(names)))
    for reason in dict.fromkeys(unused.values()):
        names = (name for name in unused if unused[name] == reason)
        lines.append(("unused", f"{', '.join(names)} ({reason})"))
    wrapped = (
        textwrap.fill(text, 100, initial_indent=f"  {title + ':':<11}", subsequent_indent=" " * 13)
        for title, text in lines
        if text
    )
    notes = [_FULL_SHUFFLE] if config.training.full_shuffle else []
    return "\n".join(["Columns:", *wrapped, *notes])


def _role(label: LabelConfig) -> str:
    if label.positive is not None:
        return f"{show(label.positive)} is positive"
    return "soft, from 0 to 1" if label.task == "binary" else "regression"
