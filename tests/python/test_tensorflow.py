"""`headrace.tensorflow.dataset`."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import headrace as hr
from headrace.tensorflow import PADDING, dataset
from helpers import run_python

NESTED = [[[1], [2, 3]], [[4], [5]], []]
TABLE = pa.table(
    {
        "n": NESTED,
        "w": ["é", "b", None],
        "t": [["a"], [], ["b", "c"]],
        "y": [0, 1, 1],
        "z": ["no", None, "yes"],
        "s": [1.0, 2, 3],
    }
)


def test_lists_in_each_form():
    padded, ragged, sparse = (
        next(iter(dataset(hr.Dataset(TABLE, 3), lists=form)))
        for form in ("padded", "ragged", "sparse")
    )
    assert ragged["n"].to_list() == NESTED
    assert ragged["t"].to_list() == [[b"a"], [], [b"b", b"c"]]
    assert padded["n"].numpy().tolist() == ragged["n"].to_tensor(PADDING).numpy().tolist()
    assert padded["t"].numpy().tolist() == ragged["t"].to_tensor().numpy().tolist()
    assert (
        tf.sparse.to_dense(sparse["n"]).numpy().tolist() == ragged["n"].to_tensor().numpy().tolist()
    )
    assert padded["w"].numpy().tolist() == ["é".encode(), b"b", b""]
    with pytest.raises(tf.errors.OpError, match="marks padding"):
        list(dataset(hr.Dataset(pa.table({"x": [[PADDING]]}), 1)))


def test_null_ids_are_marked_and_null_numbers_are_not():
    table = pa.table({name: [5, None] for name in ("id", "filled", "number")})

    def first(fields, ids):
        data = dataset(hr.Dataset(table, 2, fields=fields), ids=ids)
        return [values.tolist() for values in next(data.as_numpy_iterator()).values()]

    fields = ["id", hr.Field("filled", default=0), "number"]
    assert first(fields, ["id", "filled"]) == [[5, PADDING], [5, 0], [5, 0]]
    with pytest.raises(tf.errors.OpError, match='dtype="int64"'):
        first([hr.Field("id", "int32")], ["id"])
    with pytest.raises(hr.DataError, match='no column "di"'):
        first(fields, ["di"])
    with pytest.raises(tf.errors.OpError, match="marks a null"):
        list(dataset(hr.Dataset(pa.table({"id": [PADDING]}), 1), ids=["id"]))


def test_labels_and_weights():
    def first(*arguments, **options):
        features, *rest = next(
            dataset(hr.Dataset(TABLE, 3), *arguments, **options).as_numpy_iterator()
        )
        assert "y" not in features
        return tf.nest.map_structure(np.ndarray.tolist, rest)

    assert first("y") == [[0, 1, 1]]
    assert first(["y", "s"]) == [{"y": [0, 1, 1], "s": [1, 2, 3]}]
    assert first({"out": "y"}, weight="s") == [{"out": [0, 1, 1]}, {"out": [1, 2, 3]}]
    assert first(("y", hr.Label("z")), mask_null_labels=True) == [
        ([0, 1, 1], [0, 0, 1]),
        ([1, 1, 1], [1, 0, 1]),
    ]
    with pytest.raises(tf.errors.OpError, match='"z" has nulls'):
        first(["y", "z"])


def test_it_is_a_real_dataset(parquet):
    paths = [parquet({"x": range(start, start + 10)}) for start in (0, 10)]
    ds = hr.Dataset(paths, 5, shuffle=True)
    data, expected = (
        dataset(ds),
        [batch["x"].tolist() for batch in hr.Dataset(paths, 5, shuffle=True).repeat(2)],
    )
    assert (len(data), data.element_spec) == (4, {"x": tf.TensorSpec([None], tf.int64)})
    composed = data.repeat(2).map(lambda features: features["x"]).batch(8).prefetch(1)
    assert [each.numpy().tolist() for each in composed] == [expected]

    names = tf.data.Dataset.from_tensor_slices(list(map(str, paths)))
    for mixed in (
        dataset(ds, files=names),
        names.interleave(lambda name: dataset(ds, files=name), 2, num_parallel_calls=2),
    ):
        assert sorted(np.concatenate([features["x"] for features in mixed])) == list(range(20))
    mapped = dataset(hr.Dataset(paths, 20, map=lambda batch: {"twice": 2.0 * batch["x"]}))
    assert next(iter(mapped))["twice"].numpy().tolist() == list(range(0, 40, 2))


@pytest.mark.slow
def test_under_a_strategy_and_without_pytorch(parquet):
    code = """
        import sys
        import tensorflow as tf
        import headrace as hr, headrace.keras, headrace.tensorflow
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, devices)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        ds = hr.Dataset(sys.argv[1], 4)
        data = strategy.distribute_datasets_from_function(
            lambda context: headrace.tensorflow.dataset(ds, context=context)
        )
        steps = [[part.numpy().tolist() for part in step["x"].values] for step in data]
        print(steps, "torch" in sys.modules)
    """
    assert run_python(code, parquet({"x": range(7)})) == "[[[0, 1], [2, 3]], [[4, 5], [6]]] False\n"


@pytest.mark.slow
def test_a_script_ends_while_its_pipelines_prefetch(parquet):
    code = """
        import atexit, os, sys, time
        atexit.register(lambda: print(int(next(iter(pipeline()))["x"][0]), flush=True))
        import tensorflow as tf
        import headrace as hr, headrace.tensorflow
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, devices)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

        def pipeline():
            slow = hr.Dataset(sys.argv[1], 1, map=lambda batch: time.sleep(0.01) or batch)
            return headrace.tensorflow.dataset(slow).repeat()

        class FreedDuringShutdown:
            def __del__(self, write=os.write):
                del self.iterators
                write(1, b"freed")

        kept = sys.modules["kept"] = FreedDuringShutdown()
        shared = strategy.distribute_datasets_from_function(lambda _: pipeline().prefetch(10**5))
        kept.iterators = [iter(pipeline().prefetch(10**5)), iter(shared)]
        for each in kept.iterators:
            next(each)
        # An iterator that is an argument leaves a symbolic twin in the traced function.
        step = tf.function(lambda iterator: next(iterator), autograph=False)
        step(kept.iterators[0])
        del kept, each
    """
    assert run_python(code, parquet({"x": range(7, 50)})).split() == ["7", "freed"]
