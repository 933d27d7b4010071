"""`headrace export` and `hr.Predictor` give the trainer's scores."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace as hr
from helpers import run_python


@pytest.fixture
def exported(cli, clicks, tmp_path):
    def export(*training, exporting=()):
        cli(
            "train",
            "--data",
            clicks / "train.parquet",
            "--output",
            tmp_path / "run",
            "--batch-size",
            200,
            "--epochs",
            1,
            *training,
        )
        cli(
            "predict",
            tmp_path / "run",
            "--data",
            clicks / "test.parquet",
            "--output",
            tmp_path / "scores",
        )
        cli("export", tmp_path / "run", "--output", tmp_path / "export", *exporting)
        scores = pq.read_table(tmp_path / "scores").to_pydict()
        return tmp_path / "export", {
            name.removesuffix("_score"): values for name, values in scores.items()
        }

    return export


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--model", "wide_deep", "--ignore", "price"],
        ["--model", "deepfm"],
        ["--model", "dlrm", "--ignore", "price"],
        ["--model", "dcn_v2", "--set", "model.structure=parallel", "model.low_rank=4"],
        ["--model", "din"],
        ["--model", "mmoe", "--label", "price"],
    ],
    ids=lambda options: options[1],
)
def test_every_model(exported, clicks, options):
    folder, scores = exported("--label", "click", *options)
    predictor, rows = (
        hr.Predictor(folder),
        pq.read_table(clicks / "test.parquet").drop_columns(list(scores)),
    )
    for given, count in [
        (rows, 2000),
        (rows[:9].to_pydict(), 9),
        (rows[:1].to_pylist(), 1),
        (rows[:0], 0),
    ]:
        for label, found in predictor.predict(given).items():
            np.testing.assert_allclose(found, scores[label][:count], rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("int8", 1e-2)])
def test_smaller_tables_without_pytorch(exported, clicks, tmp_path, dtype, tolerance):
    folder, scores = exported("--label", "click", exporting=["--tables", dtype])
    (tmp_path / "run").rename(tmp_path / "gone")
    code = """
        import sys
        sys.modules["torch"] = None
        import headrace as hr
        print(hr.Predictor(sys.argv[1]).predict(sys.argv[2])["click"].tolist())
    """
    errors = np.abs(
        np.subtract(json.loads(run_python(code, folder, clicks / "test.parquet")), scores["click"])
    )
    assert 0 < errors.max() < tolerance


def test_threads_raw_rows_and_mistakes(cli, exported, clicks, tmp_path):
    folder, _ = exported("--label", "click")
    predictor, rows = hr.Predictor(folder), pq.read_table(clicks / "test.parquet")

    def score(size):
        return predictor.predict(rows[: 37 * size + 1])["click"].tolist()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(score, range(48))) == list(map(score, range(48)))
    unknown = {"user_id": 1, "item_id": None, "site": None, "price": None, "history": []}
    assert 0 < predictor.predict([unknown])["click"][0] < 1
    with pytest.raises(hr.DataError, match='no column "price"'):
        predictor.predict(rows.drop_columns("price"))
    assert "not empty" in cli("export", tmp_path / "run", "--output", folder, status=2)
    (folder / "model.onnx").write_bytes(b"?")
    with pytest.raises(hr.CheckpointError, match=r"model\.onnx"):
        hr.Predictor(folder)
