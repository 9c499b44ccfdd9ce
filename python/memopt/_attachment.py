"""What a checkpoint from Python has beside the runtime's state."""

import io
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map

from memopt import _C
from memopt._errors import Error
from memopt._groups import Group
from memopt._plain import is_plain
from memopt._resumption import Place, SavedState, SavedStates

VERSION = 1


@dataclass
class Attachment:
    states: SavedStates = field(default_factory=dict)
    group_tensors: dict[int, Group] = field(default_factory=dict)  # By the number of the saved group.
    lost: set[Place] = field(default_factory=set)  # A kind of optimizer is left out whole, or not at all.

    @property
    def lost_kinds(self) -> list[str]:
        return sorted({kind for kind, _ in self.lost})

    @classmethod
    def holding(cls, states: SavedStates, groups: list[Group]) -> Self:
        """Keeps what can be loaded without running code."""
        states = {
            place: [SavedState(**tree_map(without_numpy, vars(each), is_leaf=is_plain)) for each in own]
            for place, own in states.items()
        }
        lost = {kind for (kind, _), own in states.items() if not is_plain([vars(each) for each in own])}
        tensors = (
            {key: value for key, value in group.items() if is_plain(value) and has_tensors(value)}
            for group in groups
        )
        return cls(
            {(kind, key): own for (kind, key), own in states.items() if kind not in lost},
            {number: own for number, own in enumerate(tensors) if own},
            {(kind, key) for kind, key in states if kind in lost},
        )

    def as_bytes(self) -> bytes:
        if not any(vars(self).values()):
            return b""
        states = {place: [vars(each) for each in own] for place, own in self.states.items()}
        torch.save(vars(self) | {"version": VERSION, "states": states}, file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def of_checkpoint(cls, folder: str) -> Self:
        if not (attachment := _C.checkpoint_attachment(folder)):
            return cls()
        try:
            loaded = torch.load(io.BytesIO(attachment), map_location="cpu", weights_only=True)
            if loaded.pop("version") == VERSION:
                states = {at: [SavedState(**each) for each in own] for at, own in loaded["states"].items()}
                return cls(**loaded | {"states": states})
        except Exception:
            pass
        raise Error(
            f"the checkpoint in {folder} has an attachment from another program, or a newer mem-opt\n"
            "hint: resume with the program that saved it"
        )


def without_numpy(value: Any) -> Any:
    """Its functions return scalars of its own types."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def has_tensors(value: object) -> bool:
    return any(isinstance(each, torch.Tensor) for each in tree_leaves(value))
