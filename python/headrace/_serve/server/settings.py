"""What a server is told at its start."""

from __future__ import annotations

from dataclasses import dataclass, field

from headrace._recipe.item_search import MAX_K

# The context's bytes, times the rows that share it, may be this many times the limit on a body.
_CONTEXT_FACTOR = 8
# An answer may hold this many recommended items for each row of the limit.
_ITEMS_PER_ROW = 10


@dataclass(frozen=True)
class Limits:
    """What one request may ask for.

    Attributes:
        body_bytes: Both as sent and after decompression. It also bounds the values of tensors,
            and the combinations of a cross.
        seconds: For sending a whole request, and again for reading its response.
    """

    body_bytes: int
    rows: int
    seconds: float

    @property
    def context_bytes(self) -> int:
        """For the context as JSON, times the rows."""
        return _CONTEXT_FACTOR * self.body_bytes

    @property
    def items(self) -> int:
        """For ``k`` times the rows. One row may always have any ``k``."""
        return max(_ITEMS_PER_ROW * self.rows, MAX_K)


@dataclass(frozen=True)
class Settings:
    """The flags of ``headrace serve``. ``folder`` may be a URI that holds credentials."""

    folder: str = field(repr=False)
    host: str
    port: int
    name: str
    workers: int
    threads: int
    poll_seconds: float
    drain_seconds: float
    limits: Limits
    token: bytes | None = field(repr=False)
