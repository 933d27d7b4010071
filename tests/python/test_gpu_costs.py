"""What a step on a GPU costs, by counts of kernel items, threads, waits and idle memory."""

import ctypes
import os

import numpy as np
import pytest
import torch

import headrace as hr
from headrace import _core
from helpers import contents, one_table, train_on

pytestmark = pytest.mark.skipif(
    "HEADRACE_TEST_GPU" not in os.environ, reason="make test-cuda runs it"
)
EMULATED = "host" in os.path.basename(os.environ.get("HEADRACE_CUDA_LIBRARY", ""))
BATCH = 100


def tables_of(settings, device="cuda"):
    return hr.Embeddings(
        {f"t{i}": hr.Table(**each, device=device) for i, each in enumerate(settings)},
        {f"x{i}": hr.Feature(f"t{i}", column="x") for i in range(len(settings))},
    )


def step(embeddings, ids):
    found = embeddings.lookup({"x": ids})
    embeddings.backward(found, np.ones_like(found.packed))
    assert embeddings.step()


def cost_of(embeddings, work):
    before = _core.gpu_traffic(embeddings._native)
    work()
    after = _core.gpu_traffic(embeddings._native)
    return {key: after[key] - before[key] for key in after}


def cost_of_steps(embeddings, first_id, steps):
    """Each step brings new ids only."""
    batches = first_id + np.arange(steps * BATCH).reshape(steps, BATCH)
    return cost_of(embeddings, lambda: [step(embeddings, ids) for ids in batches])


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_evicting_costs_the_same_in_a_larger_table(eviction):
    costs = []
    for rows in (5_000, 80_000):
        embeddings = tables_of([{"dim": 1, "max_rows": rows, "eviction": eviction}] * 3)
        for table in embeddings.tables:
            embeddings.write(table, np.arange(rows), np.zeros((rows, 1)))
        cost_of_steps(embeddings, 10**6, 2)
        costs.append(cost_of_steps(embeddings, 10**7, 120))
        assert embeddings.stats()["t2"]["evictions"] == 122 * BATCH
    unbounded = cost_of_steps(tables_of([{"dim": 1}] * 3), 0, 120)
    for cost in costs:
        assert cost["items"] < 3 * unbounded["items"]
        # The NumPy calls wait twice a step: for the vectors and for the norm.
        assert cost["waits"] < 2.5 * 120


def test_expiring_costs_the_same_in_a_larger_table():
    costs = []
    for ttl in (20, 200):
        embeddings = tables_of([{"dim": 1, "ttl_steps": ttl}] * 3)
        cost_of_steps(embeddings, 0, ttl + 2)
        costs.append(cost_of_steps(embeddings, 10**7, 100))
        assert embeddings.stats()["t2"]["rows"] == ttl * BATCH
    assert costs[1]["items"] < 1.8 * costs[0]["items"]
    assert max(cost["waits"] for cost in costs) < 2.5 * 100


@pytest.mark.parametrize(
    "limits",
    [
        {"max_rows": 3000},
        {"max_rows": 3000, "eviction": "lfu"},
        {"ttl_steps": 90},
        {"max_rows": 1500, "ttl_steps": 70, "eviction": "lfu", "admit_after": 2},
        {"max_rows": 2500, "ttl_steps": 70, "eviction": "lfu"},
        {"max_rows": 2500, "ttl_steps": 70},
    ],
    ids=str,
)
def test_the_same_rows_go_as_on_the_host(limits):
    """The tables are many batches large, so that the host lists only some of their rows."""
    both = [one_table(1, device=device, **limits) for device in ("cuda", "cpu")]
    rng = np.random.default_rng(0)
    for number in range(200):
        lookups = [rng.integers(-3000, 3000, 1500 if number == 120 else 40) for _ in range(2)]
        written, erased = rng.integers(-3000, 3000, (2, 30))
        for embeddings in both:
            embeddings.lookup({"x": lookups[0]})
            if number % 9 == 0:
                embeddings.write("t", written, np.ones((30, 1)))
            if number % 13 == 0:
                embeddings.erase("t", erased)
            train_on(embeddings, lookups[1])
        assert np.array_equal(both[0].ids("t"), both[1].ids("t")), number
    assert both[0].stats()["t"]["evictions"] == both[1].stats()["t"]["evictions"] > 500
    assert contents(both[0]) == contents(both[1])


def test_idle_memory_goes_back_to_the_callers_allocator(monkeypatch):
    held = {}

    class Allocator:
        def allocate(self, size):
            if EMULATED:
                block = torch.empty(size, dtype=torch.uint8)
            else:
                with torch.cuda.stream(torch.cuda.ExternalStream(self.stream)):
                    block = torch.empty(size, dtype=torch.uint8, device="cuda")
            held[block.data_ptr()] = block
            return block.data_ptr()

        def release(self, address):
            del held[address]

    monkeypatch.setattr(hr._embedding.gpu.TorchAllocator, "if_present", lambda _: Allocator())
    embeddings = tables_of([{"dim": 2048}])
    for size in (1000, 1500, 2000, 2500, 3000, 5000):
        step(embeddings, np.arange(size) % 10)
    idle = sum(map(len, held.values())) - embeddings.stats()["t0"]["device_bytes"]
    assert 0 < idle < 33 << 20


@pytest.mark.skipif(not EMULATED, reason="its streams are made up")
def test_vectors_are_not_overwritten_while_their_stream_may_read_them():
    embeddings = one_table(64, device="cuda")
    native, ids = embeddings._native, np.arange(1000)
    train_on(embeddings, ids)

    def look_up(stream):
        found = _core.gpu_look_up(native, embeddings.prepare({"x": ids}).native, False, stream)
        return _core.gpu_packed(embeddings._native, found)

    vectors = look_up(1)
    expected, address = vectors.clone(), vectors.data_ptr()
    del vectors
    embeddings.lookup({"x": ids + 1000}, training=False)
    # Like work that is queued on a stream, this reads the memory without keeping it.
    queued = (ctypes.c_float * expected.numel()).from_address(address)
    assert np.array_equal(queued, expected.flatten())
    waits = [cost_of(embeddings, lambda s=stream: look_up(s))["waits"] for stream in (1, 2, 2)]
    assert waits == [0, 1, 0]


@pytest.mark.parametrize(("largest", "id_bits"), [(255, 8), (2**40, 41), (-1, 64)])
def test_the_sort_looks_at_the_bits_that_ids_have(largest, id_bits):
    ours, reference = (tables_of([{"dim": 2}] * 3, device) for device in ("cuda", "cpu"))
    ids = np.array([largest, 0, 127, largest, 1, 0, 127, largest])
    cost = cost_of(ours, lambda: step(ours, ids))
    step(reference, ids)
    assert cost["sorted_bits"] == 3 * len(ids) * (id_bits + 3)
    assert contents(ours) == contents(reference)


def test_narrow_tables_do_not_take_a_wide_ones_lanes():
    ids = np.arange(1000) % 300

    def threads(dims):
        ours, reference = (tables_of([{"dim": d} for d in dims], on) for on in ("cuda", "cpu"))
        cost = cost_of(ours, lambda: step(ours, ids))
        step(reference, ids)
        assert contents(ours) == contents(reference)
        return cost["threads"]

    assert threads([1, 64, 1, 64]) < threads([1, 1]) + threads([64, 64])


def test_unknown_ids_are_counted_by_table():
    embeddings = tables_of([{"dim": 1}] * 3)
    for table, rows in enumerate([0, 70, 1001]):
        embeddings.write(f"t{table}", np.arange(rows), np.ones((rows, 1)))
    embeddings.lookup({"x": np.arange(1001)}, training=False)
    assert [each["ids_unknown"] for each in embeddings.stats().values()] == [1001, 931, 0]
