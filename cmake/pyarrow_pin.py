"""Makes the wheel depend on the pyarrow whose Arrow libraries it is linked against.

Their names hold Arrow's major and minor version, as in libarrow.so.2700 for 27.0.
"""

from collections.abc import Mapping


def dynamic_metadata(
    settings: Mapping[str, object], project: Mapping[str, object]
) -> dict[str, list[str]]:
    # The build backend loads this module before it has installed the build's requirements.
    import pyarrow

    major, minor, _ = pyarrow.cpp_version_info
    return {"dependencies": [f"pyarrow=={major}.{minor}.*"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}
