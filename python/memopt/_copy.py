"""Copies a module with other tensors. Unlike `copy.deepcopy`, this never copies a weight of an eager module,
and a lambda that refers to the module refers to the copy."""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from memopt._snapshot import Snapshot, is_generator


def copy_module(root: nn.Module, replacements: dict[int, Tensor]) -> nn.Module:
    """`replacements` has the new tensor for each parameter and buffer, by the old one's id."""
    snapshot = Snapshot(root, beyond_functions=False)
    copies: dict[int, Any] = dict(replacements)
    with_cells = {id(cell.target) for cell in snapshot.cells}
    for value in snapshot.objects:
        if id(value) in copies:
            continue
        if isinstance(value, Tensor):
            copies[id(value)] = value.detach().clone().requires_grad_(value.requires_grad and value.is_leaf)
        elif isinstance(value, torch.jit.ScriptModule):
            copy_scripted(value, copies)
        elif isinstance(value, nn.Module):
            kind = type(value)
            is_graph = isinstance(value, torch.fx.GraphModule)  # Each needs a class of its own.
            copies[id(value)] = kind.__new__(kind) if is_graph else object.__new__(kind)
        elif isinstance(value, weakref.ref) and id(value()) in replacements:
            copies[id(value)] = weakref.ref(replacements[id(value())])
        elif id(value) not in with_cells and not is_copyable(value, with_cells):
            copies[id(value)] = value

    closures: dict[int, tuple[types.CellType, Any]] = {}
    for value in snapshot.objects:
        if isinstance(value, types.FunctionType):
            copies[id(value)] = rebind(value, lambda held: is_part(held, snapshot, replacements), closures)
    modules = [value for value in snapshot.objects if isinstance(value, nn.Module)]
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            vars(copies[id(module)]).update(copy.deepcopy(vars(module), copies))
    for cell, held in closures.values():
        cell.cell_contents = copy.deepcopy(held, copies)
    for module in modules:
        if isinstance(module, torch.fx.GraphModule):
            copies[id(module)].graph = copies[id(module)].graph  # Takes it over, and compiles it.
    return copies[id(root)]


def is_part(value: object, snapshot: Snapshot, replacements: dict[int, Tensor]) -> bool:
    is_code = isinstance(value, type | types.FunctionType)
    return not is_code and (id(value) in snapshot.numbers or id(value) in replacements)


def is_copyable(value: object, with_cells: set[int]) -> bool:
    """What is not, such as a lock or a process group, is shared with the original."""
    if isinstance(value, types.MethodType | functools.partial | torch.fx.Graph) or is_generator(value):
        return True
    return id(getattr(value, "__dict__", None)) in with_cells


def rebind(
    function: types.FunctionType,
    is_copied: Callable[[object], bool],
    closures: dict[int, tuple[types.CellType, Any]],
) -> types.FunctionType:
    """Gives the function new cells for what is copied. `closures` collects them, with their old contents."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):
            if is_copied(cell.cell_contents):
                cells[index] = closures.setdefault(id(cell), (types.CellType(), cell.cell_contents))[0]
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    made = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
    )
    made.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(made, function)  # type: ignore[return-value]


def copy_scripted(module: torch.jit.ScriptModule, copies: dict[int, Any]) -> None:
    made: Any = copy.deepcopy(module)
    for old, new in zip(module.modules(), made.modules(), strict=True):
        copies[id(old)] = new
        for name, tensor in (*old.named_parameters(recurse=False), *old.named_buffers(recurse=False)):
            new._c.setattr(name, copies.get(id(tensor), tensor))
