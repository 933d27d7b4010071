"""The errors that Headrace raises. A message says where, what was found, and what to do."""


class Error(Exception):
    """The base class of all Headrace errors."""

    __module__ = "headrace"


class DataError(Error):
    """Input data is missing, damaged or not what was declared."""

    __module__ = "headrace"


class ColumnCountError(DataError):
    """A text file whose rows do not have one field for each of the names that were given."""


class ConfigError(Error):
    """An argument or option is invalid."""

    __module__ = "headrace"


class CheckpointError(Error):
    """A checkpoint, an export or saved tables cannot be written, or are damaged or do not fit."""

    __module__ = "headrace"


class StoreError(DataError, CheckpointError):
    """An object store cannot be reached, or is failing. The same call may work later.

    It is both a ``DataError`` and a ``CheckpointError``.
    """

    __module__ = "headrace"


class WorkerError(Error):
    """Another worker has failed, cannot be reached, or has made a different collective call."""

    __module__ = "headrace"


class Interrupted(Error):
    """SIGTERM or Ctrl-C ended training. A run with an output has saved a checkpoint first."""

    __module__ = "headrace"


class CapacityError(Error, MemoryError):
    """An embedding table cannot grow any further. It is also a ``MemoryError``."""

    __module__ = "headrace"


def exit_status(error: BaseException) -> int:
    """2 for bad usage, configuration or data, which a restart would meet again, and otherwise 1."""
    may_pass = isinstance(error, MemoryError | WorkerError | Interrupted | StoreError)
    return 2 if isinstance(error, Error) and not may_pass else 1
