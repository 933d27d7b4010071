"""What several test files need."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import headrace as hr

# Runs the tables' tests through a GPU: with tables on it ("cuda"), with a few hot rows on it
# ("hot"), or with only the pooling there ("host"). on_workers.py takes several, with commas.
PLACEMENTS = os.environ.get("HEADRACE_TEST_TABLES", "").split(",")
PLACEMENT = PLACEMENTS[0] or None
on_the_cpu_only = pytest.mark.skipif(PLACEMENT is not None, reason="it is about the host's memory")
EMULATED = "host" in os.path.basename(os.environ.get("HEADRACE_CUDA_LIBRARY", ""))
_plain_init = hr.Embeddings.__init__


def _takes_own_gpu():
    """Where there are enough, so that NCCL connects the workers. Eight are emulated."""
    if not PLACEMENT or hr.world_size() == 1:
        return False
    if EMULATED:
        return hr.world_size() % 2 == 0  # The others share one, so that both ways are tried.
    import torch

    if torch.cuda.device_count() < hr.world_size():
        return False
    torch.cuda.set_device(hr.rank())
    return True


OWN_GPU = _takes_own_gpu()


def _placed(table, sharded):
    # Tables that are about to be mapped from files stay on the host.
    if not isinstance(table, hr.Table) or PLACEMENT == "host" or (table.frozen and not sharded):
        return table
    is_hot = PLACEMENT == "hot" or table.spill_folder
    return dataclasses.replace(
        table,
        device="cuda" if OWN_GPU else "cuda:0",
        device_memory=3 * (table._row_bytes + 24) if is_hot else None,
    )


def _placing_init(self, tables, *arguments, **options):
    placed = {name: _placed(table, options.get("sharded", True)) for name, table in tables.items()}
    _plain_init(self, placed, *arguments, **options)
    self._tables = dict(tables)
    self._use_gpu(hr.rank() if OWN_GPU else 0)


if PLACEMENT:
    hr.Embeddings.__init__ = _placing_init


def ragged(lists, dtype=np.int64):
    offsets = []
    while not offsets or (lists and isinstance(lists[0], list)):
        offsets.append([0, *itertools.accumulate(map(len, lists))])
        lists = list(itertools.chain.from_iterable(lists))
    return hr.Ragged(np.array(lists, dtype), offsets)


def to_list(column):
    return column.to_list() if isinstance(column, hr.Ragged) else column.tolist()


def read_all(source, batch_size=7, **options):
    """Every column of an epoch, as a list."""
    dataset = hr.Dataset(source, batch_size, **options)
    columns = {name: [] for name in dataset.schema}
    for batch in dataset:
        for name, values in columns.items():
            values += to_list(batch[name])
    return columns


@contextlib.contextmanager
def bytes_read():
    """Gives a function that tells, afterwards, how many bytes this process read in the block."""

    def so_far():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    start = so_far()
    yield lambda: end - start
    end = so_far()


def one_table(dim=2, *arguments, threads=None, **options):
    """A table "t" that the feature "x" reads."""
    table = hr.Table(dim, *arguments, **options)
    return hr.Embeddings({"t": table}, {"x": hr.Feature("t")}, threads=threads)


def train_on(embeddings, ids, gradient=1.0, **step_options):
    found = embeddings.lookup({"x": np.asarray(ids, np.int64)})
    embeddings.backward(found, np.full(found.packed.shape, gradient, np.float32))
    return embeddings.step(**step_options)


def contents(embeddings):
    return {
        name: dict(zip(ids.tolist(), embeddings.read(name, ids).tolist(), strict=True))
        for name in embeddings.tables
        for ids in [embeddings.ids(name)]
    }


def model_in(run):
    """The dense weights and all rows of a run's model, as bytes and lists."""
    return (run / "model/dense.safetensors").read_bytes(), contents(
        hr.Embeddings.open(run / "model/tables")
    )


def start(*arguments, prefix=(), **options):
    """`headrace ARGUMENT...` in a process of its own."""
    command = [*prefix, sys.executable, "-m", "headrace", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, status=0):
    """Its output, or else its message."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors if status else output


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def isolated(*command):
    """The command in a network namespace of its own, which has nothing but loopback."""
    prefix = ["unshare", "--map-root-user", "--net"]
    if (
        not shutil.which("ip")
        or not shutil.which("unshare")
        or subprocess.run([*prefix, "true"]).returncode
    ):
        pytest.skip("it needs iproute2 and leave to make network namespaces")
    return [*prefix, "sh", "-c", 'ip link set lo up && exec "$@"', "-", *map(str, command)]


def run_python(code, *arguments, **options):
    """The output of `code` in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
