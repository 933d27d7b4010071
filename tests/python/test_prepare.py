"""`headrace prepare` against a plain reference, on clean and on awkward input."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import uuid
from collections import Counter
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace._prepare.database import scratch_database
from headrace._prepare.writer import Writer
from headrace._recipe.prepared import Prepared, read_prepared

PARTS = ("train", "validation", "test")
ROLES = ("--user", "user", "--item", "item", "--time", "time")
SMALL = {"user": [1, 1, 1, 1, 2, 2], "item": [10, 11, 12, 13, 12, 14], "time": [1, 2, 3, 4, 1, 2]}


@pytest.fixture
def prepare(cli, parquet, tmp_path, monkeypatch):
    """Gives the rows of each folder and what was printed, or else the message."""
    monkeypatch.chdir(tmp_path)

    def run(events, *options, status=0):
        shutil.rmtree("out", ignore_errors=True)
        source = parquet(events) if isinstance(events, dict | pa.Table) else events
        said = cli(
            "prepare", "--events", source, *ROLES, "--output", "out", *options, status=status
        )
        assert not list(tmp_path.glob(".out*"))
        if status:
            assert not Path("out").exists()
            return said
        folders = {name: pq.read_table(f"out/{name}").to_pylist() for name in (*PARTS, "items")}
        return folders | {"said": said, "all": [row for name in PARTS for row in folders[name]]}

    return run


def random_events(seed, rows=150):
    """With ties, repeats, repeated rows, nulls, and users of very different activity."""
    rng = random.Random(seed)

    def sometimes_null(value):
        return None if rng.random() < 0.04 else value

    events = [
        {
            "user": sometimes_null(int(25 * rng.random() ** 3)),
            "item": sometimes_null(rng.randrange(-3, 40)),
            "time": sometimes_null(rng.randrange(30)),
            "rating": sometimes_null(rng.randrange(5)),
        }
        for _ in range(rows)
    ]
    return [*events, *events[:5], *(event | {"rating": 9} for event in events[5:10])]


def reference(events, split, max_history):
    events = [event for event in events if None not in (event["item"], event["time"])]
    parts = {name: [] for name in PARTS}
    for event in events:
        own = [x for x in events if x["user"] is not None and x["user"] == event["user"]]
        earlier = sorted((x["time"], x["item"]) for x in own if x["time"] < event["time"])
        times = sorted({x["time"] for x in own})
        starts = split or (times[-2:] if len(times) >= 3 else ())
        part = PARTS[sum(event["time"] >= start for start in starts)]
        parts[part].append(event | {"history": [item for _, item in earlier][-max_history:]})
    return parts


def bag(rows):
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def histories(result):
    return {row["item"]: row["history"] for row in result["all"]}


@pytest.mark.parametrize("seed", range(6))
def test_rows_equal_the_reference(prepare, parquet, seed):
    events, split, max_history = random_events(seed), (18, 24) if seed % 2 else None, 2 + 9 * seed
    brands = {item: f"b{item % 4}" for item in range(0, 50, 2)}
    countries, ages = {"b0": "fr", "b9": "it"}, {user: 20 + user for user in range(10)}
    joins = [
        f"{parquet({key: list(values), name: list(values.values())})}:{key}"
        for key, name, values in (
            ("brand", "country", countries),
            ("item", "brand", brands),
            ("user", "age", ages),
        )
    ]
    options = ["--max-history", max_history, "--split", *(split or ["last"]), "--join", *joins]
    result = prepare(pa.Table.from_pylist(events), *options)

    def of_item(item):
        return {"item": item, "brand": brands.get(item), "country": countries.get(brands.get(item))}

    for name, rows in reference(events, split, max_history).items():
        expected = [row | of_item(row["item"]) | {"age": ages.get(row["user"])} for row in rows]
        assert expected
        assert bag(result[name]) == bag(expected)
    items = sorted({*brands, *(event["item"] for event in events)} - {None})
    assert result["items"] == [of_item(item) for item in items]
    lost = sum(None in (event["item"], event["time"]) for event in events)
    assert f"lack of an item or a time: {lost}." in result["said"]
    assert json.loads(pq.read_schema("out/test/part-0.parquet").metadata[b"headrace.prepared"]) == {
        "version": 1,
        "user": "user",
        "item": "item",
        "time": "time",
        "history": "history",
        "item_columns": ["brand", "country"],
        "user_columns": ["age"],
        "event_columns": ["rating"],
        "label": None,
    }


@pytest.mark.parametrize("seed", range(4))
def test_negatives_give_nothing_away(prepare, parquet, seed):
    events = [event | {"row": row} for row, event in enumerate(random_events(seed))]
    split = (12, 20) if seed % 2 else None
    prices = parquet({"item": range(-3, 60), "price": [item / 2 for item in range(-3, 60)]})
    result = prepare(
        pa.Table.from_pylist(events),
        *("--negatives", 3, "--context", "row", "--join", f"{prices}:item", "--seed", seed),
        *("--split", *(split or ["last"])),
    )
    assert "sampled row: rating." in result["said"]
    expected, known = reference(events, split, 50), set()
    timed = [row for rows in expected.values() for row in rows]
    for name, positives in expected.items():
        known |= {row["item"] for row in positives}
        assert len(result[name]) == 4 * len(positives)
        for positive in positives:
            rows = [row for row in result[name] if row["row"] == positive["row"]]
            assert [row["item"] for row in rows if row["label"] == 1] == [positive["item"]]
            same = {key: positive[key] for key in ("user", "time", "row", "history")}
            for row in rows:
                own = {"item": row["item"], "price": row["item"] / 2, "label": row["label"]}
                assert row == same | own
            had = {positive["item"]}
            if positive["user"] is not None:
                had |= {row["item"] for row in timed if row["user"] == positive["user"]}
            sampled = {row["item"] for row in rows if row["label"] == 0}
            assert sampled <= ((known - had) or set(range(-3, 60)) - had)
            assert len(sampled) == min(3, len(known - had) or 3)


def test_negatives_are_uniform_and_train_is_mixed(prepare):
    own = [0, 3, 4, 9]
    events = {"user": [1] * 2000 + [2] * 11, "item": own * 500 + list(range(11))}
    result = prepare(events | {"time": [0] * 2011}, "--negatives", 3)
    counts = Counter(row["item"] for row in result["train"] if not row["label"])
    assert counts.keys() == set(range(11)) - set(own)
    assert all(abs(count - 6000 / 7) < 100 for count in counts.values())
    assert sum(row["user"] == 2 for row in result["train"]) == 11
    assert "every item, so no negatives: 11." in result["said"]
    assert "none were held out" in result["said"]
    labels = np.array([row["label"] for row in result["train"]])
    for lag in (1, 4):
        assert abs(np.corrcoef(labels[lag:], labels[:-lag])[0, 1]) < 0.05
    assert abs(labels[:1000].mean() - 0.25) < 0.05
    assert np.ptp([index for index, row in enumerate(result["train"]) if row["user"] == 2]) > 1000


def test_only_the_seed_changes_the_files(cli, parquet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(events, *options):
        shutil.rmtree("out", ignore_errors=True)
        options = ["--negatives", 2, "--context", "rating", "--max-history", 3, *options]
        cli("prepare", "--events", events, *ROLES, "--output", "out", *options)
        return [path.read_bytes() for path in sorted(Path("out").rglob("*.parquet"))]

    # Enough for several row groups, whose sizes decide the order in which the loader shuffles.
    events = [
        event | {"user": event["user"] and event["user"] + 25 * (row % 500)}
        for row, event in enumerate(random_events(0, rows=70_000))
    ]
    first = files(parquet(pa.Table.from_pylist(events)), "--threads", 1)
    sampled = Counter(pq.read_table("out/test")["item"].to_pylist())
    random.Random(0).shuffle(events)
    for part in range(3):
        parquet(pa.Table.from_pylist(events[part::3]), f"mixed/{part}.parquet", row_group_size=999)
    assert files("mixed", "--threads", 4) == first
    files("mixed", "--seed", 1)
    assert Counter(pq.read_table("out/test")["item"].to_pylist()) != sampled


def test_formats_and_partitions_give_the_same_rows(prepare, parquet):
    events = {"user": [1, 1, 1, 1], "item": ["007", "7", "a'b", "007"], "time": [1, 1, 2, 3]}
    expected = prepare(events)
    assert expected["test"][0]["history"] == ["007", "7", "a'b"]
    pyarrow.orc.write_table(pa.table(events), "events.orc")
    Path("events.csv").write_bytes(
        "\ufeffMy log\r\n\r\nuser;item;time\r\n1;007;1\r\n1;7;1\r\n1;a'b;2\r\n1;007;3\r\n".encode()
    )
    parquet({"user": [1, 1], "item": ["007", "7"]}, "days/time=1/a.parquet")
    parquet({"user": [1], "item": ["a'b"]}, "days/time=2/a.parquet")
    Path("days/time=3").mkdir()
    Path("days/time=3/a.csv").write_text("user,item\n1,007\n")
    for source in ("events.orc", "events.csv", "days"):
        assert prepare(source) == expected


def test_spellings_of_a_key_are_one_id(prepare, parquet):
    parquet({"user": [5], "item": [12], "time": [1]}, "log/a.parquet")
    parquet({"user": ["5"], "item": [" 12.0"], "time": ["2"]}, "log/b.parquet")
    parquet({"user": [5.0], "item": [7.0], "time": [10.0]}, "log/c.parquet")
    Path("items.csv").write_text("item,price\n12,1\n007,2\n")
    result = prepare("log", "--join", "items.csv:item")
    [twelve] = result["validation"][0]["history"]
    assert result["test"][0]["history"] == [twelve, twelve]
    assert {row["item"]: row["price"] for row in result["items"]} == {"12": 1, "7": None, "007": 2}


@pytest.mark.parametrize(
    ("ours", "theirs", "listed"),
    [
        ([12, 2**53 + 1], ["12", "3"], [3, 12, 2**53 + 1]),
        ([12.0, 5.0], [12, 3], [3, 5, 12]),
        ([12, 5], ["12.0", "x"], ["12", "5", "x"]),
        (["12", "5"], [12, 3], ["12", "3", "5"]),
        (pa.array(["12", "5"], pa.string_view()), ["12", "3"], ["12", "3", "5"]),
        (pa.array(["12", "5"]).dictionary_encode(), ["12", ""], ["12", "5"]),
        (pa.array([12, 2**64 - 1], pa.uint64()), pa.array([12, 3], "uint64"), [3, 12, 2**64 - 1]),
    ],
)
def test_the_type_of_items(prepare, parquet, ours, theirs, listed):
    side = parquet({"item": theirs, "price": [1, 2]})
    result = prepare({"user": [1, 1], "item": ours, "time": [1, 2]}, "--join", f"{side}:item")
    assert repr([row["item"] for row in result["items"]]) == repr(listed)
    first, second = sorted(result["train"], key=lambda row: row["time"])
    assert (first["price"], second["price"], second["history"]) == (1, None, [first["item"]])


@pytest.mark.parametrize(
    ("cells", "items"), [("1.1 1.10 2", ["1.1", "1.10", "2"]), ("1.0 NA 2.0", [1, 2])]
)
def test_ids_in_text_that_look_like_floats(prepare, cells, items):
    Path("log.csv").write_text("user,item,time\n" + "".join(f"1,{x},1\n" for x in cells.split()))
    assert repr([row["item"] for row in prepare("log.csv")["items"]]) == repr(items)


NEW_YEAR, DAY = 1_767_225_600, 86_400
MOMENTS = [datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(days) for days in (-1, 0, 1)]


@pytest.mark.parametrize(
    "times",
    [
        pa.array(MOMENTS, pa.timestamp("ns", "Asia/Tokyo")),
        pa.array(MOMENTS, pa.timestamp("ms")),
        [date(2025, 12, 31), date(2026, 1, 1), date(9999, 12, 31)],
        [NEW_YEAR - 1, NEW_YEAR, NEW_YEAR + DAY],
        [(NEW_YEAR - 1) * 10**6, NEW_YEAR * 1000, NEW_YEAR + DAY],
        [NEW_YEAR - 0.001, NEW_YEAR + 0.5, NEW_YEAR + DAY + 0.0],
        [20251231, 20260101, 20260102],
        ["2026-01-01T08:59:59+09:00", "Jan 1, 2026", "02.01.2026"],
        [str(NEW_YEAR - 1), str(NEW_YEAR), str(NEW_YEAR + DAY)],
    ],
    ids=str,
)
def test_times_in_any_spelling(prepare, times):
    events = pa.table({"user": [1, 1, 1], "item": [3, 2, 1], "time": times})
    result = prepare(events, "--split", "2026-01-01", (NEW_YEAR + DAY) * 1000)
    assert [row["history"] for row in result["all"]] == [[], [3], [3, 2]]
    assert [len(result[name]) for name in PARTS] == [1, 1, 1]
    assert pq.read_table("out/test")["time"].equals(events["time"][2:])


@pytest.mark.parametrize(
    "times",
    [
        pa.array([NEW_YEAR * 10**9 + step for step in range(3)], pa.timestamp("ns")),
        [NEW_YEAR * 10**9 + step for step in range(3)],
        ["2026-01-01 00:00:00", "2026-01-01 00:00:00.09", "2026-01-01T00:00:00.1Z"],
        [-1.5, -1.25, 0.001],
        ["9", "10", "100"],
        [20260131, 20260132, 20260201],
        [10**11 - 1, 10**11, 10**11 + 1],
        [Decimal("1.01"), Decimal("1.02"), Decimal("2.00")],
        [timedelta(microseconds=step) for step in range(3)],
    ],
    ids=str,
)
def test_close_times_are_no_ties(prepare, times):
    result = prepare({"user": [1, 1, 1], "item": [3, 2, 1], "time": times})
    assert histories(result) == {3: [], 2: [3], 1: [3, 2]}


def test_dates_in_a_text_file(prepare):
    Path("log.csv").write_text("user,item,time\n1,1,02/03/2026\n1,2,03/02/2026\n")
    assert "--date-order" in prepare("log.csv", status=2)
    assert histories(prepare("log.csv", "--date-order", "dmy")) == {2: [], 1: [2]}


def test_other_columns_keep_their_types_and_values(prepare, parquet):
    others = pa.table(
        {
            '"; DROP TABLE s0; --': ["'", None],
            "position": [timedelta(1), None],
            "key_0_0": pa.array([1, None], pa.timestamp("ns", "Europe/Paris")),
            "amount": [Decimal("1.50"), None],
            "half": pa.array(np.array([0.5, 2], np.float16)),
            "nothing": pa.nulls(2),
            "tags": [["a", None], []],
            "waits": [[timedelta(2)], None],
            "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "place": [{"x": 1, "When": date(2026, 1, 1)}, None],
            "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
            "delays": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.duration("ns"))),
            "bytes": [b"\xff", b""],
        }
    )
    others = pq.read_table(parquet(others))
    events = others
    for name in ("user", "item", "time"):
        events = events.append_column(name, [[1, 2]])
    prepare(events)
    assert pq.read_table("out/train").sort_by("time").select(others.schema.names).equals(others)


def test_members_of_structs_and_uuids_as_keys(prepare):
    first, second = uuid.UUID(int=2), uuid.UUID(int=1)
    events = {
        "who": [{"id": 1, "mail": "a", "age": 30}] * 2,
        "item": pa.array([first.bytes, second.bytes], pa.uuid()),
        "time": [1, 2],
    }
    rows = prepare(events, "--user", "who.id", "--ignore", "who.mail")["train"]
    assert {"who.id": 1, "who.age": 30, "item": second, "time": 2, "history": [first]} in rows


def test_any_folder_can_hold_the_output(cli, parquet, tmp_path):
    output = tmp_path / os.fsdecode(b"it's?\xff*") / "out"
    cli("prepare", "--events", parquet(SMALL), *ROLES, "--output", output)
    assert sorted(os.listdir(output)) == ["items", "test", "train", "validation"]
    assert os.listdir(output.parent) == ["out"]


def test_shared_names_get_a_prefix(prepare, parquet):
    items = parquet({"item": [10], "name": ["a"], "Label": ["b"], "history": ["c"], "time": [7]})
    users = parquet({"User": [1], "name": ["d"], "junk": [0]})
    joins = ["--join", f"{items}:item", f"{users}:user", "--ignore", "junk"]
    result = prepare(SMALL, *joins, "--negatives", 1)
    assert result["items"][0] == {
        "item": 10,
        "item_name": "a",
        "item_Label": "b",
        "item_history": "c",
        "item_time": 7,
    }
    assert read_prepared(["out/train"]).user_columns == ["user_name"]
    assert f'"name" of {users} is "user_name"' in result["said"]
    assert "--ignore name" in prepare(SMALL, *joins, "--join", f"{users}:user", status=2)


def test_events_may_have_their_own_label(prepare):
    events = SMALL | {"label": [0, 1, 0, 1, 0, 1]}
    assert prepare(events)["test"][0]["label"] == 1
    prepared = read_prepared(["out/train"])
    assert (prepared.label, prepared.event_columns) == (None, ["label"])


@pytest.mark.parametrize(
    ("changes", "side", "options", "message"),
    [
        ({}, {"item": ["12", "12.0", "3"]}, "", '2 rows whose "item" is 12.'),
        ({}, {"item": ["012"]}, "", "such as 012"),
        ({}, {"items": [12]}, "", 'no column "item" for --join'),
        ({}, None, "--join items.csv", "SOURCE:KEY"),
        ({}, None, "--join s3://key:hush@logs/items", "s3://logs/items has no key"),
        ({}, None, "--join s3://a/b?region=x&endpoint_override=127.0.0.1:9", "has no key"),
        ({}, None, "--user usr", '"user"'),
        ({}, None, "--user item", "three different"),
        ({}, None, "--ignore time", "cannot be ignored"),
        ({}, None, "--ignore tim", '"time"'),
        ({}, None, "--split 3", "two times"),
        ({}, None, "--split 3 2", "earlier time first"),
        ({}, None, "--split 1 2", "nothing to train on"),
        ({}, None, "--split 2026-01-01 2026-02-01", "plain numbers"),
        ({}, None, "--split 03/04/2026 x');--", '"03/04/2026" is not a time'),
        ({}, None, "--negatives 10001", "limit"),
        ({}, None, "--memory-limit 1MB", "at least"),
        ({"History": [1] * 6}, None, "", "--ignore History"),
        ({"label": [1] * 6}, None, "--negatives 1", "--ignore label"),
        ({"item": [[1]] * 6}, None, "", "single value"),
        ({"item": [None] * 6}, None, "", "no row with both"),
        ({"item": [1.0] * 5 + [2.0**60]}, None, "", '.parquet, column "item", row 5'),
        ({"time": ["2026-01-01"] * 5 + ["soon"]}, None, "", '.parquet, column "time", row 5'),
        ({"user": [], "item": [], "time": []}, None, "", "no row with both"),
    ],
)
def test_bad_input(prepare, parquet, changes, side, options, message):
    joins = ["--join", f"{parquet(side)}:item"] if side else []
    assert message in prepare(SMALL | changes, *joins, *options.split(), status=2)


def test_a_table_joined_on_context(prepare, parquet):
    events, shops = SMALL | {"shop": [1] * 6}, parquet({"shop": [1, None, None], "size": [8, 0, 0]})
    options = ["--join", f"{shops}:shop", "--negatives", 1]
    assert "--context shop" in prepare(events, *options, status=2)
    assert [row["size"] for row in prepare(events, *options, "--context", "shop")["all"]] == [
        8
    ] * 12
    assert read_prepared(["out/train"]).event_columns == ["shop", "size"]


def test_the_output_is_whole_or_absent(prepare, cli, parquet, monkeypatch):
    events = parquet(SMALL, "log/a.parquet")
    command = ["prepare", "--events", "log", *ROLES, "--output"]
    assert "part of the input" in cli(*command, "log/out", status=2)
    prepare(events)
    assert "not empty" in cli(*command, "out", status=2)

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Writer, "write_part", fail)
    assert "No space left" in prepare(events, status=2)


def test_without_duckdb_the_extra_is_named(prepare, monkeypatch):
    for name in ("_cli.prepare", "_prepare.database"):
        monkeypatch.delitem(sys.modules, f"headrace.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    assert "headrace[prepare]" in prepare(SMALL, status=2)


def test_the_database_reaches_nothing_else(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "other.csv").write_text("x\n1\n")
    with scratch_database(scratch, 1 << 27, None) as database:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert database.row(f"SELECT current_setting('{name}')") == (False,)
        [spill] = database.row("SELECT current_setting('temp_directory')")
        assert Path(spill).resolve() == scratch / "spill"
        with pytest.raises(duckdb.PermissionException):
            database.run(f"FROM read_csv('{tmp_path}/other.csv')")


def test_read_prepared(prepare, parquet, tmp_path):
    prepare(SMALL)
    items = str(tmp_path / "out/items")
    expected = Prepared(1, "user", "item", "time", "history", [], [], [], None, items)
    for source in ("out/train", "out/t*/*.parquet", "out/test/part-0.parquet"):
        assert read_prepared([source]) == expected
    assert read_prepared([(tmp_path / "out/train").as_uri(), "out/validation"]) == expected
    shutil.copytree("out/train", "moved/train")
    assert read_prepared(["moved/train"]) == expected._replace(items=None)
    parquet(SMALL, "moved/items/part-0.parquet")
    assert read_prepared(["moved/train"]).items is None

    Path("plain.csv").write_text("x\n1\n")
    for sources in ([], ["plain.csv"], [str(parquet(SMALL))], ["out/train", "plain.csv"]):
        assert read_prepared(sources) is None
    for text, message in (('{"version": 2}', "version 2"), ('{"version": 1}', "damaged")):
        table = pa.table(SMALL).replace_schema_metadata({"headrace.prepared": text})
        with pytest.raises(hr.DataError, match=message):
            read_prepared([str(parquet(table))])


def test_the_stored_sample_opens():
    folder = Path(__file__).resolve().with_name("stored") / "2/prepared"
    assert read_prepared([str(folder / "train")]) == Prepared(
        1,
        "user",
        "item",
        "time",
        "history",
        ["price"],
        ["age"],
        ["shop"],
        "label",
        f"{folder}/items",
    )
    rows = pq.read_table(folder / "test").to_pylist()
    assert [(row["item"], row["history"]) for row in rows if row["label"]] == [("c", ["a", "007"])]


def test_a_ranking_model_learns_nothing_from_events_without_a_pattern(prepare, cli):
    rng = np.random.default_rng(0)
    users, items = np.arange(3000) // 5, rng.integers(0, 300, 3000)
    events = {"user": users, "item": items, "time": np.arange(3000) % 5, "paid": items + 0.5}
    prepare(events | {"rating": rng.integers(1, 6, 3000)}, "--negatives", 2)
    cli("train", "--data", "out/train", "--label", "label", "--epochs", 2, "--output", "run")
    report = json.loads(cli("evaluate", "run", "--data", "out/test", "--json"))
    assert report["metrics"]["label"]["auc"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_query_leaves_nothing(prepare, monkeypatch, number):
    def endless(writer, _):
        threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
        writer._database.run("SELECT sum(hash(range)) FROM range(10_000_000_000_000)")

    monkeypatch.setattr(Writer, "write_items", endless)
    before = signal.getsignal(number)
    assert prepare(SMALL, status=1) == "headrace: interrupted.\n"
    assert signal.getsignal(number) == before
