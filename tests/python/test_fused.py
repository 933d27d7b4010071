"""The fused dense operators, against autograd on PyTorch's own operators in float64."""

import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import headrace as hr
import headrace.torch as ht
from headrace import _core
from headrace.torch import models
from headrace.torch._fused import split_columns

WIDTHS = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 64, 65, 100, 150]))
ROWS = st.sampled_from([0, 1, 5, 48, 49, 131, 600])


def is_fused(output):
    return type(output.grad_fn).__name__ == "_FusedBackward"


def scrambled(module):
    """Ones and zeros in the starting weights would hide a missing factor or term."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def results(module, inputs, call):
    inputs = [each.detach().requires_grad_() for each in inputs]
    module.zero_grad()
    output = call(module, inputs)
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view_as(output)
    output.backward(weights)
    return output, [each.grad for each in [*inputs, *module.parameters()]]


def assert_equals_autograd(module, inputs, call=lambda module, inputs: module(*inputs), fused=True):
    output, gradients = results(module, inputs, call)
    assert is_fused(output) == fused
    exact, expected = results(copy.deepcopy(module).double(), [x.double() for x in inputs], call)
    assert not is_fused(exact)
    for found, wanted in zip([output, *gradients], [exact, *expected], strict=True):
        if wanted is None:
            assert found is None or not found.any()
            continue
        largest = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=3e-4 * max(largest, 1))


@settings(max_examples=60)
@given(
    ROWS,
    st.lists(WIDTHS, min_size=1, max_size=3),
    st.lists(WIDTHS.filter(lambda width: width != 2), min_size=1, max_size=3),
    st.sampled_from([None, 1, 3, 17]),
    st.booleans(),
)
def test_an_mlp_of_any_widths(rows, inputs, hidden, outputs, layer_norm):
    torch.manual_seed(0)
    mlp = scrambled(ht.MLP([sum(inputs), *hidden], outputs, layer_norm=layer_norm))
    assert_equals_autograd(mlp, torch.randn(rows, sum(inputs) + 3)[:, 3:].split(inputs, 1))


def test_layers_that_are_deeper_than_a_block():
    torch.manual_seed(0)
    assert_equals_autograd(ht.MLP([1100], 700), [torch.randn(300, 1100)])


@settings(max_examples=40)
@given(ROWS, st.integers(1, 40), st.sampled_from([1, 3, 8, 16, 21, 32]), st.booleans())
def test_dot_products(rows, count, dim, has_top):
    torch.manual_seed(0)
    top = ht.MLP([dim + count * (count - 1) // 2, 9], 2) if has_top else None
    vectors = torch.randn(rows, count * dim).split([dim, (count - 1) * dim], 1)
    assert_equals_autograd(ht.DotInteraction(count, dim, top), vectors)


@settings(max_examples=30)
@given(ROWS, st.integers(1, 12), st.sampled_from([1, 3, 8, 16, 29]), st.integers(1, 3))
def test_a_factorization_machine(rows, count, dim, outputs):
    torch.manual_seed(0)
    machine = scrambled(ht.FactorizationMachine(dim, outputs))
    assert_equals_autograd(machine, [torch.randn(rows, count * dim)])


def test_the_interactions_give_the_pairs_of_their_definitions():
    a, b, c = torch.randn(3, 4, 5)
    dots = [(x * y).sum(1, keepdim=True) for x, y in ((b, a), (c, a), (c, b))]
    torch.testing.assert_close(ht.DotInteraction(3, 5)(a, b, c), torch.cat([a, *dots], 1))
    torch.testing.assert_close(ht.FactorizationMachine(5)(torch.cat([a, b, c], 1)), sum(dots))


MODELS = {
    "wide_deep": (models.WideDeep, {}),
    "linear": (models.WideDeep, {"hidden": []}),
    "deepfm": (models.DeepFM, {}),
    "gated": (models.DeepFM, {"gated": True}),
    "dlrm": (models.DLRM, {}),
    "dcn_v2": (models.DCNv2, {}),
    "low_rank": (models.DCNv2, {"low_rank": 7, "structure": "parallel"}),
    "crosses_alone": (models.DCNv2, {"low_rank": 5, "hidden": [], "cross_layers": 3}),
    "mmoe": (models.MMoE, {}),
}


def built_in(name, numbers=3, vectors=5, rows=700, **more):
    kind, options = MODELS[name]
    torch.manual_seed(1)
    shape = models.Shape(numbers=numbers, vectors=vectors, dim=12, outputs=2, wide=vectors)
    model = scrambled(kind(shape, layer_norm=True, **options, **more))

    def call(model, inputs):
        own, wide = split_columns(inputs[1], [12 * vectors, vectors])
        return model(models.Inputs(inputs[0], own, wide))

    return model, [torch.randn(rows, numbers), torch.randn(rows, 13 * vectors)], call


@pytest.mark.parametrize(("numbers", "vectors"), [(3, 5), (0, 1), (4, 0)])
@pytest.mark.parametrize("name", MODELS)
def test_the_built_in_models(name, numbers, vectors):
    ends_fused = name not in ("low_rank", "mmoe")
    assert_equals_autograd(*built_in(name, numbers, vectors), fused=ends_fused)


@pytest.mark.parametrize("name", ["gated", "dlrm", "dcn_v2"])
def test_results_are_the_same_bits_on_any_thread_count(name):
    model, inputs, call = built_in(name, rows=3000, dropout=0.2)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            torch.manual_seed(3)
            output, gradients = results(model, inputs, call)
            found.append([output, *gradients])
    finally:
        torch.set_num_threads(before)
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))


def test_a_rows_score_does_not_depend_on_its_batch():
    model, inputs, call = built_in("deepfm")
    with torch.no_grad():
        assert torch.equal(call(model, inputs)[101:104], call(model, [x[101:104] for x in inputs]))


def test_dropout_clears_its_share_and_backward_uses_the_same_units():
    torch.manual_seed(0)
    mlp, rows = ht.MLP([8, 40], dropout=0.25), torch.randn(500, 8)
    whole, output = mlp.eval()(rows), mlp.train()(rows)
    kept = output != 0
    assert kept[whole > 0].float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept, mlp(rows) != 0)
    assert len(kept.unique(dim=0)) > 490
    expected = mlp[0](rows).relu() * kept / 0.75
    torch.testing.assert_close(output, expected)
    for each in zip(
        *(
            torch.autograd.grad(x.square().mean(), list(mlp.parameters()))
            for x in (output, expected)
        ),
        strict=True,
    ):
        torch.testing.assert_close(*each)


def test_recomputing_drops_the_same_units():
    mlp, rows, found = ht.MLP([8, 40], 1, dropout=0.5), torch.randn(50, 8), []
    for call in (mlp, lambda x: checkpoint(mlp, x, use_reentrant=False)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(call(rows).sum(), mlp[0].weight)[0])
    assert torch.equal(*found)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients_and_no_other_row(bad):
    mlp, rows = ht.MLP([4, 9, 5], 1, layer_norm=True), torch.randn(7, 4)
    rows[2, 1] = bad
    output = mlp(rows)
    assert output.isfinite().flatten().tolist() == [row != 2 for row in range(7)]
    output.sum().backward()
    assert not mlp[0].weight.grad.isfinite().all()


def test_frozen_parameters_and_inputs_of_any_layout():
    mlp = ht.MLP([9, 6], 2, layer_norm=True)
    inputs = [torch.randn(3, 20).T, torch.randn(3).expand(20, 3), torch.randn(20, 6)[:, ::2]]
    assert_equals_autograd(mlp, inputs)
    assert_equals_autograd(mlp, inputs[:1], lambda mlp, inputs: mlp(*inputs * 3))
    mlp[0].requires_grad_(False)
    assert_equals_autograd(mlp, inputs)


def test_changed_and_hooked_layers_take_effect():
    mlp, rows = ht.MLP([4, 6, 6, 6], 1), torch.randn(5, 4)
    mlp[6] = mlp[3]
    assert_equals_autograd(ht.DotInteraction(1, 4, mlp), [rows])
    assert_equals_autograd(mlp, [rows.expand(2, 5, 4)], fused=False)
    mlp[1] = nn.GELU()
    assert_equals_autograd(mlp, [rows], fused=False)
    mlp[1] = nn.ReLU()
    prune.l1_unstructured(mlp[0], "weight", 0.5)
    with torch.no_grad():
        mlp[0].weight_orig.mul_(2)
    torch.testing.assert_close(mlp(rows), mlp[:](rows))


def test_split_columns_joins_gradients_from_anywhere():
    matrix = torch.randn(4, 5, requires_grad=True)
    left, right = split_columns(matrix, [2, 3])
    torch.cat([right, left], 1).backward(torch.arange(20.0).view(4, 5))
    assert torch.equal(matrix.grad, torch.arange(20.0).view(4, 5).roll(2, 1))


def test_inputs_of_the_wrong_shape_are_refused():
    with pytest.raises(hr.ConfigError, match="takes 5 columns, but was given 6"):
        ht.MLP([5, 3])(torch.zeros(2, 6))
    with pytest.raises(hr.ConfigError, match="differ in their rows"):
        ht.MLP([5, 3])(torch.zeros(2, 2), torch.zeros(3, 3))
    with pytest.raises(hr.ConfigError, match="no whole number of vectors"):
        ht.FactorizationMachine(4)(torch.zeros(2, 6))
    with pytest.raises(hr.ConfigError, match="3 vectors of 4"):
        ht.DotInteraction(3, 4)(torch.zeros(2, 8))


def test_bfloat16_trains_a_near_model_where_the_device_has_it(cli, clicks, tmp_path, monkeypatch):
    def train(precision, status=0):
        words = ["--label", "click", "--model", "dcn_v2", "--epochs", 1, "--batch-size", 500]
        words += ["--output", tmp_path / precision, "--set", f"training.precision={precision}"]
        return cli("train", "--data", clicks / "train.parquet", *words, status=status)

    monkeypatch.setattr(_core, "has_bfloat16", lambda: False)
    assert "no bfloat16" in train("bfloat16", status=2)
    monkeypatch.setattr(_core, "has_bfloat16", lambda: True)
    train("bfloat16")
    train("float32")
    # Scoring needs no such device.
    monkeypatch.setattr(_core, "has_bfloat16", lambda: False)
    half, whole = (
        json.loads(cli("evaluate", tmp_path / run, "--data", clicks / "test.parquet", "--json"))
        for run in ("bfloat16", "float32")
    )
    assert (
        1e-7
        < abs(half["metrics"]["click"]["logloss"] - whole["metrics"]["click"]["logloss"])
        < 0.01
    )
