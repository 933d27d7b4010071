"""On PYTHONPATH, this hides all packages but those that docs/gpu.md lists and what they require."""

import importlib.metadata as metadata
import sys
from importlib.machinery import PathFinder

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LISTED = (
    "torch numpy pyarrow nanobind nlohmann-json safetensors rich pytest hypothesis scikit-learn"
)

allowed, waiting = {"headrace"}, LISTED.split()
while waiting:
    if (name := canonicalize_name(waiting.pop())) not in allowed:
        allowed.add(name)
        for each in map(Requirement, metadata.requires(name) or ()):
            if each.marker is None or each.marker.evaluate({"extra": ""}):
                waiting.append(each.name)

hidden = {
    module
    for module, packages in metadata.packages_distributions().items()
    if allowed.isdisjoint(map(canonicalize_name, packages))
}


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in hidden else super().find_spec(name, path, target)

    @classmethod
    def find_distributions(cls, *arguments, **options):
        found = super().find_distributions(*arguments, **options)
        return (each for each in found if canonicalize_name(each.name) in allowed)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
