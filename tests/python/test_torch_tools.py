"""PyTorch's own tools, used on a model with tables, give the dense model's result or an error."""

import copy
import pickle

import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
import headrace.torch as ht
from helpers import contents, one_table
from test_torch import Ours, assert_same_weights, batches, pair


@pytest.mark.slow
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_models_zero_grad_reaches_the_tables(set_to_none):
    ours, optimizer, dense, reference = pair()
    for model, each in ((ours, optimizer), (dense, reference)):
        for step, batch in enumerate(batches(9)):
            loss = model(batch)
            model.zero_grad(set_to_none)
            loss.backward()
            if step % 3 == 1:
                model.zero_grad(set_to_none)
            if step % 3:
                each.step()
    assert_same_weights(ours, dense)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_zero_grad_of_a_copy(clone):
    model = clone(Ours(hr.SGD(1)))
    before = contents(model.embeddings)
    model(batches(1)[0]).backward()
    model.zero_grad()
    model.embeddings.step()
    assert contents(model.embeddings) == before


@pytest.mark.parametrize("scale", [1, 2.0**16, 2.0**86, 2.0**115])
@pytest.mark.parametrize("has_anchor", [True, False])
def test_scaling_and_clip_grad_norm_cover_the_tables(scale, has_anchor):
    ours, optimizer, dense, reference = pair()
    if not has_anchor:
        optimizer = ht.Optimizer(torch.optim.SGD(ours.head.parameters(), 0.01), ours.embeddings)
    for model, each in ((ours, optimizer), (dense, reference)):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for batch in batches(4):
            scaler.scale(model(batch)).backward()
            scaler.unscale_(each)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(each)
            scaler.update()
            model.zero_grad()
    assert ours.embeddings.steps == 4
    assert_same_weights(ours, dense)


def test_clipping_between_backward_passes():
    ours, optimizer, dense, reference = pair()
    for model, each in ((ours, optimizer), (dense, reference)):
        for batch in batches(3):
            model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        each.step()
    assert_same_weights(ours, dense)


def test_clip_grad_value_is_refused():
    ours, optimizer, _, _ = pair()
    ours(batches(1)[0]).backward()
    nn.utils.clip_grad_value_(ours.parameters(), 0.01)
    with pytest.raises(hr.ConfigError, match="clipvalue"):
        optimizer.step()


@pytest.mark.parametrize("mistake", ["all", "head", "inner", "other tables"])
def test_an_optimizer_that_leaves_the_tables_out_is_an_error(mistake):
    model, [batch] = Ours(hr.SGD(0.1)), batches(1)
    optimizer = torch.optim.SGD((model.head if mistake == "head" else model).parameters(), 0.1)
    if mistake == "inner":
        unused = ht.Optimizer(optimizer, model.embeddings)
        assert unused.dense is optimizer
    elif mistake == "other tables":
        optimizer = ht.Optimizer(optimizer, one_table())
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(hr.ConfigError, match=r"headrace\.torch\.Optimizer"):
        model(batch)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_plain_optimizer_beside_frozen_tables_or_their_own_step(frozen):
    model = Ours(hr.SGD(0.1))
    model.layer.requires_grad_(not frozen)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), contents(model.embeddings)
    for batch in batches(3):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.embeddings.step()
    assert (contents(model.embeddings) == before) == frozen


def test_activation_checkpointing():
    ours, optimizer, dense, reference = pair()
    for batch in batches(3):
        checkpoint(ours, batch, use_reentrant=False).backward()
        dense(batch).backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert_same_weights(ours, dense)
    for counting in ({"admit_after": 2}, {"max_rows": 9, "eviction": "lfu"}):
        layer = ht.Embedding(one_table(**counting))
        loss = checkpoint(lambda f: f({"x": [1]}).packed.square().sum(), layer, use_reentrant=False)
        with pytest.raises(hr.ConfigError, match="twice"):
            loss.backward()


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = ht.Embedding(one_table(2)), nn.Linear(2, 1)

    def forward(self, batch):
        return self.head(self.layer(batch).packed)


@pytest.mark.slow
@pytest.mark.parametrize("stores_wrappers", [False, True])
def test_compiled_and_plain_models_share_their_runs(tmp_path, monkeypatch, stores_wrappers):
    data = hr.Dataset(pa.table({"x": range(8), "y": [0, 1] * 4}), 4)
    trained = ht.Trainer(torch.compile(Scorer(), backend="eager"), "y")
    with monkeypatch.context() as patch:
        if stores_wrappers:
            # As version 1 of a run has them.
            patch.setattr("headrace.torch._state.plain_name", lambda name: name)
        trained.fit(data, output=tmp_path / "run", verbose=False)
    partly = Scorer()
    partly.head = torch.compile(partly.head, backend="eager")
    for model in (Scorer(), partly, torch.compile(Scorer(), backend="eager")):
        for take in (ht.Trainer.load, ht.Trainer.warm_start):
            nn.init.zeros_(model.head.weight)
            take(trainer := ht.Trainer(model, "y"), tmp_path / "run")
            assert trainer.evaluate(data)["loss"] == pytest.approx(trained.evaluate(data)["loss"])
