import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import headrace as hr
import headrace.torch as ht
from helpers import contents, one_table, ragged, run_python

ROWS, DIM = 20, 4


class Ours(nn.Module):
    def __init__(self, optimizer):
        super().__init__()
        features = {"x": hr.Feature("t"), "s": hr.Feature("t", pooling=None, max_length=3)}
        self.embeddings = hr.Embeddings({"t": hr.Table(DIM, optimizer)}, features)
        self.embeddings.write("t", range(ROWS), np.random.default_rng(0).normal(size=(ROWS, DIM)))
        self.layer = ht.Embedding(self.embeddings)
        torch.manual_seed(0)
        self.head = nn.Linear(DIM, 1)

    def forward(self, batch):
        found = self.layer(batch)
        return self.head(found.packed * found["s"].sum(1)).float().square().mean()

    def weights(self):
        return [torch.from_numpy(self.embeddings.read("t", range(ROWS))), *self.head.parameters()]


class Dense(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.table, self.head = nn.Parameter(ours.weights()[0]), copy.deepcopy(ours.head)

    def forward(self, batch):
        return (
            self.head(self.table[batch["x"]] * self.table[batch["s"]].sum(1))
            .float()
            .square()
            .mean()
        )


def batches(count):
    rng = np.random.default_rng(1)
    return [
        {"x": rng.integers(0, ROWS, 8), "s": rng.integers(0, ROWS, (8, 3))} for _ in range(count)
    ]


def pair(**clipping):
    ours = Ours(hr.SGD(0.02))
    dense = Dense(ours)
    optimizer = ht.Optimizer(torch.optim.SGD(ours.parameters(), 0.01), ours.embeddings, **clipping)
    groups = [{"params": dense.head.parameters()}, {"params": [dense.table], "lr": 0.02}]
    return ours, optimizer, dense, torch.optim.SGD(groups, 0.01)


def assert_same_weights(ours, dense):
    torch.testing.assert_close(ours.weights(), list(dense.parameters()), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "clipping",
    [{}, {"global_clipnorm": 0.5}, {"clipvalue": 0.1}, {"clipvalue": 0.2, "global_clipnorm": 0.5}],
)
def test_accumulation_and_clipping_equal_dense_pytorch(clipping):
    ours, optimizer, dense, reference = pair(**clipping)
    for step, batch in enumerate(batches(12), 1):
        ours(batch).backward()
        dense(batch).backward()
        if step % 3 == 0:
            nn.utils.clip_grad_value_(dense.parameters(), clipping.get("clipvalue", 1e9))
            nn.utils.clip_grad_norm_(dense.parameters(), clipping.get("global_clipnorm", 1e9))
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
    assert_same_weights(ours, dense)


def test_dense_gradient_3_and_table_gradient_4_clipped_to_norm_1():
    embeddings = one_table(1, hr.SGD(1), initializer=hr.Constant())
    weight = torch.zeros(1, requires_grad=True)
    optimizer = ht.Optimizer(torch.optim.SGD([weight], 1), embeddings, global_clipnorm=1)
    (3 * weight + 4 * ht.Embedding(embeddings)({"x": [0]})["x"]).sum().backward()
    optimizer.step()
    assert (weight.item(), embeddings.read("t", [0]).item()) == pytest.approx((-0.6, -0.8))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5),
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: step / 4),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 6),
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.03, total_steps=9, cycle_momentum=False),
    ],
)
def test_schedulers_cover_the_tables(schedule):
    ours, optimizer, dense, reference = pair()
    for model, each in ((ours, optimizer), (dense, reference)):
        scheduler = schedule(each)
        for batch in batches(8):
            each.zero_grad()
            model(batch).backward()
            each.step()
            scheduler.step()
    assert_same_weights(ours, dense)


@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_loss_scaling_equals_dense_pytorch_through_overflows(clear):
    ours, optimizer, dense, reference = pair()
    scales = []
    for model, each in ((ours, optimizer), (dense, reference)):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
        for batch in batches(16):
            (each if clear == "optimizer" else model).zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch)
            scaler.scale(loss).backward()
            scaler.step(each)
            scaler.update()
        scales.append(scaler.get_scale())
    assert 0 < ours.embeddings.steps < 16
    assert scales[0] == scales[1]
    assert_same_weights(ours, dense)


def test_a_scaler_sees_an_overflow_that_only_the_tables_have():
    embeddings = one_table()
    layer, optimizer = ht.Embedding(embeddings), ht.Optimizer(None, embeddings)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120)
    loss = layer({"x": [1]}).packed.sum() * 1000
    before = contents(embeddings)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**119
    assert contents(embeddings) == before


def test_a_dense_nan_skips_the_tables_too():
    ours, optimizer, dense, _ = pair()
    ours(batches(1)[0]).backward()
    ours.head.bias.grad[0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_weights(ours, dense)


def test_eval_adds_no_rows_and_an_unused_feature_takes_no_step():
    tables = {name: hr.Table(2, hr.SGD(1, weight_decay=0.5)) for name in "ab"}
    embeddings = hr.Embeddings(tables, {"a": hr.Feature("a", pooling=None), "b": hr.Feature("b")})
    layer, batch = ht.Embedding(embeddings), {"a": ragged([[1, 2]]), "b": torch.tensor([3])}
    assert not layer.eval()(batch).packed.requires_grad
    assert contents(embeddings) == {"a": {}, "b": {}}
    found = layer.train()(batch)
    before = contents(embeddings)
    found["a"].values.sum().backward()
    ht.Optimizer(None, embeddings).step()
    assert contents(embeddings)["a"] != before["a"]
    assert contents(embeddings)["b"] == before["b"]


def test_state_dicts_carry_tables_rates_and_optimizer_state():
    def build():
        model = Ours(hr.Adam(0.01))
        optimizer = ht.Optimizer(torch.optim.Adam(model.parameters()), model.embeddings)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def train(model, optimizer, scheduler):
        for batch in batches(4):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    original, resumed, file = build(), build(), io.BytesIO()
    train(*original)
    torch.save([part.state_dict() for part in original], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(*original)
    train(*resumed)
    torch.testing.assert_close(resumed[0].weights(), original[0].weights(), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match=r"Missing key.*tables"):
        resumed[0].layer.load_state_dict({})


def test_dlrm_takes_every_pair_of_vectors_once():
    model = ht.models.DLRM(ht.models.Shape(numbers=2, vectors=3, dim=4), hidden=())
    numbers, packed = torch.randn(5, 2), torch.randn(5, 12)
    vectors = [model.bottom(numbers), *packed.split(4, 1)]
    dots = [(vectors[i] * vectors[j]).sum(1, True) for i in range(4) for j in range(i)]
    expected = model.top(torch.cat([vectors[0], *dots], 1))
    torch.testing.assert_close(model(ht.models.Inputs(numbers, packed)), expected)


@pytest.mark.parametrize(
    ("rows", "vectors", "dim"), [(150, 26, 16), (3, 40, 29), (2, 0, 1), (0, 2, 4)]
)
def test_dlrms_kernel_equals_pytorchs_operators(rows, vectors, dim):
    model = ht.models.DLRM(ht.models.Shape(numbers=2, vectors=vectors, dim=dim), hidden=())
    numbers, packed, results = torch.randn(rows, 2), torch.randn(rows, vectors * dim), []
    for dtype in (torch.float32, torch.float64):
        inputs = [each.to(dtype).requires_grad_() for each in (numbers.clone(), packed.clone())]
        logits = model.to(dtype)(ht.models.Inputs(*inputs))
        results.append([logits, *torch.autograd.grad(logits.square().sum(), inputs)])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("attention", [(), (5, 3)])
def test_dins_attention_equals_an_mlp_on_each_item(attention):
    torch.manual_seed(0)
    shape = ht.models.Shape(numbers=0, vectors=1, dim=4, histories=(ht.models.History(3, 0),))
    model = ht.models.DIN(shape, attention=attention)
    targets, histories, lengths = torch.randn(4, 4), torch.zeros(4, 3, 4), torch.arange(4)
    pooled, (layer,) = torch.zeros(4, 4), model.attention
    for row, target in enumerate(targets):
        for age in range(row):
            histories[row, row - 1 - age] = item = torch.randn(4)
            score = layer.score(torch.cat([item, target, item * target, layer.recency[age]]))
            pooled[row] += (score + 0.5**age) * item
    inputs = ht.models.Inputs(torch.zeros(4, 0), targets, None, [histories], [lengths])
    found, expected = (
        [logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))]
        for logits in (model(inputs), model.deep(torch.cat([targets, pooled, pooled * targets], 1)))
    )
    torch.testing.assert_close(found, expected)


def test_the_core_imports_no_framework_and_a_command_says_what_to_install():
    for package in ("pydantic", "ruamel.yaml"):
        pytest.importorskip(package, reason=f"the command needs {package}")
    code = """
        import sys, headrace
        from headrace._cli.main import main
        assert not {"torch", "tensorflow", "keras", "jax"} & set(sys.modules)
        sys.modules["torch"] = None
        sys.stderr = sys.stdout
        assert main(["demo"]) == 2
    """
    assert "pip install 'headrace[torch]'" in run_python(code)
