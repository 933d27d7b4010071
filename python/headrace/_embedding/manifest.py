"""A save's manifest, which C++ reads and checks, with its declarations as Python objects."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace import _core
from headrace._arguments import StrPath
from headrace._embedding.config import Feature, Table
from headrace._errors import CheckpointError, ConfigError

MANIFEST: str = _core.TABLE_MANIFEST_NAME


class Manifest:
    """The attributes are the keys of the file, which docs/formats.md specifies."""

    def __init__(self, native: _core.TableManifest) -> None:
        self.native = native
        content = json.loads(native.text())
        self.id: str = content["id"]
        self.steps: int = content["steps"]
        self.seed = int(content["seed"])
        self.parent: Mapping[str, str] | None = content["parent"]
        self.tables: Mapping[str, Mapping[str, Any]] = content["tables"]
        self._tables = {
            name: Table._from_json(table["settings"]) for name, table in self.tables.items()
        }
        self._features = {
            name: Feature(**settings) for name, settings in content["features"].items()
        }

    def declared_tables(self) -> dict[str, Table]:
        return dict(self._tables)

    def declared_features(self) -> dict[str, Feature]:
        return dict(self._features)


def read_manifest(folder: StrPath) -> Manifest:
    native = _core.TableManifest.read(Path(folder))
    try:
        return Manifest(native)
    except (TypeError, ConfigError) as error:
        path = Path(folder) / MANIFEST
        raise CheckpointError(f"{path} is not a valid manifest: {error}") from None


def describe_features(features: Mapping[str, Feature]) -> dict[str, dict[str, Any]]:
    return {name: dict(vars(feature)) for name, feature in features.items()}
