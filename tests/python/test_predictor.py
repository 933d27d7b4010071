"""`hr.Predictor` and its C++ counterpart, against the lookups that training makes."""

import collections
import copy
import gc
import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from conftest import ROOT
from headrace._cli.main import main
from headrace._recipe import requests
from headrace._storage.sealed import seal

BUILD = ROOT / "build" / "dev"
STORED = ROOT / "tests/python/stored"
CONFIG = """
labels: [click]
model: {name: din, dim: 6}
table: {admit_after: 1}
tables: {shop: {fixed_rows: 5}}
features:
  user: id
  item: id
  shop: {type: id, default: none}
  tags: {type: id, lists: true, pooling: sqrtn}
  seen: {type: history, target: item, max_length: 3}
  price: {type: number, minimum: -1}
  age: {type: number, default: 30.5}
  cost: {type: id, column: price, round: true}
  at: time
  taste: {type: vector, length: 2}
  geo.city: id
  user_item: {columns: [user, item]}
  tag_price: {columns: [tags, price, seen]}
  user_at: {columns: [user, at]}
"""


def log(rows, seed, items=20):
    rng = np.random.default_rng(seed)

    def lists(longest):
        return [rng.integers(0, items, n).tolist() for n in rng.integers(0, longest, rows)]

    return pa.table(
        {
            "user": rng.integers(0, 30, rows),
            "item": pa.array(rng.integers(0, items, rows), mask=rng.random(rows) < 0.1),
            "shop": rng.choice(np.array(["a", "b", "é", None]), rows).tolist(),
            "tags": lists(4),
            "seen": lists(6),
            "price": rng.normal(size=rows) * 3,
            "age": pa.array(rng.integers(18, 80, rows), mask=rng.random(rows) < 0.2),
            "at": rng.integers(1_700_000_000, 1_701_000_000, rows),
            "taste": rng.normal(size=(rows, 2)).tolist(),
            "geo": [{"city": int(city)} for city in rng.integers(0, 4, rows)],
        }
    )


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictor")
    rows = log(1000, 0)
    clicks = pa.array(rows["user"].to_numpy() % 2)
    pq.write_table(rows.append_column("click", clicks), folder / "train.parquet")
    (folder / "config.yaml").write_text(CONFIG)
    train = ["train", folder / "config.yaml", "--data", folder / "train.parquet"]
    for words in (
        [*train, "--epochs", 1, "--output", folder / "run"],
        ["export", folder / "run", "--output", folder / "export"],
    ):
        assert main(list(map(str, words))) == 0
    return folder / "export"


@pytest.fixture(scope="module")
def predictor(export):
    return hr.Predictor(export, threads=2)


def reference(predictor, rows):
    """Python matches the columns and converts each value, and Embeddings.lookup() pools."""
    model = predictor._model
    columns = requests.columns_of(rows, model.encoder.fields)
    plain = {
        field.source_column: [x.tolist() if isinstance(x, np.ndarray) else x for x in cells]
        for field, cells in zip(model.encoder.fields, columns, strict=True)
    }
    return np.concatenate([model.score(x)[:, 0] for x in model.encoder.batches(plain, 2048, 1)])


def outcome(score, *arguments):
    try:
        found = score(*arguments)
    except hr.DataError as error:
        return str(error)
    return (found["click"] if isinstance(found, dict) else found).tolist()


@pytest.mark.parametrize("count", [1, 7, 2049])
def test_every_container_gives_the_scores_of_the_trainers_lookup(predictor, count):
    table = log(count, 1, items=25)
    flat = table.flatten()
    expected = reference(predictor, flat.to_pydict())
    assert len(set(expected)) > count // 2
    for rows in (
        flat.to_pydict(),
        flat.to_pylist(),
        tuple(dict(reversed(row.items())) | {"unread": object()} for row in flat.to_pylist()),
        [{k: v for k, v in row.items() if v is not None} for row in flat.to_pylist()],
        [{f" {k.upper()}": v for k, v in row.items()} for row in flat.to_pylist()],
        {name: flat[name].to_numpy() for name in flat.column_names},
        {name: flat[name] for name in flat.column_names} | {3: "unread"},
        collections.OrderedDict(flat.to_pydict()),
        table.to_pydict(),
        table.to_pylist(),
        table.to_pandas(),
        table,
    ):
        np.testing.assert_array_equal(predictor.predict(rows)["click"], expected)


def test_lists_longer_than_one_read(predictor):
    rows = {"tags": [list(range(25)) * 30, [], [3] * 256], "seen": [[1] * 600, None, [2]]}
    np.testing.assert_array_equal(predictor.predict(rows)["click"], reference(predictor, rows))


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefd", ">i4", ">f4", "U24", "O"])
def test_arrays_give_the_scores_and_errors_of_their_values(predictor, dtype):
    values = [0, 1, 3, 19, -3, 0.1, 2.7, 1e-9, 2**24, 1_700_000_000, 2**63, np.nan, np.inf]
    with np.errstate(all="ignore"):
        typed = np.array(values).astype(dtype)
    pairs = np.stack([typed, typed[::-1]], 1)
    columns = [typed, typed[3::-1], typed[:4], pairs[:4], pairs[:4].T, list(pairs[:4]), pairs[None]]
    columns += [typed[index : index + 1] for index in range(len(typed))]
    columns += [np.ma.masked_array(typed[:2], [True, False]), typed[:1].reshape(())]
    for name in ("item", "shop", "tags", "price", "at", "taste"):
        for column in columns:
            rows = {name: column}
            assert outcome(predictor.predict, rows) == outcome(reference, predictor, rows)


@pytest.mark.parametrize("seed", range(12))
def test_a_context_gives_the_scores_of_the_spelled_out_rows(predictor, seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = log([1, 5, 2100][seed % 3], seed, items=25)
    table = table.flatten() if seed % 2 else table
    shared = list(rng.choice(table.column_names, rng.integers(1, 10), replace=False))
    context, own = table.select(shared).to_pylist()[0], table.drop_columns(shared)
    expected = predictor.predict([row | context for row in own.to_pylist()])["click"]
    pq.write_table(own, tmp_path / "own.parquet")
    for rows in (own.to_pydict(), own.to_pylist(), own.to_pandas(), own, tmp_path / "own.parquet"):
        np.testing.assert_array_equal(predictor.predict(rows, context)["click"], expected)


def test_a_context_may_hold_every_column(predictor):
    for row in (log(1, 3).to_pylist()[0], log(1, 3).flatten().to_pylist()[0]):
        expected = predictor.predict([row, row])["click"]
        np.testing.assert_array_equal(predictor.predict([{}, {}], row)["click"], expected)
        assert predictor.predict([], row)["click"].shape == (0,)


def test_mistakes_with_a_context(predictor):
    table = log(3, 1)
    for rows in (table.to_pydict(), table.flatten().to_pylist(), table.to_pandas(), table):
        for context in ({"user": 1}, {"User": None}):
            with pytest.raises(hr.DataError, match='"user" is in both the rows and the context'):
                predictor.predict(rows, context)
    with pytest.raises(hr.DataError, match='"user", in the context: expected one id'):
        predictor.predict({"item": [1]}, {"user": [1, 2]})
    with pytest.raises(hr.DataError, match='"user", in the context: expected a value'):
        predictor.predict({"item": [1]}, {"user": object()})
    with pytest.raises(hr.DataError, match="context must be a mapping"):
        predictor.predict({"item": [1]}, [{"user": 1}])
    with pytest.raises(hr.DataError, match='"price", row 2050: expected a number'):
        predictor.predict({"price": [1] * 2050 + ["x"]}, {"user": 1})


def test_counts_of_ids(predictor):
    rows, context = {"item": [1, 999, 999], "tags": [[1, 998], [], [2]]}, {"seen": [997, 1]}
    scores, counts = predictor._predict_counting(rows, context)
    assert scores["click"].tolist() == predictor.predict(rows, context)["click"].tolist()
    # The context is looked up once.
    assert (counts["item"], counts["tags"], counts["seen"]) == ((3, 2), (3, 1), (2, 1))
    table = log(2100, 5, items=25)
    items = np.array(table["item"].drop_null())
    for rows in (table, table.to_pydict()):
        assert predictor._predict_counting(rows)[1]["item"] == (2100, (items >= 20).sum())
    assert predictor.columns["seen"] == ("id", True)
    assert predictor.columns["price"] == ("number", False)


def test_updates_are_whole_and_free_the_old_model(export, tmp_path):
    other = STORED / "2/model/export"
    rows = {"price": [0.5, 2.0]}
    predictor = hr.Predictor(export, threads=1)
    twin, first = copy.copy(predictor), weakref.ref(predictor._model.opened)
    before, after = outcome(predictor.predict, rows), outcome(hr.Predictor(other).predict, rows)
    damaged = shutil.copytree(other, tmp_path / "damaged")
    (damaged / "model.onnx").write_bytes(b"?")
    with pytest.raises(hr.CheckpointError, match=r"model\.onnx"):
        predictor.update(damaged)
    assert outcome(predictor.predict, rows) == before

    def score_or_update(step):
        if step % 40 == 0:
            predictor.update([export, other][step // 40 % 2])
        return outcome(predictor.predict, rows)

    with ThreadPoolExecutor(4) as pool:
        assert all(found in (before, after) for found in pool.map(score_or_update, range(200)))
    predictor.update(other)
    assert outcome(predictor.predict, rows) == after != before
    assert outcome(twin.predict, rows) == before
    session = weakref.ref(twin._model._session)
    del twin
    gc.collect()
    assert first() is None
    assert session() is None


def test_onnx_runtime_keeps_no_telemetry(export, tmp_path):
    """With telemetry, it writes a device id and a queue of events below the home folder."""
    code = f"import headrace as hr; hr.Predictor({str(export)!r})"
    variables = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    assert list(tmp_path.iterdir()) == []


def run(*command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def arguments_of(row):
    """The example takes a list as 1|2|, and any other value as text."""
    return [
        f"{name}={''.join(f'{x}|' for x in value) if isinstance(value, list) else value}"
        for name, value in row.items()
        if value is not None
    ]


def score_with_example(program, folder, rows, context):
    words = [word for row in rows for word in ("--row", *arguments_of(row))]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = {}
    for line in run(program, folder, *arguments_of(context), *words).splitlines():
        name, shape, values = line.split("\t")
        dtype = np.int64 if name.startswith("length") else np.float32
        inputs[name] = np.array(values.split(), dtype).reshape(list(map(int, shape.split())))
    return session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})[0][:, 0]


@pytest.mark.skipif(not BUILD.is_dir(), reason="it needs the build folder of `make setup`")
def test_from_cpp(cli, export, predictor, tmp_path):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run(cmake, "--install", BUILD, "--component", "cpp", "--prefix", prefix)
    run(cmake, "-S", ROOT / "examples/model_inputs", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(cmake, "--build", build)
    program = build / "model_inputs"

    table = log(40, 1, items=25).flatten()
    own = table.drop_columns(["user", "seen"]).to_pylist()
    for rows, context in [(table.to_pylist(), {}), (own, {"User": 3, "seen": [4, 5]})]:
        found = score_with_example(program, export, rows, context)
        np.testing.assert_allclose(found, predictor.predict(rows, context)["click"], rtol=1e-6)

    # A delta whose rows all lie in its parent, and an export that was written without a schema.
    cli("export", export, "--output", tmp_path / "1", "--tables", "float16")
    cli("export", export, "--output", tmp_path / "2", "--parent", tmp_path / "1")
    cli("export", STORED / "1/export", "--output", tmp_path / "rewritten")
    rows = [{"item": 3, "item_id": 3, "price": 0.5, "history": [1, 2]}]
    for folder, same in [(tmp_path / "2",) * 2, (tmp_path / "rewritten", STORED / "1/export")]:
        found = score_with_example(program, folder, rows, {})
        np.testing.assert_allclose(found, hr.Predictor(same).predict(rows)["click"], rtol=1e-6)

    for words, message in [
        (["user=1", "--row", "user=2"], '"user" is in both the rows and the context'),
        (["--row", "price=1", "--row", "price=x"], '"price", row 1: expected a number'),
        (["--row", "cheese=1"], "none of the model's columns"),
        (["user=1"], "no rows"),
    ]:
        assert message in run(program, export, *words, status=1)
    for old in ("1/export", "2/model/export"):
        assert "Write it again with `headrace export" in run(
            program, STORED / old, "--row", status=1
        )
    (tmp_path / "module").mkdir()
    (tmp_path / "module/export.json").write_bytes(seal("headrace.export", 2, {"module": {}}))
    assert "from Trainer.export" in run(program, tmp_path / "module", "--row", status=1)
    assert "cannot read" in run(program, tmp_path, "--row", status=1)
    for name in ("model.onnx", "export.json"):
        damaged = shutil.copytree(export, tmp_path / name)
        with (damaged / name).open("ab") as file:
            file.write(b" ")
        assert f"{name} was altered" in run(program, damaged, "--row", status=1)


def test_the_schema_is_strict_json(export):
    schema = json.loads((export / "export.json").read_text(), parse_constant=pytest.fail)["schema"]
    assert (schema["numbers"][0]["minimum"], schema["fields"][0]["maximum"]) == (-1, "inf")
