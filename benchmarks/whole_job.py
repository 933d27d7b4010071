"""`headrace train` beside DeepCTR-Torch and Vowpal Wabbit: `whole_job.py PEERS_PYTHON`."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from command import process_seconds, time_training
from workloads import WORKLOADS, make

PEER = [sys.argv[1], Path(__file__).with_name("peer_job.py")]
DATA, ROWS = make("criteo")[0].parent, WORKLOADS["criteo"].rows


def beside_deepctr(folder: str) -> None:
    """From files to a saved DeepFM, in one epoch. Each side's process is timed whole."""
    ours = time_training("deepfm").one_epoch_seconds
    theirs = process_seconds(*PEER, "deepctr", DATA, folder)
    print(f"deepfm ({theirs / ours:.1f}x): headrace {ours:.1f} s, DeepCTR-Torch {theirs:.1f} s")


def beside_vowpal_wabbit(folder: str) -> None:
    """Each side's rate is that of two more epochs. Writing the peer's cache is not timed."""
    process_seconds(*PEER, "vw-cache", DATA, folder)
    ours = time_training("wide_deep").rows_per_second
    one, three = (
        min(process_seconds(*PEER, "vw", passes, folder) for _ in range(2)) for passes in (1, 3)
    )
    theirs = 2 * ROWS / (three - one)
    print(
        f"wide_deep ({ours / theirs:.2f}x): headrace {ours / 1e3:,.0f}k/s, Vowpal Wabbit's linear "
        f"model {theirs / 1e3:,.0f}k/s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        beside_vowpal_wabbit(scratch)
        beside_deepctr(scratch)
