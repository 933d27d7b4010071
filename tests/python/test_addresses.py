"""The addresses of object stores. Nothing here connects to one."""

import pytest

import headrace as hr
from headrace import _core
from headrace._storage.stores import open_store, storable_address, without_secrets

ENDPOINT = "endpoint_override=http://127.0.0.1:9&region=us-east-1"


@pytest.mark.parametrize(
    ("address", "shown", "stored"),
    [
        ("s3://key:hush@logs/a/", "s3://logs/a", "s3://logs/a/"),
        ("s3a://key:hush@logs/me@home/a b", "s3a://logs/me@home/a b", None),
        ("s3://logs/me@home/day=?/*.csv", "s3://logs/me@home/day=?/*.csv", None),
        (f"s3://key:hush@logs/a?{ENDPOINT}", "s3://logs/a", f"s3://logs/a?{ENDPOINT}"),
        (f"s3://logs?token=hush&{ENDPOINT}", "s3://logs", f"s3://logs?{ENDPOINT}"),
        ("s3://logs/a?X-Amz-Signature=hush", "s3://logs/a", None),
        ("s3://logs/a?region=r?token=hush", "s3://logs/a", "s3://logs/a?region=r"),
        ("s3://key:hu/sh@logs/me@home", "s3://logs/me@home", None),
        ("s3://key:hu@sh@logs/a", "s3://logs/a", None),
        ("s3://key:hush/a", "s3://", None),
        (
            "s3://logs/a?endpoint_override=http%3A%2F%2Fme%3Ahush%40127.0.0.1",
            "s3://logs/a",
            "s3://logs/a?endpoint_override=http://127.0.0.1",
        ),
        ("hdfs://127.0.0.1:8020/me@home", "hdfs://127.0.0.1:8020/me@home", None),
        ("gs://anonymous@logs/a", "gs://logs/a", "gs://anonymous@logs/a"),
        ("gs://me:hush@logs/a", "gs://logs/a", None),
        ("file:///me@home/a?b=c", "file:///me@home/a?b=c", None),
        ("me@home/\udcff?b=c", "me@home/\udcff?b=c", None),
    ],
)
def test_secrets_go_and_the_path_stays(address, shown, stored):
    assert without_secrets(address) == shown
    assert storable_address(address) == (stored or shown)


def test_an_address_that_is_not_utf8_names_no_other_object():
    with pytest.raises(hr.ConfigError, match=r"s3://logs/caf. is not UTF-8"):
        open_store(f"s3://key:hush@logs/caf\udce9?{ENDPOINT}")


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def test_the_path_is_taken_as_written_and_the_environment_fills_in(environment):
    source = "s3a://logs/region=eu/a b%20@c/"
    assert _core.StoreUri(source).root_for_arrow() == (
        "s3://logs/?endpoint_override=http%3A%2F%2F127.0.0.1%3A9&region=us-east-1"
    )
    store, path = open_store(source)
    assert (store.region, path) == ("us-east-1", "logs/region=eu/a b%20@c")


@pytest.mark.parametrize(
    "address",
    [
        "s3://key:hush/more@logs/a",
        "s3://key:hush hush@logs/a",
        "nosuch://key:hush@logs/a",
        "nosuch://logs/a?token=hush",
    ],
)
def test_the_loader_and_runs_refuse_alike_and_show_no_secret(environment, address):
    with pytest.raises(hr.DataError) as loading:
        hr.Dataset(address, 1)
    with pytest.raises(hr.ConfigError) as opening:
        open_store(address)
    with pytest.raises(hr.ConfigError) as saving:
        hr.Embeddings.open(address)
    assert "hush" not in f"{loading.value} {opening.value} {saving.value}"
