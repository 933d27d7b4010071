"""Lists the public modules for mkdocstrings, and keeps private names out of their signatures."""

from __future__ import annotations

from typing import Any

import griffe

MODULES = (
    "headrace",
    "headrace.metrics",
    "headrace.torch",
    "headrace.torch.models",
    "headrace.keras",
    "headrace.tensorflow",
)
# Users receive these objects, and never construct them.
_RESULTS = ("Batch", "Lookup", "TensorLookup")


def python_page() -> str:
    return "\n\n".join(f"::: {module}" for module in MODULES)


class PublicSignatures(griffe.Extension):
    """Drops private parameters and constructors, and spells out defaults that are constants."""

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        for method in cls.members.values():
            if isinstance(method, griffe.Function):
                _make_public(method)
        if cls.name in _RESULTS and "__init__" in cls.members:
            cls.del_member("__init__")


def _make_public(method: griffe.Function) -> None:
    method.parameters = griffe.Parameters(
        *(each for each in method.parameters if not each.name.startswith("_"))
    )
    for parameter in method.parameters:
        name = str(parameter.default)
        constant = method.module.members.get(name)
        if name.startswith("_") and isinstance(constant, griffe.Attribute):
            parameter.default = constant.value
