"""A scratch DuckDB database, which spills to its own folder and reaches nothing else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from headrace._errors import CheckpointError

# With less for each thread, DuckDB's sorts and joins run out of memory instead of spilling.
MIN_BYTES_PER_THREAD = 128 << 20
_SECONDS_BETWEEN_INTERRUPTS = 0.05
_Result = TypeVar("_Result")


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, thread: ThreadPoolExecutor) -> None:
        self._connection, self._thread = connection, thread

    def _call(self, work: Callable[[], _Result]) -> _Result:
        """On another thread, because this one would see no signal until a long task had ended."""
        running = self._thread.submit(work)
        try:
            # A signal may be delivered to another thread, which does not end an unbounded wait.
            while not wait([running], _SECONDS_BETWEEN_INTERRUPTS).done:
                pass
            return running.result()
        finally:
            while not running.done():
                self._connection.interrupt()
                wait([running], _SECONDS_BETWEEN_INTERRUPTS)

    def run(self, query: str) -> None:
        self._call(lambda: self._connection.execute(query))

    def row(self, query: str) -> tuple[Any, ...]:
        """The first row of the result, or an empty tuple."""
        return next(iter(self._call(lambda: self._connection.execute(query).fetchall())), ())

    def count(self, rows: str) -> int:
        """``rows`` is what follows FROM."""
        return int(self.row(f"SELECT count(*) FROM {rows}")[0])

    def batches(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        """All but the last have exactly ``rows``. No other query may run until they are used up.

        DuckDB's own batches end wherever a thread's share of the work does.
        """
        held: list[pa.RecordBatch] = []
        reader = self._call(lambda: iter(self._connection.sql(query).to_arrow_reader(rows)))
        while (batch := self._call(lambda: next(reader, None))) is not None:
            held.append(batch)
            if sum(map(len, held)) >= rows:
                joined = pa.concat_batches(held)
                held = [joined.slice(rows)]
                yield joined.slice(0, rows)
        if any(map(len, held)):
            yield pa.concat_batches(held)

    def append(self, name: str, table: pa.Table) -> None:
        """Creates the table if it is new."""
        self._connection.register("incoming", table)
        self.run(f"CREATE TABLE IF NOT EXISTS {name} AS FROM incoming LIMIT 0")
        self.run(f"INSERT INTO {name} FROM incoming")
        self._connection.unregister("incoming")


@contextlib.contextmanager
def scratch_database(folder: Path, memory_limit: int, threads: int | None) -> Iterator[Database]:
    """Raises ``MemoryError``, and ``CheckpointError`` if the disk fails."""
    cores = threads or len(os.sched_getaffinity(0))
    # The folder's own name may hold quotes, or not be UTF-8.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    alias = f"/proc/self/fd/{descriptor}"
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": f"{alias}/spill",
        "memory_limit": f"{memory_limit}B",
        "threads": max(1, min(cores, memory_limit // MIN_BYTES_PER_THREAD)),
    }
    try:
        with duckdb.connect(config=settings) as connection, ThreadPoolExecutor(1) as thread:
            # Nothing here outlives a crash, so it needs no write-ahead log.
            connection.execute(f"ATTACH '{alias}/scratch.duckdb' (RECOVERY_MODE no_wal_writes)")
            connection.execute("USE scratch")
            # Every query that needs an order asks for one.
            connection.execute("SET preserve_insertion_order = false")
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET TimeZone = 'UTC'")
            connection.execute("SET enable_external_access = false")
            connection.execute("PRAGMA disable_checkpoint_on_shutdown")
            yield Database(connection, thread)
    except duckdb.OutOfMemoryException as error:
        reason = str(error).splitlines()[0]
        raise MemoryError(f"{reason} Raise --memory-limit, or make room on the disk.") from None
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        raise CheckpointError(f"cannot write scratch files in {folder}: {error}") from None
    finally:
        os.close(descriptor)
