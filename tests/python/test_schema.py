"""A row's score depends on its values: not on its container, its spelling or the other rows."""

import csv
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace._cli.main import main
from headrace._recipe.config import Config
from headrace._recipe.encoder import NUMBERS, Encoder, Wants
from helpers import to_list

START = datetime.datetime(2026, 3, 2)
SHOPS = ["1", "2", "007", "7", "other", "NA", "1.5"]
FEATURES = {
    "item_id": {},
    "shop": {},
    "age": {},
    "price": {},
    "seen_at": {},
    "image": {},
    "history": {"target": "item_id"},
    "path": {"type": "history", "split": "^", "target": "item_id"},
    "pair": {"columns": ["shop", "city"]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run and its export, in which every value of every feature moves the score."""
    folder, rng, rows = tmp_path_factory.mktemp("schema"), np.random.default_rng(0), 1500
    columns = {
        "item_id": pa.array(rng.integers(0, 9, rows), mask=rng.random(rows) < 0.1),
        "shop": rng.choice(SHOPS, rows),
        "city": rng.integers(0, 3, rows),
        "age": rng.integers(18, 60, rows),
        "price": rng.integers(0, 12, rows) / 10,
        "seen_at": [START + datetime.timedelta(hours=int(x)) for x in rng.integers(0, 999, rows)],
        "image": rng.normal(size=(rows, 2)).tolist(),
        "history": rng.integers(0, 9, (rows, 3)).tolist(),
        "path": ["^".join(map(str, row)) for row in rng.integers(0, 9, (rows, 3))],
        "click": rng.integers(0, 2, rows),
    }
    pq.write_table(pa.table(columns), folder / "log.parquet")
    config = {"labels": "click", "features": FEATURES, "model": "wide_deep", "table": {"lr": 0.1}}
    (folder / "c.yaml").write_text(json.dumps(config))
    words = f"train {folder}/c.yaml --data {folder}/log.parquet --output {folder}/run --epochs 1"
    assert main(words.split()) == 0
    assert main(f"export {folder}/run --output {folder}/export".split()) == 0
    return folder


@pytest.fixture(scope="module")
def score(model):
    predictor = hr.Predictor(model / "export", threads=1)
    return lambda rows: predictor.predict(rows)["click"]


ITEMS = st.lists(st.integers(0, 10), max_size=4)
ROWS = st.fixed_dictionaries(
    {
        name: st.none() | values
        for name, values in {
            "item_id": st.integers(0, 10),
            "shop": st.sampled_from(SHOPS),
            "city": st.integers(0, 3),
            "age": st.integers(0, 99),
            "price": st.integers(0, 14).map(lambda tenths: tenths / 10),
            "seen_at": st.integers(0, 10**8).map(lambda x: START + datetime.timedelta(seconds=x)),
            "image": st.lists(st.integers(-9, 9).map(lambda x: x / 4), min_size=2, max_size=2),
            "history": ITEMS,
            "path": ITEMS,
        }.items()
    }
)


def spellings(name, value):
    """Python values that all mean `value`."""
    if value is None:
        return [None, float("nan"), pd.NA, pd.NaT, np.float32("nan"), ""]
    if name == "seen_at":
        seconds = int(value.replace(tzinfo=datetime.timezone.utc).timestamp())
        east = datetime.datetime.fromtimestamp(
            seconds, datetime.timezone(datetime.timedelta(hours=2))
        )
        stamps = [value, east, pd.Timestamp(value), np.datetime64(value, "ns")]
        return [*stamps, value.isoformat(), east.isoformat(), seconds, seconds * 1e3, str(seconds)]
    if isinstance(value, list):
        forms = [value, tuple(value), np.array(value, np.float64), [str(x) for x in value]]
        joined = ["^".join(f"{x}.0" for x in value), "^".join(map(str, value))]
        return forms + [json.dumps(value), str(np.array(value))] + joined * (name == "path")
    if name == "shop":
        numbers = {"1": [1, 1.0, "1.0"], "2": [np.int8(2), " 2.00"], "7": [7], "1.5": [1.5]}
        return [value, value.encode(), *numbers.get(value, ())]
    forms = [value, float(value), str(value), str(float(value)), np.float32(value)]
    return [*forms, decimal.Decimal(str(value))]


def typed_column(name, values, draw):
    """An Arrow array of one of the types in which files hold these values."""
    if name == "shop":
        return draw(st.sampled_from([pa.array(values, "string"), pa.array(values, "binary")]))
    if name == "seen_at":
        times = pa.array(values, pa.timestamp(draw(st.sampled_from(["ms", "us", "ns"]))))
        return draw(st.sampled_from([times, times.cast("string"), times.cast("int64")]))
    kinds = ["float64", "float32", "string"] + ["int64", "uint8"] * (name not in ("price", "image"))
    kind = pa.type_for_alias(draw(st.sampled_from(kinds)))
    if name in ("image", "history", "path"):
        return pa.array(values, pa.list_(pa.float64())).cast(pa.list_(kind))
    return pa.array(values, pa.float64()).cast(kind)


@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=5), st.data())
def test_a_score_depends_only_on_the_rows_values(model, score, rows, data):
    draw = data.draw
    alone = np.concatenate([score([row]) for row in rows])
    spelt = [
        {name: draw(st.sampled_from(spellings(name, value))) for name, value in row.items()}
        for row in rows
    ]
    names = {
        x: draw(st.sampled_from([x, x.upper(), f" {x} "]))
        for x in draw(st.permutations(list(rows[0])))
    }
    columns = {shown: [row[name] for row in spelt] for name, shown in names.items()}
    table = pa.table(
        {shown: typed_column(x, [row[x] for row in rows], draw) for x, shown in names.items()}
    )
    pq.write_table(table, model / "rows.parquet")
    with (model / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [[*names.values(), "note"]] + [[*map(row.get, names), "x"] for row in rows]
        )
    containers = {
        "records": [row | {"meta": {"a": [1, object()]}} for row in spelt],
        "records without nulls": [
            {"shop": None} | {k: v for k, v in x.items() if v is not None} for x in rows
        ],
        "columns": columns,
        "objects in a frame": pd.DataFrame(
            {k: pd.Series(v, dtype=object) for k, v in columns.items()}
        ),
        "table": table,
        "pandas": table.to_pandas(),
        "polars": pl.from_arrow(table),
        "parquet": model / "rows.parquet",
        "csv": model / "rows.csv",
    }
    for name, container in containers.items():
        np.testing.assert_allclose(score(container), alone, atol=1e-6, err_msg=name)


ROW = {
    "item_id": 1,
    "shop": "7",
    "city": 1,
    "age": 30,
    "price": 0.5,
    "seen_at": START,
    "image": [0.5, 1],
    "history": [1, 2],
    "path": "1^2",
}


@pytest.mark.parametrize(
    "change",
    [
        {"item_id": 2},
        {"shop": "007"},
        {"city": 2},
        {"age": 31},
        {"price": 0.6},
        {"seen_at": START + datetime.timedelta(hours=1)},
        {"seen_at": START + datetime.timedelta(days=1)},
        {"image": [0.5, 2]},
        {"history": [2, 1]},
        {"path": "1^3"},
    ],
    ids=str,
)
def test_other_values_give_other_scores(score, change):
    before, after = score([ROW, ROW | change])
    assert abs(before - after) > 1e-6


def test_null_is_not_zero_and_numbers_are_clamped(score):
    assert abs(np.diff(score([ROW | {"item_id": 0}, ROW | {"item_id": None}]))) > 1e-6
    for name, end, beyond in [("age", 59, 10**30), ("age", 18, -np.inf), ("price", 1.1, 1e300)]:
        assert score([ROW | {name: beyond}]) == score([ROW | {name: end}])
    assert score([ROW | {"seen_at": START + datetime.timedelta(weeks=5000)}]) == score([ROW])


def test_predict_reads_files_of_different_types_together(cli, model, score, tmp_path):
    rows = [ROW | {"item_id": item} for item in (1, 2, 3)]
    (tmp_path / "days").mkdir()
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "days/1.parquet")
    floats = pa.Table.from_pylist([rows[1] | {"item_id": 2.0, "shop": 7}])
    pyarrow.orc.write_table(floats, tmp_path / "days/2.orc")
    pd.DataFrame(rows[2:]).rename(columns=str.title).to_csv(tmp_path / "days/3.csv")
    cli("predict", model / "run", "--data", tmp_path / "days", "--output", tmp_path / "scores")
    np.testing.assert_allclose(
        pq.read_table(tmp_path / "scores")["click_score"], score(rows), atol=1e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item_id": [1, 2]}, "expected one id, but found a list"),
        ({"item_id": 1.5}, "not whole"),
        ({"item_id": 2.0**60}, "too large"),
        ({"item_id": "#REF!"}, "spreadsheet"),
        ({"item_id": "1.23457E+11"}, "rounded"),
        ({"price": "cheap"}, 'expected a number, but found the text "cheap"'),
        ({"price": "1,234"}, "expected a number"),
        ({"price": [1.0]}, "expected one number"),
        ({"seen_at": "03/04/2026"}, "order of day, month and year"),
        ({"image": [1.0]}, "a vector of 2 numbers, but found 1"),
        ({"history": "1,2"}, "expected a list"),
        ({"history": "[1 2 ... 9]"}, "cut short"),
    ],
    ids=str,
)
def test_a_mismatch_names_the_column_and_the_row(score, change, message):
    [name] = change
    with pytest.raises(hr.DataError, match=f'column "{name}", row 1: .*{message}'):
        score([ROW, ROW | change])
    with pytest.raises(hr.DataError, match=f'column "{name}", row 0: .*{message}'):
        score(pa.Table.from_pylist([ROW | change]))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ([{"ITEM": 1}], "none of the model's columns"),
        ({}, "none of the model's columns"),
        ({"age": [1, 2], "price": [1]}, '"price" has 1 rows, but "age" has 2'),
        (ROW, '"item_id" must be a list'),
        ([ROW, 5], "row 1 must be a mapping"),
        ([ROW | {"age": {"a": 1}}], 'column "age", row 0: .*dict'),
        ([{"AGE": 1, "Age": 2}], 'both "AGE" and "Age"'),
        (pd.DataFrame([ROW]).drop(columns="age"), 'no column "age"'),
        (pa.Table.from_pylist([ROW]).drop_columns("age"), 'no column "age"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_of_the_wrong_shape(score, request_, message):
    with pytest.raises(hr.DataError, match=message):
        score(request_)


def encode(features, rows, names):
    """Some columns of the encoder's batch, after checking that a table gives the same."""
    encoder = Encoder(Config.model_validate({"features": features}), Wants(False, False))
    results = [
        [to_list(batch[name]) for name in names]
        for source in (rows, pa.Table.from_pylist(rows))
        for batch in encoder.batches(source, 100, 1)
    ]
    assert results[0] == results[1]
    return results[0]


def hashed(text):
    return int(np.uint64(xxhash.xxh3_64_intdigest(text.encode())).astype(np.int64))


def test_ids_are_integers_or_hashes():
    rows = [{"x": x} for x in ("12.0", "-0", "007", " a ", "18446744073709551615", None, "NA")]
    features = {
        "x": {"type": "id", "lists": False},
        "y": {"type": "id", "column": "x", "hash": True, "lists": False},
    }
    plain, texts = encode(features, rows, "xy")
    assert plain == [12, 0, hashed("007"), hashed("a"), -1, hashed(""), hashed("")]
    assert texts == list(map(hashed, ["12", "0", "007", "a", "18446744073709551615", "", "NA"]))


@pytest.mark.parametrize(("mean", "deviation"), [(0, 80), (0, 1e-12), (20.7232658, 1e-7)])
def test_numbers_and_buckets_are_those_of_numpy(mean, deviation):
    rng, boundaries = np.random.default_rng(0), [-5, 0, 1e-3, 1e9]
    values = np.r_[
        rng.choice([-1, 1], 700) * 10 ** rng.uniform(-300, 300, 700),
        10 ** rng.uniform(-14, 3, 300),
        1e9 + rng.uniform(-500, 500, 100),
        boundaries,
        [1.7e308, np.inf, -np.inf, np.nan],
    ]
    feature = {"type": "number", "mean": mean, "deviation": deviation, "boundaries": boundaries}
    encoder = Encoder(Config(features={"x": feature}), Wants(True, True))
    [batch] = encoder.open(pa.table({"x": values}), len(values), labelled=False)
    finite = np.isfinite(values)
    scaled = np.clip((np.sign(values) * np.log1p(np.abs(values)) - mean) / deviation, -10, 10)
    expected = np.where(finite, scaled, 0).astype(np.float32)
    np.testing.assert_allclose(batch[NUMBERS][:, 0], expected, 2e-7, 1e-7 if mean else 1e-44)
    buckets = np.where(finite, 1 + np.searchsorted(boundaries, values, "right"), 0)
    assert np.array_equal(batch["x:bucket"], buckets)


def test_hours_and_weekdays_are_those_of_pandas():
    seconds = np.random.default_rng(0).integers(-(10**9), 5 * 10**9, 90)
    times = pd.to_datetime(seconds, unit="s")
    features = {"t": {"type": "time", "parts": ["hour", "weekday"]}}
    found = encode(features, [{"t": t} for t in times.to_pydatetime()], ["t:hour", "t:weekday"])
    assert found == [(times.hour + 1).tolist(), (times.day_of_week + 1).tolist()]
    assert encode(features, [{"t": 20261231}, {"t": None}], ["t:weekday"]) == [[4, 0]]


@pytest.mark.parametrize(
    ("feature", "null", "stand_in", "column"),
    [
        ({"type": "id", "lists": False, "default": 5}, None, 5, "x"),
        ({"type": "id", "lists": False, "hash": True, "default": 5}, None, "5", "x"),
        ({"type": "id", "lists": True, "default": 5}, [1, None], [1, 5], "x"),
        ({"type": "id", "lists": True, "max_length": 2}, [1, 2, None], [1, 2], "x"),
        ({"type": "history", "split": "^", "default": 5}, "1^", "1^5", "x"),
        ({"type": "number", "default": 4.5}, None, 4.5, NUMBERS),
        ({"type": "number", "default": 4.5}, float("nan"), 4.5, NUMBERS),
        ({"type": "time", "default": "2026-01-01 09:00"}, None, "2026-01-01T09:00Z", "x:hour"),
        (
            {"type": "vector", "length": 2, "means": [0, 0], "deviations": [1, 1], "default": 2},
            None,
            [2, 2],
            NUMBERS,
        ),
    ],
)
def test_what_stands_in_for_a_null(feature, null, stand_in, column):
    [(first, second)] = encode({"x": feature}, [{"x": null}, {"x": stand_in}], [column])
    assert first == second
    assert np.any(first)


def test_members_of_structs_and_maps():
    rows = [{"user": {"id": 3}, "cart": [{"sku": 1}, {"sku": 2}]}, {"user": None, "cart": []}]
    features = {
        "user.id": {"type": "id", "lists": False, "default": 9},
        "cart.sku": {"type": "id", "lists": True},
    }
    assert encode(features, rows, features) == [[3, 9], [[1, 2], []]]


def test_a_text_files_row_of_nulls_keeps_its_place(cli, tmp_path):
    (tmp_path / "log.csv").write_text(
        "x,click\n" + "".join(f"{i / 2},{i % 2}\n" for i in range(64))
    )
    run, export, out = (tmp_path / name for name in ("run", "export", "out.parquet"))
    cli("train", "--data", tmp_path / "log.csv", "--label", "click", "--output", run, "--epochs", 1)
    cli("export", run, "--output", export)
    predictor = hr.Predictor(export, threads=1)
    wanted = predictor.predict({"x": [None, 1.5, None, "$20"]})["click"]
    for content in ("x,other\n,\n1.5,a\n,\n20,b\n,\n,\n", "x\n\n$1.50\n\n$20\n\n\n"):
        (tmp_path / "day.csv").write_text(content)
        np.testing.assert_allclose(predictor.predict(tmp_path / "day.csv")["click"], wanted, 1e-5)
        cli("predict", run, "--data", tmp_path / "day.csv", "--output", out, "--overwrite")
        np.testing.assert_allclose(pq.read_table(out)["click_score"], wanted, 1e-5)
    (tmp_path / "day.csv").write_text("x,day\n1,03/04/2026\n,\n2,04/04/2026\n")
    cli(
        "predict",
        run,
        "--data",
        tmp_path / "day.csv",
        "--output",
        out,
        "--overwrite",
        "--keep",
        "day",
    )
    assert pq.read_table(out)["day"].to_pylist() == ["03/04/2026", None, "04/04/2026"]
