"""The routes and limits of `headrace serve`, on one shared server."""

import asyncio
import contextlib
import gzip
import json
import socket
import threading
import zlib

import numpy as np
import pyarrow.parquet as pq
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import headrace as hr
from headrace._cli.main import _parser, main
from headrace._cli.serve import settings_of
from headrace._serve.server.app import App
from headrace._serve.server.metrics import Metrics
from headrace._serve.server.routes import all_routes
from headrace._serve.server.service import Service
from headrace._serve.server.versions import Versions
from serving import EXPORT, answer_on, serving

TOKEN = "s3cret-token"
MIB = 1 << 20
INFER = "/v2/models/ranker/infer"
ODD_NAME = 'si"te\\\n{x}'


@pytest.fixture(scope="module")
def export(clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    log = pq.read_table(clicks / "train.parquet").rename_columns({"site": ODD_NAME})
    pq.write_table(log.append_column("tags", log["history"]), folder / "log.parquet")
    training = ["--data", f"{folder}/log.parquet", "--label", "click", "--epochs", "1"]
    cross = ["--set", "features.pair={type: cross, columns: [history, tags]}"]
    assert (
        main(["train", *training, *cross, "--batch-size", "500", "--output", f"{folder}/run"]) == 0
    )
    assert main(["export", f"{folder}/run", "--output", f"{folder}/export"]) == 0
    return folder / "export"


@pytest.fixture(scope="module")
def server(export):
    limits = ["--max-body-mib", 1, "--max-rows", 3000, "--timeout", 2]
    with serving(export, "--name", "ranker", *limits, token=TOKEN) as server:
        yield server
        assert server.log() == ""


@pytest.fixture(scope="module")
def rows(export):
    return (
        pq.read_table(export.parent / "log.parquet")
        .drop_columns(["click", "tags"])[:300]
        .to_pylist()
    )


@pytest.fixture(scope="module")
def expected(export):
    predictor = hr.Predictor(export, threads=1)
    return lambda *arguments: predictor.predict(*arguments)["click"].tolist()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def head(*lines, path="/predict"):
    start = [f"POST {path} HTTP/1.1", "Host: here", f"Authorization: Bearer {TOKEN}"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


def tensor(name, values, binary=True):
    made = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return made.set_data_from_numpy(values, binary_data=binary)


def one_input(**changes):
    return {
        "inputs": [{"name": "item_id", "shape": [1], "datatype": "INT64", "data": [7]} | changes]
    }


@pytest.mark.parametrize("count", [0, 1, 9, 300])
def test_json_gives_the_predictors_scores(server, rows, expected, count):
    answer = {"scores": {"click": expected(rows[:count])}, "version": "1"}
    assert server.predict(rows[:count]) == answer
    assert server.predict({name: [row[name] for row in rows[:count]] for name in rows[0]}) == answer


def test_context(server, rows, expected):
    user = {name: rows[0][name] for name in ("user_id", "history")}
    items = [{"item_id": row["item_id"], "price": float("nan")} for row in rows[:20]]
    assert server.predict(items, context=user)["scores"]["click"] == expected(items, user)
    assert expected(items, user) != expected(items)


def test_large_ids_stay_exact_and_unknown_ones_are_counted(server, rows):
    column = [row["item_id"] for row in rows]
    known = max(column, key=column.count)
    assert abs(known) > 2**53

    def counts():
        names = ("headrace_ids_total", "headrace_unknown_ids_total")
        return np.array([server.metric(name, column="item_id") for name in names])

    before = counts()
    first, second = server.predict({"item_id": [known, known + 1]})["scores"]["click"]
    [output] = server.request(INFER, one_input(shape=[2], data=[known, known + 1]))[1]["outputs"]
    assert first != second
    assert output["data"] == [first, second]
    assert list(counts() - before) == [4, 2]


def test_metrics_hold_names_as_text_and_nothing_of_a_request(server):
    def counts():
        return np.array(
            [
                server.metric("headrace_unknown_ids_total", column=ODD_NAME),
                server.metric("headrace_request_duration_seconds_count", route="predict"),
                server.metric("headrace_requests_total", route="other", status="404"),
            ]
        )

    before = counts()
    server.predict([{ODD_NAME: "intruder", "intruder": 1}])
    assert server.request("/intruder%0d%0aX:%1b[2J")[0] == 404
    assert list(counts() - before) == [1, 1, 1]
    assert "intruder" not in server.request("/metrics")[1]
    assert server.metric("headrace_model_version") == 1


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritons_client(server, client, rows, expected, binary, compression):
    columns = {
        "user_id": np.array([row["user_id"] for row in rows]),
        "item_id": np.array([[str(row["item_id"])] for row in rows], object),
        ODD_NAME: np.array([row[ODD_NAME] or "" for row in rows], object),
        "price": np.array([row["price"] for row in rows], np.float32),
        "history": np.array([json.dumps(row["history"]) for row in rows], object),
    }
    assert np.isnan(columns["price"]).any()
    result = client.infer(
        "ranker",
        [tensor(name, values, binary) for name, values in columns.items()],
        model_version="1",
        outputs=[triton.InferRequestedOutput("click_score", binary_data=binary)],
        request_id='a"\r\nb',
        headers=dict(server.headers),
        request_compression_algorithm=compression,
    )
    np.testing.assert_allclose(result.as_numpy("click_score"), expected(rows), rtol=1e-5)
    assert ("data" in result.get_output("click_score")) != binary
    assert result.get_response()["id"] == 'a"\r\nb'
    assert result.get_response()["model_version"] == "1"


@pytest.mark.parametrize("width", [0, 1, 3])
def test_a_matrix_gives_lists_and_a_parameter_the_context(server, client, rows, expected, width):
    histories = np.array([row["item_id"] for row in rows[: 2 * width]], np.int64).reshape(2, width)
    user = {"user_id": rows[0]["user_id"]}
    result = client.infer(
        "ranker",
        [tensor("history", histories)],
        parameters={"context": json.dumps(user)},
        headers=dict(server.headers),
    )
    assert result.as_numpy("click_score").tolist() == expected(
        {"history": histories.tolist()}, user
    )


def test_metadata_and_health(server, client):
    options = {"headers": server.headers}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("ranker", "1", **options)
    assert not client.is_model_ready("ranker", "2", **options)
    assert not client.is_model_ready("other", **options)
    assert client.get_server_metadata(**options)["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("ranker", **options)
    assert {each["name"]: each["datatype"] for each in metadata["inputs"]} == dict.fromkeys(
        ["user_id", "item_id", ODD_NAME, "history", "tags"], "BYTES"
    ) | {"price": "FP64"}
    assert metadata["outputs"] == [{"name": "click_score", "datatype": "FP32", "shape": [-1]}]
    with pytest.raises(InferenceServerException, match="only version 1"):
        client.infer(
            "ranker", [tensor("price", np.ones(1))], model_version="2", headers=dict(server.headers)
        )


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"])
def test_the_token_guards_all_but_health(server, given):
    headers = {"Authorization": given}
    for path, body in [("/predict", "{}"), (INFER, "{}"), ("/metrics", None), ("/v2", None)]:
        assert server.request(path, body, headers)[0] == 401
    for path in ("/health", "/ready"):
        assert server.request(path, None, headers)[0] == 200


def nested(levels):
    """Inside the body, its rows and a row."""
    return '{"rows": [{"price": 1, "x": ' + "[" * (levels - 3) + "1" + "]" * (levels - 3) + "}]}"


def test_requests_at_the_limits_are_answered(server):
    assert len(server.predict([{"price": 1}] * 3000)["scores"]["click"]) == 3000
    assert server.request("/predict", '{"rows": []}'.ljust(MIB))[0] == 200
    assert server.request("/predict", nested(200))[0] == 200


REFUSED = {
    "empty": ("/predict", "", 400, "not JSON"),
    "not UTF-8": ("/predict", b'{"rows": [{"price": "\xff"}]}', 400, "not JSON"),
    "no rows": ("/predict", {"price": 1}, 400, "an object such as"),
    "misspelt": ("/predict", {"rows": [], "contxt": {}}, 400, '"contxt"'),
    "a path": ("/predict", {"rows": str(EXPORT.parent / "clicks.parquet")}, 400, "list of objects"),
    "paths": ("/predict", {"rows": [str(EXPORT.parent / "clicks.parquet")]}, 400, "row 0"),
    "a bare row": ("/predict", {"rows": {"price": 1}}, 400, "must be a list"),
    "a bad value": ("/predict", {"rows": [{"price": "dear"}]}, 400, "price"),
    "no column": ("/predict", {"rows": [{"prize": 1}]}, 400, "none of the model's columns"),
    "context": ("/predict", {"rows": [{"price": 1}], "context": []}, 400, '"context" must'),
    "deep": ("/predict", nested(201), 400, "200 levels"),
    "very deep": (INFER, "[" * MIB, 400, "200 levels"),
    "large": ("/predict", " " * (8 * MIB), 413, "1,048,576 bytes"),
    "records": ("/predict", {"rows": [{}] * 3001}, 413, "3,001 rows"),
    "columns": ("/predict", {"rows": {"price": [1] * 3001}}, 413, "3,001 rows"),
    "rows times context": (
        "/predict",
        {"rows": [{"price": 1}] * 3000, "context": {"history": [1] * 2000}},
        413,
        "the context may have",
    ),
    "lists crossed": (
        "/predict",
        {"rows": [{"tags": [1] * 20}] * 3000, "context": {"History": [1] * 20}},
        413,
        "1,200,000 combinations",
    ),
    "method": ("/predict", None, 405, "POST"),
    "no inputs": (INFER, {"inputs": []}, 400, "inputs"),
    "long": (INFER, one_input(shape=[10**12]), 413, "rows"),
    "wide": (INFER, one_input(shape=[0, 10**12], data=[]), 413, "declare"),
    "negative": (INFER, one_input(shape=[-1]), 400, "inputs.0.shape.0"),
    "short": (INFER, one_input(shape=[2]), 400, "has 1 values"),
    "a fraction": (INFER, one_input(data=[1.5]), 400, "not INT64"),
    "overflow": (INFER, one_input(data=[2**63]), 400, "range"),
    "datatype": (INFER, one_input(datatype="TEXT"), 400, "datatypes"),
    "no data": (INFER, one_input(data=None), 400, "either"),
    "no bytes": (INFER, one_input(parameters={"binary_data_size": 8}), 400, "declare 8 bytes"),
    "twice": (INFER, {"inputs": one_input()["inputs"] * 2}, 400, "twice"),
    "uneven": (
        INFER,
        {"inputs": one_input()["inputs"] + one_input(name="x", shape=[2], data=[1, 2])["inputs"]},
        400,
        "has 2 rows",
    ),
    "a cut list": (INFER, one_input(name="History", datatype="BYTES", data=["[1,"]), 400, "JSON"),
    "output": (INFER, one_input() | {"outputs": [{"name": "click"}]}, 400, "only click_score"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(server, case):
    path, body, status, message = REFUSED[case]
    found, answer = server.request(path, body)
    assert found == status, answer
    assert message in answer["error"]


@pytest.mark.parametrize(
    ("datatype", "binary"),
    [("INT64", b"1234"), ("BYTES", b"\xff\xff\xff\xffab"), ("BYTES", b"\0" * 8), ("BYTES", b"\0")],
)
def test_binary_data_that_does_not_fit_its_shape(server, datatype, binary):
    sized = {"binary_data_size": len(binary)}
    text = json.dumps(one_input(datatype=datatype, data=None, parameters=sized)).encode()
    for length, message in [(len(text), 'input "item_id"'), (-1, "Length"), (10**6, "Length")]:
        headers = {"Inference-Header-Content-Length": length}
        status, answer = server.request(INFER, text + binary, headers)
        assert status == 400
        assert message in answer["error"]


def test_compressed_and_chunked_bodies(server):
    body = b'{"rows": []}'
    for encoding, data, status in [
        ("gzip", gzip.compress(body), 200),
        ("gzip", gzip.compress(body.ljust(MIB + 1)), 413),
        ("deflate", zlib.compress(body)[:-2], 400),
        ("gzip", body, 400),
        ("br", body, 415),
    ]:
        assert server.request("/predict", data, {"Content-Encoding": encoding})[0] == status
    assert server.request("/predict", iter([body[:5], body[5:]]))[0] == 200
    assert server.request("/predict", iter([body, b" " * MIB]))[0] == 413


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=5,
)
ROW = st.dictionaries(st.sampled_from(["item_id", "price", "history", ODD_NAME]), JSON)


@given(st.lists(ROW, max_size=2) | ROW, st.none() | ROW, st.sampled_from(["shape", "data"]), JSON)
def test_no_json_makes_the_server_fail(server, rows, context, key, value):
    assert server.request("/predict", {"rows": rows, "context": context})[0] in (200, 400)
    assert server.request(INFER, one_input(**{key: value}))[0] in (200, 400, 413)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 hello", 400),
        (head("Content-Length: x"), 400),
        (head("Content-Length: 99999999999"), 413),
        (head("X: " + "x" * 66_000), 431),
        (head("X: " + "x" * 66_000)[:-4], 431),
        (head("Connection: Upgrade", "Upgrade: h2c", "Content-Length: 11") + b'{"rows":[]}', 200),
    ],
    ids=["not HTTP", "bad length", "huge length", "headers", "endless headers", "offer of HTTP/2"],
)
def test_raw_requests(server, sent, status):
    with server.connect() as connection:
        connection.sendall(sent)
        assert answer_on(connection)[0] == status


def test_slow_clients_are_refused_and_harm_no_other(server, rows):
    with contextlib.ExitStack() as stack:
        idle, silent, *slow = (stack.enter_context(server.connect()) for _ in range(72))
        request = head("Content-Length: 11") + b'{"rows":[]}'
        idle.sendall(request)
        assert answer_on(idle)[0] == 200
        slow[0].sendall(head()[:30])
        for connection in slow[1:]:
            connection.sendall(head(f"Content-Length: {MIB}") + b"{")
        assert server.request("/health")[0] == 200
        server.predict(rows)
        statuses = [answer_on(connection)[0] for connection in slow]
        assert sorted(statuses) == [408] * 65 + [503] * 5
        assert silent.recv(1) == b""
        idle.sendall(request)
        assert answer_on(idle)[0] == 200
    assert server.request("/predict", '{"rows": []}'.ljust(MIB))[0] == 200


def test_a_client_that_never_reads_is_dropped(server):
    body = json.dumps(one_input() | {"id": "x" * (MIB - 200)}).encode()
    request = head(f"Content-Length: {len(body)}", path=INFER) + body

    def send_without_reading():
        for _ in range(200):
            connection.sendall(request)

    with server.connect() as connection, pytest.raises(ConnectionError):
        send_without_reading()


def test_health_is_answered_during_a_long_request_and_a_failure_is_one_line(monkeypatch, capsys):
    monkeypatch.delenv("HEADRACE_TOKEN", raising=False)
    settings = settings_of(_parser().parse_args(["serve", str(EXPORT)]))
    app = App(Service(settings, Versions(str(EXPORT), 1), Metrics(None)), all_routes("model"))
    scoring, checked, statuses = threading.Event(), threading.Event(), []

    def score_slowly(*_):
        scoring.set()
        checked.wait(10)
        raise RuntimeError("a user's\n\x1b[2J text")

    async def call(method, path, body):
        async def receive():
            return {"type": "http.request", "body": body, "more_body": False}

        async def send(message):
            statuses.append(message.get("status"))

        await app({"method": method, "path": path, "headers": []}, receive, send)

    async def check_health():
        await asyncio.to_thread(scoring.wait, 10)
        await call("GET", "/health", b"")
        checked.set()

    async def both():
        body = json.dumps({"rows": [{"price": 1}] * 200}).encode()
        await asyncio.gather(call("POST", "/predict", body), check_health())

    monkeypatch.setattr(hr.Predictor, "_predict_counting", score_slowly)
    asyncio.run(both())
    assert statuses[::2] == [200, 500]
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(r"a user's\n\x1b[2J text")


def test_mistakes_at_the_start(cli, tmp_path, monkeypatch):
    assert "holds none" in cli("serve", tmp_path, "--port", 0, status=2)
    (tmp_path / "3").mkdir()
    assert "3/export.json is missing" in cli("serve", tmp_path, "--port", 0, status=2)
    assert "not a port" in cli("serve", EXPORT, "--port", 65536, status=2)
    assert "letters" in cli("serve", EXPORT, "--name", "a/b", status=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("serve", EXPORT, "--port", taken.getsockname()[1], status=2)
    assert TOKEN not in cli("serve", EXPORT, "--token-file", TOKEN, status=2)
    monkeypatch.setenv("HEADRACE_TOKEN", "")
    assert "must hold one token" in cli("serve", EXPORT, status=2)
