"""`headrace.keras` against a dense Keras model. The last test runs these on the other back end."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import ops

import headrace as hr
import headrace.keras
import headrace.tensorflow
from conftest import ROOT
from helpers import contents, finish, run_python, start

tensorflow_only = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="it needs that back end"
)
RNG = np.random.default_rng(0)
IDS, ROWS = 6, RNG.normal(size=(6, 3)).astype(np.float32)
TABLE = pa.table(
    {
        "item": RNG.integers(0, IDS, 22),
        "seen": [RNG.integers(0, IDS, n % 4).tolist() for n in range(22)],
        "a": RNG.normal(size=22),
        "b": RNG.normal(size=22),
    }
)
LOSSES = {"a": "mse", "b": "mse"}


def data(size=4, table=TABLE, **options):
    return headrace.tensorflow.dataset(hr.Dataset(table, size), ["a", "b"], **options)


def new_tables(optimizer=None):
    embeddings = hr.Embeddings(
        {"t": hr.Table(3, optimizer or hr.SGD(0.1))},
        {"item": hr.Feature("t"), "seen": hr.Feature("t", pooling="mean")},
    )
    embeddings.write("t", range(IDS), ROWS)
    return embeddings


class Dense(keras.layers.Layer):
    """The same features from an ordinary weight."""

    def build(self, _):
        self.rows = self.add_weight(ROWS.shape, lambda *_, **__: ROWS)

    def call(self, features):
        seen = ops.cast(ops.equal(features["seen"][..., None], np.arange(IDS)), "float32")
        counts = ops.sum(seen, 1) / ops.maximum(ops.sum(seen, (1, 2))[:, None], 1)
        return {
            "item": ops.matmul(ops.one_hot(features["item"], IDS), self.rows),
            "seen": ops.matmul(counts, self.rows),
        }


def heads():
    return {
        name: keras.layers.Dense(
            1, name=name, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=i)
        )
        for i, name in enumerate("ab")
    }


def functional(layer):
    inputs = {
        "item": keras.Input((), dtype="int64", name="item"),
        "seen": keras.Input((None,), dtype="int64", name="seen"),
    }
    found = layer(inputs)
    joined = keras.layers.Concatenate()([found["item"], found["seen"]])
    return keras.Model(inputs, {name: head(joined) for name, head in heads().items()})


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.lookup, self.heads = layer, heads()

    def call(self, features):
        found = self.lookup(features)
        return {
            name: head(ops.concatenate([found["item"], found["seen"]], 1))
            for name, head in self.heads.items()
        }


def assert_same_history(found, expected, traced):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        # In the loss of one output, Keras weights a batch only if a trace knows its size.
        if not (traced and name.endswith(("a_loss", "b_loss"))):
            assert found[name] == pytest.approx(values, rel=1e-4, abs=1e-5), name


def compiled(build=functional, embeddings=None, inner=None, **options):
    embeddings = embeddings or new_tables()
    model = build(headrace.keras.Embedding(embeddings))
    model.compile(
        headrace.keras.Optimizer(inner or keras.optimizers.SGD(0.1), embeddings),
        loss=LOSSES,
        **options,
    )
    return model, embeddings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "settings", "options"),
    [
        (functional, {}, {}),
        (Subclassed, {}, {"steps_per_execution": 4}),
        (functional, {"clipvalue": 0.1}, {"run_eagerly": True}),
        (functional, {"clipnorm": 0.3}, {}),
        (Subclassed, {"global_clipnorm": 0.5, "loss_scale_factor": 64.0}, {}),
        (
            functional,
            {"gradient_accumulation_steps": 4, "global_clipnorm": 0.5},
            {"steps_per_execution": 3},
        ),
    ],
)
def test_training_equals_a_dense_model(build, settings, options):
    ours, embeddings = compiled(build, inner=keras.optimizers.SGD(0.1, **settings), **options)
    reference = build(dense := Dense())
    reference.compile(keras.optimizers.SGD(0.1, **settings), loss=LOSSES, **options)
    found, expected = (
        model.fit(data(), epochs=2, validation_data=data(7), verbose=0).history
        for model in (ours, reference)
    )
    assert_same_history(found, expected, traced=not options.get("run_eagerly"))
    np.testing.assert_allclose(embeddings.read("t", range(IDS)), dense.rows.numpy(), atol=1e-5)
    np.testing.assert_allclose(
        ours.predict(data(), verbose=0)["b"], reference.predict(data(), verbose=0)["b"], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["callback", "plateau", "schedule"])
def test_the_tables_follow_the_learning_rate(way, tmp_path):
    def inner():
        warming = keras.optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.1, warmup_steps=4)
        return keras.optimizers.SGD(warming if way == "schedule" else 0.1)

    ours, embeddings = compiled(inner=inner())
    reference = functional(dense := Dense())
    reference.compile(inner(), loss=LOSSES)
    for model in (ours, reference):
        callbacks = {
            "callback": [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)],
            "plateau": [keras.callbacks.ReduceLROnPlateau("loss", patience=0, mode="max")],
        }
        model.fit(data(), epochs=3, callbacks=callbacks.get(way), verbose=0)
    np.testing.assert_allclose(embeddings.read("t", range(IDS)), dense.rows.numpy(), atol=1e-5)
    ours.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.optimizer.base_learning_rate == pytest.approx(0.1)


class Described(Subclassed):
    def get_config(self):
        return {}


@pytest.mark.parametrize("build", [functional, Described])
def test_files_and_weights_without_the_tables_are_refused(build, tmp_path):
    model, _ = compiled(build)
    model.predict(data(), verbose=0)
    with pytest.raises(hr.ConfigError, match=r"\.keras"):
        model.save(tmp_path / "m.h5")
    with pytest.raises(hr.ConfigError, match="no tables"):
        model.set_weights([np.array(each) for each in model.get_weights()])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_epochs_after_a_resumed_one_are_whole():
    (model, embeddings), ds = compiled(), hr.Dataset(TABLE, 4)
    next(iter(ds))
    ds.load_state_dict(ds.state_dict())
    model.fit(headrace.tensorflow.dataset(ds, ["a", "b"]).prefetch(1), epochs=3, verbose=0)
    assert embeddings.steps == 5 + 6 + 6


def test_ftrl_equals_keras():
    embeddings, weight = new_tables(hr.Ftrl(0.3, l1=0.1, l2=0.2)), keras.Variable(ROWS)
    optimizer = keras.optimizers.Ftrl(
        0.3, l1_regularization_strength=0.1, l2_regularization_strength=0.2
    )
    for gradient in RNG.normal(size=(3, IDS, 3)).astype(np.float32):
        found = embeddings.lookup({"item": np.arange(IDS), "seen": np.zeros((IDS, 0), np.int64)})
        embeddings.backward(found, {"item": gradient})
        embeddings.step()
        optimizer.apply([ops.convert_to_tensor(gradient)], [weight])
    np.testing.assert_allclose(embeddings.read("t", range(IDS)), weight.numpy(), atol=1e-5)


def test_only_training_makes_rows():
    model, embeddings = compiled(Subclassed)
    unknown = data(table=TABLE.set_column(0, "item", pa.array([2**40 + 1] * 22)))
    model.evaluate(unknown, verbose=0)
    assert embeddings.ids("t").tolist() == list(range(IDS))
    model.fit(unknown, verbose=0)
    assert embeddings.ids("t").tolist() == [*range(IDS), 2**40 + 1]


def test_forgetting_our_optimizer_is_an_error():
    model = functional(headrace.keras.Embedding(new_tables()))
    model.compile("adam", loss=LOSSES)
    with pytest.raises(hr.ConfigError, match=r"headrace\.keras\.Optimizer"):
        model.fit(data(), verbose=0)


def test_a_frozen_layer_and_a_step_that_is_not_finite():
    model, embeddings = compiled()
    with pytest.warns(RuntimeWarning, match="not finite"):
        model.fit(data(22, TABLE.set_column(2, "a", pa.array([np.inf] * 22))), verbose=0)
    assert np.isfinite(model.get_layer("a").kernel.numpy()).all()
    layer = headrace.keras.Embedding(embeddings, trainable=False)
    frozen = functional(layer)
    frozen.compile(headrace.keras.Optimizer(keras.optimizers.SGD(0.1), embeddings), loss=LOSSES)
    frozen.fit(data(), verbose=0)
    assert embeddings.read("t", range(IDS)).tolist() == ROWS.tolist()


def test_early_stopping_restores_the_tables():
    (model, embeddings), seen = compiled(), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(contents(embeddings)))
    model.fit(
        data(),
        epochs=9,
        verbose=0,
        callbacks=[
            note,
            keras.callbacks.EarlyStopping(
                "loss", mode="max", patience=2, restore_best_weights=True
            ),
        ],
    )
    assert contents(embeddings) == seen[0] != seen[2] == seen[-1]


@pytest.mark.slow
def test_saving_includes_the_tables(tmp_path):
    model, embeddings = compiled(
        embeddings=new_tables(hr.Adam(0.1)), inner=keras.optimizers.Adam(clipvalue=0.2)
    )
    model.fit(data(), verbose=0)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    other, others = compiled(embeddings=new_tables(hr.Adam(0.1)))
    other.load_weights(tmp_path / "m.weights.h5")
    assert contents(others) == contents(embeddings)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (
        loaded.fit(data(), epochs=2, verbose=0).history
        == model.fit(data(), epochs=2, verbose=0).history
    )


def test_a_null_is_no_id():
    table = pa.table(
        {
            "first": [1, None, 0],
            "second": [None, "a", "a"],
            "w": [2.0, 3, 4],
            "count": [None, 1, 2],
            "y": [1.0, 2, 3],
        }
    )
    fields = ["first", hr.Field("second", hash=True), "w", "count", "y"]
    features = {name: hr.Feature("t", weights="w") for name in ("first", "second")}
    ours, expected = (hr.Embeddings({"t": hr.Table(1, hr.SGD(0.1))}, features) for _ in range(2))
    ds = headrace.tensorflow.dataset(hr.Dataset(table, 3, fields=fields), "y")
    inputs = {
        name: keras.Input((), dtype=spec.dtype.name, name=name)
        for name, spec in ds.element_spec[0].items()
    }
    vectors = headrace.keras.Embedding(ours)({name: inputs[name] for name in (*features, "w")})
    count = ops.cast(inputs["count"], "float32")[:, None]
    model = keras.Model(inputs, vectors["first"] + vectors["second"] + count)
    model.compile(headrace.keras.Optimizer(keras.optimizers.SGD(), ours), "mse")
    model.fit(ds, verbose=0)

    [batch] = hr.Dataset(table, 3, fields=fields)
    found = expected.lookup(batch)
    errors = found.packed.sum(axis=1) + batch["count"] - batch["y"]
    expected.backward(found, np.repeat(2 * errors[:, None] / 3, 2, axis=1))
    expected.step()
    ids = expected.ids("t")
    assert (ours.ids("t").tolist(), len(ids)) == (ids.tolist(), 3)
    np.testing.assert_allclose(ours.read("t", ids), expected.read("t", ids), atol=1e-5)


def test_a_mask():
    features = next(iter(data().as_numpy_iterator()))[0]
    assert ops.convert_to_numpy(headrace.keras.mask(features["seen"], 2)).sum(axis=1).tolist() == [
        0,
        1,
        2,
        2,
    ]


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize(
    ("lists", "wrap"),
    [("ragged", tf.function), ("sparse", tf.function), ("padded", lambda step: step)],
)
def test_a_gradient_tape(lists, wrap):
    (fitted, expected), (model, embeddings) = compiled(Subclassed), compiled(Subclassed)
    fitted.fit(data(), verbose=0)
    model(next(iter(data()))[0])

    @wrap
    def step(features, labels):
        with tf.GradientTape() as tape:
            outputs = model(features, training=True)
            loss = sum(
                tf.reduce_mean((outputs[name][:, 0] - tf.cast(labels[name], tf.float32)) ** 2)
                for name in labels
            )
        model.optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )

    for batch in data(lists=lists):
        step(*batch)
    np.testing.assert_allclose(
        embeddings.read("t", range(IDS)), expected.read("t", range(IDS)), atol=1e-5
    )


@pytest.mark.slow
@tensorflow_only
def test_stock_tensorflow_serves_an_export(tmp_path):
    columns = {
        "item": [None, 2**63 - 1, 5],
        "seen": [[1, -9, 2**40], [], [2]],
        "w": [[1.0, 2, 3], [], [4]],
        "visits": [[[1], [2, 3]], [], [[4], [5], [1]]],
    }
    features = {
        "item": hr.Feature("t"),
        "seen": hr.Feature("t", pooling="sqrtn", weights="w", max_length=2),
        "hashed": hr.Feature("fixed", column="seen", pooling=None, max_length=2),
        "visits": hr.Feature("t", pooling=None, inner_pooling="mean", max_length=2),
        "all": hr.Feature("t", column="visits", pooling="mean"),
    }
    embeddings = hr.Embeddings({"t": hr.Table(2), "fixed": hr.Table(2, fixed_rows=1000)}, features)
    [batch] = hr.Dataset(pa.table(columns), 3)
    embeddings.lookup(batch)
    embeddings.erase("t", [5])
    embeddings.write("t", [0, headrace.keras.PADDING], np.ones((2, 2)))
    ds = headrace.tensorflow.dataset(hr.Dataset(pa.table(columns), 3))
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)
        for name, spec in ds.element_spec.items()
    }
    model = keras.Model(inputs, headrace.keras.Embedding(embeddings)(inputs))
    headrace.keras.export(model, tmp_path / "saved", ds.element_spec)
    np.savez(tmp_path / "rows.npz", **next(ds.as_numpy_iterator()))
    code = """
        import json, sys
        sys.modules["headrace"] = None
        import numpy as np, tensorflow as tf
        serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
        print(json.dumps({k: v.numpy().tolist() for k, v in serve(**np.load(sys.argv[2])).items()}))
    """
    served, predicted = (
        json.loads(run_python(code, tmp_path / "saved", tmp_path / "rows.npz")),
        model.predict(ds, verbose=0),
    )
    for name, vectors in embeddings.lookup(batch, training=False).items():
        np.testing.assert_allclose(served[name], vectors, atol=1e-7)
        np.testing.assert_allclose(predicted[name], vectors, atol=1e-7)
    with pytest.raises(hr.ConfigError, match=r"headrace\.keras\.export"):
        model.export(tmp_path / "stock")


def fit_until_stopped():
    """The last batch leaves a worker without rows."""
    options = {
        "metrics": {"a": [keras.metrics.MeanAbsoluteError()]},
        "inner": keras.optimizers.SGD(0.1, clipnorm=0.5, gradient_accumulation_steps=2),
    }
    model, embeddings = compiled(**options)
    stopping = keras.callbacks.EarlyStopping(
        "val_loss", mode="max", patience=2, restore_best_weights=True
    )
    history = model.fit(
        data(7), epochs=9, validation_data=data(5), callbacks=[stopping], verbose=0
    ).history
    return {"rows": embeddings.read("t", range(IDS)).ravel().tolist(), **history}


@pytest.mark.slow
def test_several_workers():
    expected = fit_until_stopped()
    results = [
        json.loads(line) for line in finish(start("run", "--workers", 2, __file__)).splitlines()
    ]
    assert results[0] == results[1]
    assert_same_history(results[0], expected, traced=True)
    assert len(expected["loss"]) == 3


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("name", ["keras_two_labels", "keras_dcn_v2", "jax_step"])
def test_examples(clicks, tmp_path, name):
    source = clicks / "train.parquet"
    if name == "keras_dcn_v2":
        numbers = RNG.integers(0, 9, (3000, 39))
        np.savetxt(
            source := tmp_path / "synthetic.tsv",
            np.column_stack([numbers[:, 0] // 5, numbers]),
            "%d",
            "\t",
        )
    output = subprocess.run(
        [sys.executable, ROOT / f"examples/{name}.py", source],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert output.returncode == 0, output.stderr
    assert float(output.stdout.split()[-1]) > 0.7


@pytest.mark.slow
@tensorflow_only
def test_the_torch_back_end():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        Path(__file__),
    ]
    result = subprocess.run(
        command,
        env=os.environ | {"KERAS_BACKEND": "torch"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout


if __name__ == "__main__":
    print(json.dumps(fit_until_stopped()) + "\n", end="")
