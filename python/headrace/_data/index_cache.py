"""Keeps what a pass over a text file has found, for as long as a command runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from headrace import _core

_cache: ContextVar[_core.TextIndexCache | None] = ContextVar("text_index_cache", default=None)


@contextmanager
def caching_text_indexes() -> Iterator[None]:
    """Within it, this thread reads a text file through once, however often it opens the file."""
    token = _cache.set(_core.TextIndexCache())
    try:
        yield
    finally:
        _cache.reset(token)


def current_cache() -> _core.TextIndexCache | None:
    return _cache.get()
