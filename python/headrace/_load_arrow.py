"""Loads the Arrow libraries that the extension was linked against, wherever pyarrow lies."""

import pyarrow

from headrace._built_with import ARROW

# The libraries' names hold the major and the minor version, so only the patch number may differ.
_NEEDED, _FOUND = (".".join(version.split(".")[:2]) for version in (ARROW, pyarrow.cpp_version))
if _FOUND != _NEEDED:
    raise ImportError(
        f"Headrace was built with Arrow {_NEEDED}, but the installed pyarrow has Arrow {_FOUND}. "
        f"Either run `pip install 'pyarrow=={_NEEDED}.*'`, or build "
        f"a wheel for yours in Headrace's source folder: `make wheel PYARROW={_FOUND}`."
    )

import pyarrow._parquet  # noqa: E402
