"""One message of any length between each pair of workers, as one collective."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
AllToAll = Callable[[str, Bytes, Sequence[int], Sequence[int]], Bytes]

# Messages whose lengths are multiples of this arrive at addresses that are too.
ALIGNMENT = 8
_MIN_ROOM = 1024
# A message's length, and whether its sender has one for anybody that needs more room.
_PREFIX_BYTES = 16
_REMEMBERED = 8


class Mail(Protocol):
    def deliver(self, phase: str, messages: Sequence[Sequence[Bytes]], context: str) -> list[Bytes]:
        """Sends each other worker the concatenation of its pieces, and returns what each sent.

        The result is valid until the next call. This worker's own message must be empty.
        ``context`` is the same on all workers, and hints at what the messages are.
        """


def split(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    return [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


class PaddedMail:
    """Mail by an all-to-all, whose sizes both ends must know beforehand.

    Each pair sets aside a little more room than its recent messages took in the same context, and
    pads up to that. Only when a message does not fit does a second all-to-all bring the rest.
    """

    def __init__(self, rank: int, all_to_all: AllToAll) -> None:
        self._rank, self._all_to_all = rank, all_to_all
        # By context, the lengths of the last messages: sent and received, for each worker.
        self._lengths: dict[str, deque[list[list[int]]]] = {}

    def deliver(self, phase: str, messages: Sequence[Sequence[Bytes]], context: str) -> list[Bytes]:
        history = self._lengths.setdefault(context, deque(maxlen=_REMEMBERED))
        room_there, room_here = self._room(history, len(messages))
        lengths = [sum(map(len, pieces)) for pieces in messages]
        overflows = any(length > room for length, room in zip(lengths, room_there, strict=True))
        sizes = [_PREFIX_BYTES + room for room in room_there]
        padded, rests = np.empty(sum(sizes), np.uint8), []
        for slot, pieces, length in zip(split(padded, sizes), messages, lengths, strict=True):
            rests.append(_fill(slot, [np.array([length, overflows]).view(np.uint8), *pieces]))
        expected = [_PREFIX_BYTES + room for room in room_here]
        slots = split(self._all_to_all(phase, padded, sizes, expected), expected)
        told, overflowed = np.array([slot[:_PREFIX_BYTES] for slot in slots]).view(np.int64).T
        history.append([lengths, told.tolist()])
        received = [slot[_PREFIX_BYTES:][:length] for slot, length in zip(slots, told, strict=True)]
        if not overflowed.any():
            return received
        expected = np.maximum(told - room_here, 0).tolist()
        ends = self._all_to_all(phase, np.concatenate(rests), list(map(len, rests)), expected)
        return list(map(np.concatenate, zip(received, split(ends, expected), strict=True)))

    def _room(self, history: deque[list[list[int]]], workers: int) -> list[list[int]]:
        # The second longest, so that one long message does not make the next ones long too.
        usual = np.sort(history, axis=0)[-2] if len(history) > 1 else np.zeros((2, workers), int)
        room = usual + usual // 16 + 32 * np.sqrt(usual).astype(int) + _MIN_ROOM
        room -= room % ALIGNMENT
        room[:, self._rank] = 0
        return list(room.tolist())


def _fill(slot: Bytes, pieces: Sequence[Bytes]) -> Bytes:
    """Copies ``pieces`` into ``slot``, followed by zeros, and returns what does not fit."""
    rests = []
    for piece in pieces:
        count = min(len(piece), len(slot))
        slot[:count] = piece[:count]
        slot = slot[count:]
        rests.append(piece[count:])
    slot[:] = 0
    return np.concatenate(rests)
