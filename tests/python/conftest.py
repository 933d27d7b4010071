import os
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, settings

from headrace._cli.main import main
from headrace._train.synthetic import click_log

# No test may ask a cloud's metadata address for credentials or a region.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("HEADRACE_EXAMPLES", "100")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def real_data():
    """Public data sets that may not be committed; docs/contributing.md lists them."""
    folder = Path(os.environ.get("HEADRACE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set HEADRACE_DATA")
    return folder


@pytest.fixture
def parquet(tmp_path):
    """Writes columns to a new Parquet file, and gives its path."""
    written = []

    def write(columns, name=None, **options):
        path = tmp_path / (name or f"part-{len(written):03}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)
        written.append(path)
        return path

    return write


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A folder with a synthetic train.parquet and test.parquet."""
    folder = tmp_path_factory.mktemp("clicks")
    log, _ = click_log(7000, seed=2)
    pq.write_table(log[:5000], folder / "train.parquet", row_group_size=500)
    pq.write_table(log[5000:], folder / "test.parquet")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command, checks its exit status, and gives its output or else its message."""

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        output, errors = capsys.readouterr()
        assert code == status, errors
        return errors if status else output

    return run


@pytest.fixture
def bucket():
    """A file system with the bucket "models", and the variables that lead to it."""
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    store = pyarrow.fs.S3FileSystem(
        access_key="dummy",
        secret_key="dummy",
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    store.create_dir("models")
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    yield store, variables
    moto.stop()
