"""Keeps code away from PyTorch's compiler without importing it, which takes as long as PyTorch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_GUARDED_METHODS = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


def never_compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like ``torch.compiler.disable``, but only once something else has imported the compiler."""
    disabled: Callable[_Arguments, _Result] | None = None

    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*arguments, **keywords)

    # The compiler limits its cache by code object, so each wrapper gets one of its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


@functools.cache
def eager_optimizer(kind: type[torch.optim.Optimizer]) -> Any:
    """One of PyTorch's optimizers, without the decorators by which it imports the compiler."""
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in _GUARDED_METHODS}
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    return type(kind.__name__, (kind,), methods)
