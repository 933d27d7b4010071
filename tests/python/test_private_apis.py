"""What Headrace expects of the private parts of PyTorch, Keras and Uvicorn.

To raise an upper bound in pyproject.toml, install the new version and run the tests. These name
the private part that changed. The tests of a script's end, in test_tensorflow.py and
test_workers.py, do that for TensorFlow's iterators and Gloo's threads.
"""

import copy
import ctypes
import datetime
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import headrace as hr
import headrace.keras
import headrace.torch as ht
from headrace._serve.server.connection import Connection
from headrace._serve.server.worker import _Server
from headrace.keras import _internals as keras_internals
from headrace.torch import _internals
from headrace.torch._compiler import eager_optimizer, never_compiled
from headrace.torch._team import _openmp
from helpers import one_table


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_module_hook_is_seen(kind):
    module = nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(lambda *_: None):
        assert _internals.has_hooks(module)
    assert not _internals.has_hooks(module)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_a_func_transform_is_seen(transform):
    seen = []

    def total(x):
        seen.append(_internals.is_inside_func_transform())
        return x.sum()

    transform(total)(torch.ones(2))
    total(torch.ones(2))
    assert seen == [True, False]


def test_foreach_operators():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([1.0])]
    _internals.foreach_mul_(tensors, 2.0)
    assert [norm.item() for norm in _internals.foreach_norm(tensors)] == [10, 2]
    _internals.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1)], 0.25)
    assert [each.tolist() for each in tensors] == [[4.5, 6], [1.5]]


def test_clipping_changes_a_gradient_in_place_and_unscaling_does_not():
    weight = nn.Parameter(torch.zeros(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    weight.grad = scaler.scale(torch.ones(2))
    scaler.unscale_(torch.optim.SGD([weight]))
    assert (weight.grad.tolist(), _internals.was_changed_in_place(weight.grad)) == ([1, 1], False)
    nn.utils.clip_grad_norm_([weight], 0.5)
    assert _internals.was_changed_in_place(weight.grad)


def test_a_scaler_leaves_the_step_to_an_optimizer_that_asks():
    class Asking(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            return float(self.grad_scale)

    weight = nn.Parameter(torch.zeros(1))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    weight.grad = scaler.scale(torch.tensor([torch.inf]))
    assert scaler.step(Asking([weight])) == 4


@pytest.mark.slow
def test_the_compiler_names_its_wrapper_and_leaves_marked_functions_alone():
    marked = never_compiled(lambda x: x + torch.compiler.is_dynamo_compiling())

    class Model(nn.Linear):
        def forward(self, x):
            return marked(x + 10 * torch.compiler.is_dynamo_compiling())

    compiled = torch.compile(Model(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{_internals.COMPILED_MODULE}.weight"]
    assert [compiled(torch.zeros(1)).item() for _ in range(3)] == [10] * 3


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
def test_an_unwrapped_optimizer_equals_the_original(kind):
    found = []
    for each in (kind, eager_optimizer(kind)):
        weight = nn.Parameter(torch.tensor([1.0, -2.0]))
        optimizer = each([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
            state, optimizer = copy.deepcopy(optimizer.state_dict()), each([weight], lr=5)
            optimizer.load_state_dict(state)
        found.append(weight.tolist())
    assert found[0] == found[1] != [1, -2]


def test_the_openmp_runtime_is_the_one_that_pytorch_uses():
    max_threads, before = ctypes.CFUNCTYPE(ctypes.c_int)(_openmp()[1]), torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        assert max_threads() == before + 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="PyTorch has no NCCL")
def test_nccl_options_have_a_timeout():
    assert isinstance(torch.distributed.ProcessGroupNCCL.Options()._timeout, datetime.timedelta)


def test_a_keras_layer_finds_its_model_and_the_format_of_a_file(tmp_path):
    models, legacy = [], []

    class Spy(keras.layers.Layer):
        def call(self, x):
            models.append(keras_internals.outermost_layer(self))
            return x

        def get_config(self):
            legacy.append(keras_internals.is_using_legacy_format())
            return super().get_config()

    spy = Spy()
    model = keras.Sequential([keras.Input((1,)), keras.Sequential([spy])])
    for caller in (model, spy):
        caller(np.zeros((1, 1)))
        assert models[-1] is caller
    for name in ("model.h5", "model.keras"):
        model.save(tmp_path / name)
        assert legacy[-1] == (name == "model.h5")


def test_the_members_of_a_keras_optimizer():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert keras_internals.schedule_of(keras.optimizers.SGD(schedule)) is schedule
    optimizer = keras.optimizers.SGD(0.1, clipvalue=1, gradient_accumulation_steps=3)
    assert keras_internals.schedule_of(optimizer) is None

    first, second, unknown = (keras.Variable([0.0]) for _ in range(3))
    optimizer.apply([keras.ops.full((1,), 0.25), keras.ops.full((1,), 0.5)], [first, second])
    keys = list(map(optimizer._var_key, optimizer._trainable_variables))
    assert keys.index(optimizer._var_key(second)) == optimizer._get_variable_index(second) == 1
    assert [each.numpy().item() for each in optimizer._accumulated_gradients] == [0.25, 0.5]
    assert optimizer._iterations.numpy() == 1
    assert optimizer._variables == optimizer.variables
    assert float(optimizer._clip_gradients([keras.ops.array(7.0)])[0]) == 1
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer._check_variables_are_known([unknown])


def test_a_keras_layer_can_take_its_inputs_unconverted():
    class Plain(keras.layers.Layer):
        def call(self, features):
            return features

    layer, features = Plain(), {"ids": np.array([2**40]), "other": "text"}
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True
    assert layer(features)["ids"] is features["ids"]


@pytest.mark.parametrize(
    ("ours", "names"),
    [
        (ht.Embedding, "_save_to_state_dict _load_from_state_dict"),
        (_Server, "startup on_tick handle_exit"),
        (
            Connection,
            "data_received on_message_begin on_headers_complete on_body on_message_complete",
        ),
    ],
)
def test_overridden_methods_are_still_those_of_the_base(ours, names):
    for name in names.split():
        own, inherited = (inspect.signature(getattr(x, name)) for x in (ours, ours.__base__))
        assert list(own.parameters) == list(inherited.parameters), name


def test_tensorflows_checkpoints_ask_the_layer(tmp_path):
    with pytest.raises(hr.ConfigError, match="leave the tables out"):
        tf.train.Checkpoint(layer=headrace.keras.Embedding(one_table())).save(tmp_path / "saved")
