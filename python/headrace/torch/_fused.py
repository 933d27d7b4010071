"""Runs a sum of MLPs and interactions as one C++ operator on the CPU, forward and backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headrace import _core
from headrace.torch._internals import has_hooks, is_inside_func_transform
from headrace.torch._team import borrow_team

Interaction = _core.Interaction


class Chain(nn.Sequential):
    """A base for modules that only call their children in order, so that they can be fused."""


class Crossed(NamedTuple):
    """DCNv2's layer: the interaction's result times ``linear(x)``, plus ``x``."""

    linear: nn.Module


class Branch(NamedTuple):
    inputs: Sequence[Tensor]
    layers: Sequence[nn.Module | Crossed] | Tensor
    """Modules to apply in order, or an ``[inputs, outputs]`` matrix to multiply by."""
    interaction: Interaction = Interaction.NONE
    dim: int = 0
    gates: Tensor | None = None


class _Layer(NamedTuple):
    """As C++ takes it: parameters are indices into the operator's tensors."""

    weight: int
    bias: int | None = None
    norm_weight: int | None = None
    norm_bias: int | None = None
    norm_epsilon: float = 0.0
    relu: bool = False
    dropout: float = 0.0
    cross_layers: int = 0


class _NotFusable(Exception):
    pass


def fused_sum(*branches: Branch) -> Tensor | None:
    """The sum of the branches, or ``None`` where PyTorch's own operators have to compute it."""
    if not branches[0].inputs[0].is_cpu or _is_transformed():
        return None
    inputs = {id(tensor): tensor for branch in branches for tensor in branch.inputs}
    indices = {key: index for index, key in enumerate(inputs)}
    tensors = list(inputs.values())
    try:
        plans = [
            (
                [indices[id(tensor)] for tensor in branch.inputs],
                branch.interaction,
                branch.dim,
                _add(tensors, branch.gates),
                _layers_of(branch.layers, tensors),
            )
            for branch in branches
        ]
    except _NotFusable:
        return None
    if not all(map(_is_plain, tensors)) or any(each.dim() != 2 for each in inputs.values()):
        return None
    drops = any(layer.dropout for plan in plans for layer in plan[-1])
    seed = int(torch.empty((), dtype=torch.int64).random_()) if drops else 0
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    result: Tensor = _Fused.apply(len(inputs), plans, seed, learns, *tensors)
    return result


def _is_transformed() -> bool:
    """Whatever traces, transforms or casts a model must see PyTorch's operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or is_inside_func_transform()
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
    )


def _add(tensors: list[Tensor], parameter: Tensor | None) -> int | None:
    if parameter is None:
        return None
    tensors.append(parameter.contiguous())
    return len(tensors) - 1


def _leaves(modules: Sequence[nn.Module | Crossed]) -> Iterator[nn.Module | Crossed]:
    for module in modules:
        if isinstance(module, Crossed):
            yield module
            continue
        # A fused operator would not call the hooks, by which pruning works, for example.
        if has_hooks(module):
            raise _NotFusable
        if isinstance(module, nn.Sequential) and (
            type(module) is nn.Sequential or type(module).__base__ is Chain
        ):
            yield from _leaves(list(module))
        elif type(module) is not nn.Identity:
            yield module


def _layers_of(
    given: Sequence[nn.Module | Crossed] | Tensor, tensors: list[Tensor]
) -> list[_Layer]:
    """Appends their parameters to ``tensors``. A subclass may do anything, so types must match."""
    if isinstance(given, Tensor):
        _add(tensors, given.T)
        return [_Layer(len(tensors) - 1)]
    layers: list[_Layer] = []
    for module in _leaves(given):
        last = layers[-1] if layers else None
        if type(module) is nn.Linear:
            _add(tensors, module.weight)
            layers.append(_Layer(len(tensors) - 1, _add(tensors, module.bias)))
        elif isinstance(module, Crossed):
            own = _layers_of([module.linear], tensors)
            if not own or any(each != _Layer(each.weight, each.bias) for each in own):
                raise _NotFusable
            layers += [*own[:-1], own[-1]._replace(cross_layers=len(own))]
        elif last is None or last.cross_layers:
            raise _NotFusable
        elif type(module) is nn.ReLU:
            layers[-1] = last._replace(relu=True)
        elif type(module) is nn.Dropout and last.relu and not last.dropout and module.p < 1:
            layers[-1] = last._replace(dropout=module.p if module.training else 0.0)
        elif (
            type(module) is nn.LayerNorm
            and not last.relu
            and last.norm_weight is None
            and module.bias is not None
            and len(module.normalized_shape) == 1
        ):
            layers[-1] = last._replace(
                norm_weight=_add(tensors, module.weight),
                norm_bias=_add(tensors, module.bias),
                norm_epsilon=module.eps,
            )
        else:
            raise _NotFusable
    return layers


def _arrays(tensors: Sequence[Tensor]) -> list[Any]:
    """Rows may lie apart, but the elements of one may not."""
    return [
        (each if each.stride(-1) == 1 else each.contiguous()).numpy(force=True) for each in tensors
    ]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: int, plans: list[Any], seed: int, learns: bool, *tensors: Tensor
    ) -> Tensor:
        borrow_team()
        out, saved = _core.dense_forward(
            _arrays(tensors), inputs, plans, seed, learns, torch.get_num_threads()
        )
        ctx.inputs, ctx.plans = inputs, plans
        ctx.save_for_backward(torch.from_numpy(saved), *tensors)
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        needed, inputs = ctx.needs_input_grad[4:], ctx.inputs
        # The inputs' gradients lie side by side, so that split_columns need not join them.
        widths = [tensors[i].shape[1] * needed[i] for i in range(inputs)]
        joined = torch.from_numpy(_core.new_matrix(len(gradient), sum(widths)))
        made = [
            *joined.split(widths, 1),
            *(each.new_empty(each.shape) for each in tensors[inputs:]),
        ]
        gradients = [each if wanted else None for each, wanted in zip(made, needed, strict=True)]
        _core.dense_backward(
            _arrays(tensors),
            [None if each is None else each.numpy() for each in gradients],
            inputs,
            ctx.plans,
            gradient.contiguous().numpy(force=True),
            saved.contiguous().numpy(),
            torch.get_num_threads(),
        )
        return None, None, None, None, *gradients


def split_columns(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """Like ``matrix.split(widths, 1)``, but backward copies no gradients that are adjacent."""
    if _is_transformed() or not matrix.requires_grad:
        return tuple(matrix.split(list(widths), 1))
    parts: Sequence[Tensor] = _Split.apply(matrix, list(widths))
    return parts


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return tuple(matrix.split(widths, 1))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None]:
        first, width = parts[0], 0
        for part in parts:
            if (
                torch.is_grad_enabled()
                or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
                or part.storage_offset() != first.storage_offset() + width
                or part.stride() != (first.stride(0), 1)
            ):
                return torch.cat(parts, 1), None
            width += part.shape[1]
        return first.as_strided((len(first), width), first.stride()), None
