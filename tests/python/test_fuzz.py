"""Made-up input for the parsers that are Python. Those of C++ are fuzzed in tests/cpp/fuzz."""

import copy
import itertools
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace._cli.prepare import _source_and_key
from headrace._storage import stores

PIECES = [*"/:@?=&%#[]*. a1é\0\udcff", "//", "%2F", "%ff", "region=", "endpoint_override="]
TEXT = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
SCHEMES = st.sampled_from(["s3://", "s3a://", "gs://", "hdfs://"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2, -1, 4096, 2**31, 2**62, 2**63 - 1, 2**63, 1.0, "", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("lanes"), inner),
    max_leaves=2,
)


@given(SCHEMES | st.sampled_from(["", "file://"]), TEXT)
def test_an_address_is_parsed_or_refused(scheme, rest):
    """Nothing here opens the address."""
    address = scheme + rest
    if scheme:
        assert (stores.local_path(address) is None) == (scheme != "file://")
    with suppress(hr.DataError, hr.ConfigError):
        assert "name" in stores.child_of(address, "name")
    with suppress(hr.ConfigError):
        assert ":".join(_source_and_key(address)) == address


@given(SCHEMES, TEXT, st.sampled_from(["key:hush@logs/{}", "logs/{}?token=hush"]))
def test_no_path_makes_a_secret_show(scheme, path, form):
    address = scheme + form.format(path)
    assert "hush" not in stores.without_secrets(address) + stores.storable_address(address)


@pytest.fixture(scope="module", params=[False, True])
def dataset(request):
    rows = pa.table({"id": range(20)})
    return hr.Dataset(rows, batch_size=4, shuffle=request.param, threads=1)


@given(st.data())
def test_a_changed_dataset_state_resumes_or_changes_nothing(dataset, data):
    dataset.set_epoch(0)
    before = dataset.state_dict()
    state = copy.deepcopy(before)
    places = [(part, key) for part in (state, state["settings"]) for key in part]
    for index in data.draw(st.sets(st.integers(0, len(places) - 1), min_size=1, max_size=2)):
        part, key = places[index]
        part[key] = data.draw(VALUES)
    try:
        dataset.load_state_dict(state)
    except hr.CheckpointError:
        assert dataset.state_dict() == before
        return
    ids = list(itertools.chain.from_iterable(batch["id"] for batch in dataset))
    assert len(set(ids)) == len(ids) == 20 - 4 * state["step"]
