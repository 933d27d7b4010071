import copy
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import headrace as hr
from headrace._storage.durable import locked
from headrace._storage.sealed import seal, unseal
from helpers import contents, one_table, train_on

MANIFEST = "tables.manifest.json"


def declare():
    tables = {
        "adam": hr.Table(3, hr.Adam(0.1), admit_after=2, ttl_steps=4),
        "half": hr.Table(5, hr.Ftrl(0.1), max_rows=40, eviction="lfu", dtype="bfloat16"),
        "plain": hr.Table(1, hr.RowWiseAdagrad(0.1)),
        "lazy": hr.Table(2, hr.Proximal(0.01, l2=0.1), max_rows=70),
        "unused": hr.Table(2),
    }
    return hr.Embeddings(
        tables, {name: hr.Feature(name, column="x") for name in list(tables)[:4]}, seed=3
    )


def train(embeddings, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        train_on(embeddings, rng.integers(-50, 50, 30), rng.standard_normal())
    return embeddings


def assert_same_future(a, b):
    """Optimizer state, counts and ages show only in what happens next."""
    assert a.steps == b.steps
    for step in range(100, 108):
        assert contents(a) == contents(b)
        train(a, [step])
        train(b, [step])


def loaded(folder):
    embeddings = declare()
    embeddings.load(folder)
    return embeddings


def test_a_loaded_save_trains_on_bit_for_bit(tmp_path):
    original = train(declare(), range(10))
    original.save(tmp_path)
    used = train(declare(), range(50, 53))
    used.load(tmp_path)
    assert_same_future(original, used)
    assert_same_future(hr.Embeddings.open(tmp_path, writable=True), loaded(tmp_path))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_copies_and_pickles_are_whole(clone):
    original = train(declare(), range(5))
    original.set_lr("adam", 0.5)
    assert_same_future(clone(original), original)


def test_parts_are_safetensors_files_cut_by_hash(tmp_path):
    embeddings, ids = one_table(1, hr.SGD(1)), np.arange(1_200_000)
    embeddings.write("t", ids, ids[:, None])
    embeddings.save(tmp_path)
    parts = json.loads((tmp_path / MANIFEST).read_text())["tables"]["t"]["parts"]
    assert len(parts) == 3
    seen = []
    for part in parts:
        tensors = safetensors.numpy.load_file(tmp_path / part["file"])
        assert np.array_equal(tensors["weights"][:, 0], tensors["ids"])
        hashes = tensors["ids"].view(np.uint64)
        hashes = (hashes ^ (hashes >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        hashes = (hashes ^ (hashes >> 27)) * np.uint64(0x94D049BB133111EB)
        hashes ^= hashes >> 31
        assert int(part["first_hash"], 16) <= hashes[0] <= hashes[-1] <= int(part["last_hash"], 16)
        assert (hashes[1:] > hashes[:-1]).all()
        seen.append(tensors["ids"])
    assert np.array_equal(np.sort(np.concatenate(seen)), ids)
    for writable in (False, True):
        opened = hr.Embeddings.open(tmp_path, writable=writable)
        assert np.array_equal(opened.read("t", ids)[:, 0], ids)


@pytest.mark.parametrize("threads", [1, 5])
def test_parts_load_side_by_side_with_their_candidates(tmp_path, threads):
    def declared():
        table = hr.Table(1, hr.SGD(1), admit_after=2, max_candidates=10**6)
        return hr.Embeddings({"t": table}, {"x": hr.Feature("t")}, threads=threads)

    saved, loaded, ids = declared(), declared(), np.arange(1_100_000)
    saved.write("t", ids[::2], ids[::2, None])
    saved.lookup({"x": ids[1::2]})
    saved.save(tmp_path)
    loaded.load(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    np.testing.assert_array_equal(loaded.read("t", ids[::2]), ids[::2, None])
    loaded.lookup({"x": np.arange(1_200_000)})
    np.testing.assert_array_equal(loaded.ids("t"), ids)


def unmix(value):
    """The inverse of SplitMix64's finaliser."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        value ^= value >> shift ^ value >> 2 * shift
        value = value * pow(factor, -1, 2**64) % 2**64
    return value


@pytest.mark.parametrize("offset", [0, 0x9E3779B97F4A7C15], ids=["in_files", "in_the_index"])
def test_ids_whose_hashes_crowd_at_the_end(tmp_path, offset):
    ids = [(unmix(2**64 - 1 - i) - offset) % 2**64 for i in range(3000)]
    ids = np.array(ids, np.uint64).view(np.int64)
    saved, loaded = one_table(1), one_table(1)
    saved.write("t", ids, np.arange(3000)[:, None])
    saved.save(tmp_path)
    loaded.load(tmp_path)
    assert loaded.stats()["t"]["rows"] == 3000
    np.testing.assert_array_equal(loaded.read("t", ids), np.arange(3000)[:, None])


def flip(position):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[position] ^= 1
        path.write_bytes(content)

    return damage


@pytest.mark.parametrize(
    "damage",
    [os.remove, flip(20), flip(-3), lambda path: os.truncate(path, path.stat().st_size - 1)],
)
def test_any_damaged_file_is_named_and_nothing_is_loaded(tmp_path, damage):
    train(declare(), range(10)).save(tmp_path / "good")
    victim = train(declare(), [77])
    for name in os.listdir(tmp_path / "good"):
        shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True)
        damage(tmp_path / "bad" / name)
        for use in (victim.load, hr.Embeddings.open):
            with pytest.raises(hr.CheckpointError, match=name):
                use(tmp_path / "bad")
    assert_same_future(victim, train(declare(), [77]))


def test_a_write_that_fails_at_any_size_leaves_the_previous_save(tmp_path):
    embeddings = train(declare(), range(3))
    embeddings.save(tmp_path)
    saved, files = contents(embeddings), set(os.listdir(tmp_path))
    train(embeddings, range(3, 9))
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    failed = set()
    for size in range(0, 100_000, 150):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
        try:
            embeddings.save(tmp_path)
            break
        except hr.CheckpointError as error:
            failed.add("part" if ".safetensors" in str(error) else "manifest")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        assert set(os.listdir(tmp_path)) == files
        assert contents(loaded(tmp_path)) == saved
    assert failed == {"part", "manifest"}
    assert_same_future(loaded(tmp_path), embeddings)


@pytest.mark.parametrize("delay", [0.001, 0.02, 0.05, 0.11])
def test_a_killed_saver_leaves_one_whole_save(tmp_path, delay):
    code = """if True:
        import itertools, sys, numpy as np, headrace as hr
        emb = hr.Embeddings({"a": hr.Table(4), "b": hr.Table(4)}, {})
        for version in itertools.count():
            for name in "ab":
                emb.write(name, np.arange(30_000), np.full((30_000, 4), version))
            emb.save(sys.argv[1])
            print(flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as saver:
        saver.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            saver.wait(delay)
        saver.send_signal(signal.SIGKILL)
    embeddings = hr.Embeddings.open(tmp_path, writable=True)
    assert len(np.unique([embeddings.read(name, np.arange(30_000)) for name in "ab"])) == 1
    embeddings.save(tmp_path)
    assert len(os.listdir(tmp_path)) == 3


def test_a_save_during_training_holds_exactly_one_step(tmp_path):
    embeddings = one_table(1, hr.SGD(1), initializer=hr.Constant())
    train_on(embeddings, range(5000))
    trainer = threading.Thread(
        target=lambda: [train_on(embeddings, range(5000)) for _ in range(200)]
    )
    trainer.start()
    for _ in range(5):
        embeddings.save(tmp_path)
        saved = hr.Embeddings.open(tmp_path)
        assert (saved.read("t", range(5000)) == -saved.steps).all()
    trainer.join()


@pytest.fixture
def chain(tmp_path):
    embeddings = train(declare(), range(6))
    embeddings.save(tmp_path / "0")
    for delta in (1, 2, 3):
        embeddings.erase("plain", np.arange(-20, 10 * delta))
        train(embeddings, range(10 * delta, 10 * delta + 2))
        embeddings.write("unused", [delta], [[delta, delta]])
        embeddings.save(tmp_path / str(delta), parent=tmp_path / str(delta - 1))
    return embeddings


def test_replayed_deltas_equal_the_tables(tmp_path, chain):
    tables = json.loads((tmp_path / "3" / MANIFEST).read_text())["tables"]
    assert [part["rows"] for part in tables["unused"]["parts"]] == [1]
    assert_same_future(loaded(tmp_path / "3"), chain)


def test_a_chain_goes_on_after_loading_and_can_be_listed_after_moving(tmp_path, chain):
    resumed = train(loaded(tmp_path / "3"), [40])
    resumed.save(tmp_path / "4", parent=tmp_path / "3")
    (tmp_path / "2").rename(tmp_path / "moved")
    assert_same_future(loaded([tmp_path / name for name in ("0", "1", "moved", "3", "4")]), resumed)


def test_a_broken_chain_is_refused(tmp_path, chain):
    with pytest.raises(hr.CheckpointError, match="not a delta of"):
        loaded([tmp_path / name for name in "013"])
    with pytest.raises(hr.CheckpointError, match="last saved"):
        chain.save(tmp_path / "4", parent=tmp_path / "1")
    with pytest.raises(hr.CheckpointError, match="builds on"):
        chain.save(tmp_path / "1", parent=tmp_path / "3")
    chain.save(tmp_path / "2")
    with pytest.raises(hr.CheckpointError, match="not a delta of"):
        loaded(tmp_path / "3")
    shutil.rmtree(tmp_path / "2")
    with pytest.raises(hr.CheckpointError, match="without its parent"):
        loaded(tmp_path / "3")


def test_mapped_tables_answer_like_the_original_and_refuse_changes(tmp_path):
    original = train(declare(), range(10))
    original.save(tmp_path)
    mapped, batch = hr.Embeddings.open(tmp_path), {"x": np.arange(-60, 60)}
    assert contents(mapped) == contents(original)
    assert np.array_equal(
        mapped.lookup(batch).packed, original.lookup(batch, training=False).packed
    )
    for change in (lambda: mapped.write("plain", [1], [[1]]), lambda: mapped.erase("plain", [1])):
        with pytest.raises(hr.ConfigError, match="read-only"):
            change()


def test_other_declarations(tmp_path):
    saved = one_table(2, hr.Adam(1))
    train_on(saved, [1, 2])
    saved.save(tmp_path)
    with pytest.raises(hr.CheckpointError, match="dim 2"):
        one_table(3, hr.Adam(1)).load(tmp_path)
    other = hr.Embeddings({"t": hr.Table(2, hr.SGD(1)), "new": hr.Table(2)}, {})
    with pytest.raises(hr.CheckpointError, match="partial=True"):
        other.load(tmp_path)
    with pytest.raises(hr.CheckpointError, match="optimizer_state=False"):
        other.load(tmp_path, partial=True)
    other.load(tmp_path, partial=True, optimizer_state=False)
    assert contents(other) == {**contents(saved), "new": {}}


def test_declarations_come_back_as_they_were(tmp_path):
    tables = {
        'zü"': hr.Table(2, hr.SGD(1e-300), initializer=hr.Uniform(0.1, 0.7), replicated=False),
        "a": hr.Table(1, initializer=hr.Constant(2), fixed_rows=7, id_mapping="modulo"),
    }
    features = {"y": hr.Feature("a", column="x", weights="w"), "b": hr.Feature("a", pooling=None)}
    folder = tmp_path / "not UTF-8 \udcff"
    hr.Embeddings(tables, features, seed=2**64 - 1).save(folder)
    opened = hr.Embeddings.open(folder, writable=True)
    assert list(opened.tables.items()) == list(tables.items())
    assert list(opened.features.items()) == list(features.items())
    with pytest.raises(hr.CheckpointError, match="fixed_rows=7 and id_mapping='modulo'"):
        hr.Embeddings({"a": hr.Table(1)}, {}).load(folder, partial=True)


def test_a_signal_ends_the_wait_for_another_writer(tmp_path):
    embeddings = declare()
    embeddings.save(tmp_path)

    def interrupt(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with locked(tmp_path, exclusive=True):
            for call in (embeddings.save, embeddings.load):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                with pytest.raises(TimeoutError):
                    call(tmp_path)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    embeddings.load(tmp_path)


def test_sealed_files_of_older_versions_open_and_newer_ones_do_not():
    for version in (1, 2):
        assert unseal("file", seal("kind", version, {}), "kind", 2)["version"] == version
    for kind, version in (("kind", 3), ("kind", 0), ("other", 1)):
        with pytest.raises(hr.CheckpointError, match=f"file has the format {kind} {version}"):
            unseal("file", seal(kind, version, {}), "kind", 2)
