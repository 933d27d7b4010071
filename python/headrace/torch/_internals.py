"""PyTorch's private names that have no public equal in every version that Headrace allows.

They are the reason for the upper bound on PyTorch in pyproject.toml. The others are in
``_compiler.py``, ``_team.py`` and ``_distributed/gloo.py``, and the ``_step_supports_amp_scaling``
of ``Optimizer``. tests/python/test_private_apis.py checks what Headrace expects of each.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

# The attribute in which the wrapper that torch.compile returns holds its module.
COMPILED_MODULE = "_orig_mod"

# Each works on a list of tensors, with one kernel launch on a GPU.
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_inside_func_transform() -> bool:
    """Whether ``vmap``, ``grad`` or another transform of ``torch.func`` is calling."""
    return torch._C._are_functorch_transforms_active()


def was_changed_in_place(tensor: Tensor) -> bool:
    """Whether an operator has written to it. ``GradScaler``'s unscaling does not count."""
    return tensor._version > 0
