"""Reads and writes what lies at a place, as a `Snapshot` names it: an attribute, a field or a hook.

A parameter's `requires_grad` is one too.
"""

from typing import Any

from torch import Tensor, nn

from memopt._sources._snapshot import Snapshot, is_record
from memopt._sources._variables import MISSING


def parent(place: str) -> str:
    return place.rpartition(".")[0]


def has_members(owner: object) -> bool:
    return isinstance(owner, nn.Module | Tensor | dict) or is_record(owner)


def entry_of(owner: object, name: str) -> tuple[dict[Any, Any], object]:
    """Hooks lie in a dict, by their numbers."""
    return (owner, int(name) if name.isdigit() else name) if isinstance(owner, dict) else (vars(owner), name)


def member(owner: object, name: str) -> Any:
    if isinstance(owner, nn.Module | Tensor):
        return getattr(owner, name, MISSING)
    if not has_members(owner):
        return MISSING
    names, key = entry_of(owner, name)
    return names.get(key, MISSING)


def value_at(root: object, place: str) -> Any:
    if not place:
        return root
    path, _, name = place.rpartition(".")
    if (value := member(value_at(root, path), name)) is MISSING and name.endswith("]"):
        return Snapshot(root).unregistered.get(place, MISSING)
    return value


def is_hook(root: object, place: str) -> bool:
    return isinstance(value_at(root, parent(place)), dict)


def assign(root: object, place: str, value: object) -> None:
    """`MISSING` deletes it."""
    path, _, name = place.rpartition(".")
    owner = value_at(root, path)
    if isinstance(owner, nn.Module | Tensor):
        if isinstance(member(owner, name), nn.Module) and not isinstance(value, nn.Module):
            delattr(owner, name)  # Torch would refuse the assignment.
        if value is not MISSING:
            setattr(owner, name, value)
        elif hasattr(owner, name):
            delattr(owner, name)
    elif has_members(owner):
        names, key = entry_of(owner, name)
        names[key] = value
        if value is MISSING:
            del names[key]
