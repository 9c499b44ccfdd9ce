"""Tells which optimizers the runtime can stand in for, and which take each other's state."""

import inspect

import torch
from torch.optim import Optimizer

ADAM = "Adam"
UNFUSED = "amsgrad", "maximize", "differentiable", "nesterov", "dampening"


def has_clip(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_clips_in_update", False)


def own_class(optimizer: Optimizer) -> type[Optimizer]:
    return getattr(optimizer, "_plain_class", type(optimizer))


def runtime_kind(optimizer: Optimizer) -> str | None:
    """Either "Adam" or "SGD" if it has the `step` of that class, with any options."""
    if has_clip(optimizer):
        return ADAM
    step = inspect.unwrap(own_class(optimizer).step)
    known = torch.optim.Adam, torch.optim.SGD
    return next((each.__name__ for each in known if inspect.unwrap(each.step) is step), None)


def is_fused(optimizer: Optimizer) -> bool:
    """Whether the runtime makes its update."""
    has_options = any(group.get(name) for group in optimizer.param_groups for name in UNFUSED)
    return has_clip(optimizer) or (runtime_kind(optimizer) is not None and not has_options)


def kind_in_checkpoint(optimizer: Optimizer) -> str:
    """Libraries reuse torch's names for other algorithms. A script's class may move to another module."""
    kind = own_class(optimizer)
    is_torchs = kind.__module__.startswith("torch.")
    return runtime_kind(optimizer) or (kind.__qualname__ if is_torchs else f"custom {kind.__qualname__}")
