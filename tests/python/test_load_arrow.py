import runpy

import pyarrow
import pytest

from headrace import _load_arrow

MAJOR, MINOR, _ = pyarrow.cpp_version_info


@pytest.mark.parametrize("other", [f"{MAJOR}.{MINOR + 1}", f"{MAJOR + 1}.{MINOR}"])
def test_another_arrow_library_is_refused_with_both_remedies(other, monkeypatch):
    monkeypatch.setattr(pyarrow, "cpp_version", f"{other}.0")
    remedies = rf"'pyarrow=={MAJOR}\.{MINOR}\.\*'.*make wheel PYARROW={other}`"
    with pytest.raises(ImportError, match=remedies):
        runpy.run_path(_load_arrow.__file__)


def test_another_patch_release_has_the_same_library(monkeypatch):
    monkeypatch.setattr(pyarrow, "cpp_version", f"{MAJOR}.{MINOR}.99")
    assert "pyarrow" in runpy.run_path(_load_arrow.__file__)
