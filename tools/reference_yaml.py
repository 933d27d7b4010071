"""Generates the reference of the YAML from the pydantic models and their docstrings.

Griffe reads the keys' docstrings here, so that ``headrace train`` never has to parse its source.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from reference_markdown import TABLE_STYLE, table

from headrace._data.csv import Csv
from headrace._embedding.optimizers import OPTIMIZERS
from headrace._recipe import config
from headrace.torch._recommender import MODELS, with_defaults

Schema = dict[str, Any]

_ROOT = Path(__file__).parents[1]
# pydantic gives a bound under its own name if a validator comes before it.
_BOUNDS = {
    **dict.fromkeys(["minimum", "ge"], "≥"),
    **dict.fromkeys(["exclusiveMinimum", "gt"], "&gt;"),
    **dict.fromkeys(["maximum", "le"], "≤"),
    **dict.fromkeys(["exclusiveMaximum", "lt"], "&lt;"),
}
# A bound from here on only keeps a number within int64.
_HUGE = 2**62


@functools.cache
def _package() -> griffe.Object | griffe.Alias:
    return griffe.load("headrace", search_paths=[_ROOT / "python"], allow_inspection=False)


def meanings(kind: type) -> dict[str, str]:
    """The descriptions of a class's attributes, and of the arguments in its docstring."""
    source = _package()[f"{kind.__module__}.{kind.__name__}".removeprefix("headrace.")]
    found = {name: each.docstring.value for name, each in source.members.items() if each.docstring}
    for section in source.docstring.parse("google"):
        if section.kind is griffe.DocstringSectionKind.parameters:
            found |= {each.name: each.description for each in section.value}
    return found


def _introduction(kind: type) -> str:
    return inspect.cleandoc(kind.__doc__ or "").partition("\nArgs:")[0]


def _alternatives(schema: Schema) -> list[Schema]:
    return [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]


def _section_of(schema: Schema) -> tuple[str, str] | None:
    """For a key that holds further keys: their model's name, and ".NAME" if users name entries."""
    first = _alternatives(schema)[0]
    for inner, suffix in ((first, ""), (first.get("additionalProperties"), ".NAME")):
        if isinstance(inner, dict) and "$ref" in inner:
            return inner["$ref"].rpartition("/")[2], suffix
    return None


def sections(name: str = "Config", path: str = "") -> Iterator[tuple[str, type, Schema]]:
    """Each path of keys with the class that documents it, and its schema. A cycle is cut."""
    schema = getattr(config, name).model_json_schema()
    schema = schema["$defs"][name] if "$ref" in schema else schema
    yield path, Csv if name == "CsvConfig" else getattr(config, name), schema
    for key, value in schema["properties"].items():
        if (inner := _section_of(value)) and inner[0] != name:
            yield from sections(inner[0], f"{path}.{key}{inner[1]}".lstrip("."))


def _type(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_type, _alternatives(schema)))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum", [schema.get("const")]))
    if schema["type"] == "array":
        return (
            f"list of ({inner})" if " " in (inner := _type(schema["items"])) else f"list of {inner}"
        )
    bounds = [
        f"{sign}&nbsp;{schema[key]:,}"
        for key, sign in _BOUNDS.items()
        if schema.get(key, _HUGE) < _HUGE
    ]
    return " ".join([schema["type"].replace("object", "mapping"), ", ".join(bounds)]).strip()


def _value(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _keys() -> Iterator[str]:
    every = list(sections())
    # A model that several keys share is described once: features, for example, not item_features.
    paths: dict[str, str] = {}
    for path, _, schema in sorted(every, key=lambda each: each[0].startswith("item_")):
        paths.setdefault(schema["title"], path)
    for path, kind, schema in every:
        if paths[schema["title"]] != path:
            continue
        rows, described = [], meanings(kind)
        for key, value in schema["properties"].items():
            if inner := _section_of(value):
                target = paths[inner[0]]
                link = f"[{target}](#{target.replace('.', '').lower()})"
                shape, default = (
                    f"{'names, each with the' if inner[1] else 'the'} keys of {link}",
                    "",
                )
            else:
                shape, default = (
                    _type(value),
                    _value(value["default"]) if "default" in value else "",
                )
            rows.append([f"`{key}`", shape, default, described[key]])
        yield from (f"## {path or 'Top level'}", _introduction(kind))
        yield table(["Key", "Type", "Default", "Meaning"], rows)


def _models() -> Iterator[str]:
    yield "## Built-in models"
    yield "`model.name` chooses one of these. Its arguments are further keys of [model](#model)."
    for name, kind in MODELS.items():
        chosen, described = (
            with_defaults(config.ModelConfig(name=name)).model_dump(),
            meanings(kind),
        )
        _, *parameters = inspect.signature(kind).parameters.values()
        rows = [
            [
                f"`{each.name}`" if each.name in chosen else f"`options.{each.name}`",
                _value(chosen.get(each.name, each.default)),
                described[each.name],
            ]
            for each in parameters
        ]
        yield from (f"### {name}", _introduction(kind), table(["Key", "Default", "Meaning"], rows))


def _optimizers() -> Iterator[str]:
    yield "## Table optimizers"
    yield (
        "`table.optimizer` chooses one of these, and its arguments are further keys of "
        "[table](#table). The fixed arguments can be changed only from Python."
    )
    rows = []
    for name, kind in OPTIMIZERS.items():
        keys = ["lr", "weight_decay", *(["l2"] if name == "proximal" else [])]
        fixed = [f"`{x.name}={x.default}`" for x in dataclasses.fields(kind) if x.name not in keys]
        link = f"[`hr.{kind.__name__}`][headrace.{kind.__name__}]"
        rows.append([f"`{name}`", link, ", ".join(map(_value, keys)), ", ".join(fixed)])
    yield table(["Name", "Class", "Keys", "Fixed arguments"], rows)


def _link(match: re.Match[str]) -> str:
    title = (_ROOT / match[0]).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}](../{match[1]})"


def yaml_page() -> str:
    """A mention of docs/PAGE.md in a docstring becomes a link."""
    blocks = [TABLE_STYLE, *_keys(), *_models(), *_optimizers()]
    return re.sub(r"docs/([\w-]+\.md)", _link, "\n\n".join(blocks))
