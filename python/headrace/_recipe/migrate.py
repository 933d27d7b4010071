"""Opens the configuration that a run or an export stored, in any version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace._recipe.batching import FEWEST_LANES
from headrace._recipe.config import Config

Settings = Mapping[str, Any]
# Version 1 also took the names that only iconv has for an encoding.
_ICONV_NAMES = {
    "ucs-2": "utf-16-le",
    "ucs-2le": "utf-16-le",
    "ucs-2be": "utf-16-be",
    "ucs-4": "utf-32-be",
    "ucs-4le": "utf-32-le",
    "ucs-4be": "utf-32-be",
    "ms-ansi": "cp1252",
    "latin-9": "iso8859-15",
    "windows-31j": "cp932",
    "windows-874": "cp874",
    "windows-936": "gbk",
}


def stored_config(stored: Settings, version: int) -> Config:
    """The settings of today's schema that give the stored model the scores that it had."""
    settings = _from_version_1(stored) if version == 1 else stored
    config = Config.model_validate(settings)
    lanes = config.training.lanes or FEWEST_LANES
    return config.model_copy(
        update={"training": config.training.model_copy(update={"lanes": lanes})}
    )


def _from_version_1(stored: Settings) -> Settings:
    features = stored["features"]
    encoding = stored["csv"]["encoding"]
    # A user's own model is named by its module, and takes only the arguments that it was given.
    is_built_in = not {":", "."} & set(stored["model"]["name"])
    return {
        **stored,
        "model": {**stored["model"], "layer_norm": False if is_built_in else None},
        "training": {**stored.get("training", {}), "average": False, "recount": False},
        "csv": {**stored["csv"], "encoding": _ICONV_NAMES.get(str(encoding).lower(), encoding)},
        "features": {name: _feature(name, features) for name in features},
        "labels": {name: {**x, "stored_units": True} for name, x in stored["labels"].items()},
    }


def _feature(name: str, features: Mapping[str, Settings]) -> Settings:
    """Version 1 made id 0 of a null, hashed text as it was written, and did not clamp."""
    feature = features[name]
    if feature["type"] == "number":
        return {**feature, "verbatim": True, "stored_units": True}
    if feature["type"] == "cross":
        inputs = {
            column: _cross_input(column, features)
            for column in feature["columns"]
            if features.get(column, {}).get("type") not in ("id", "history")
        }
        return {**feature, "inputs": inputs}
    number = features.get(name.removesuffix(":id"), {})
    is_twin = name.endswith(":id") and number.get("type") == "number" and not feature["hash"]
    verbatim = bool(feature["hash"] or feature["split"] or is_twin)
    kept = {"verbatim": verbatim, "round": is_twin, "stored_units": True}
    return {**feature, **_null_is_zero(feature), **kept}


def _null_is_zero(feature: Settings) -> Settings:
    default = feature.get("default")
    return {"default": 0 if default is None else default, "optional": default is not None}


def _cross_input(column: str, features: Mapping[str, Settings]) -> Settings:
    """A number gave its integers. Another column was read like a feature that read it too."""
    common = {"type": "id", "verbatim": True, "stored_units": True}
    if number := features.get(column):
        return common | {"column": number["column"], "round": True, **_null_is_zero(number)}
    readers = [each for each in features.values() if each["column"] == column]
    plain = [each for each in readers if not (each["hash"] or each["split"] or each["max_length"])]
    return common | {
        **_null_is_zero(plain[0] if plain else {}),
        "hash": any(each["hash"] or each["split"] for each in readers),
        "optional": any(each["default"] is not None for each in readers),
    }
