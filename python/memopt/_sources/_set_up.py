"""What one call made and a checkpoint cannot rebuild, such as a hook or a function.

After a load, a trial run with the attributes set back makes it again.
All else that it does is undone.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from memopt._plain import pack
from memopt._sources._places import is_hook, parent, value_at
from memopt._sources._variables import MISSING
from memopt._store import Store

Entries = dict[str, dict[str, Any]]  # What a checkpoint has for each place.


class TrialEndedError(Exception):
    """Ends the trial run before it counts, with the values that it has left at the places that it changed."""

    def __init__(self, values: dict[str, object]) -> None:
        self.values = values


def is_unset(value: object) -> bool:
    return value is MISSING or value is None or value is False


def by_number(place: str) -> tuple[int, str]:
    """Sorts one module's hooks as they were added."""
    return len(place), place


class SetUp:
    """The call's attributes that were unset before it stay so until it has run, since they may guard it."""

    def __init__(self, root: nn.Module, group: Entries, lacking: set[str]) -> None:
        once = {place for place, entry in group.items() if not entry["recurs"]}
        self.lacking = lacking
        self.guards = {place for place in once - lacking if is_unset(value_at(root, place))}
        self.entries = {place: group[place] for place in lacking | self.guards}  # Those that still wait.
        # The others. A counter among them has its value before the call.
        self.restored = {
            place: entry["before"] for place, entry in group.items() if place not in self.entries
        }
        self.hooks = {place for place in self.entries if is_hook(root, place)}
        self.left: dict[str, object] = {}  # What lay at the waiting places after the load.
        self.tried: set[Hashable] = set()  # The kinds of calls that have had a trial run.
        has_only_flags = all(group[place]["packed"] == pack(True) for place in self.guards)
        has_tensors = any(group[place]["tensors"] for place in lacking)
        self.needs_trial = bool(self.restored or lacking - self.hooks or has_tensors or not has_only_flags)

    def note_values(self, root: nn.Module) -> None:
        self.left = {place: value_at(root, place) for place in self.entries.keys() - self.hooks}

    def forget_assigned(self, root: nn.Module) -> None:
        """The caller, or a call that had no trial run, may have given a place its value."""
        for place in [place for place, value in self.left.items() if value_at(root, place) is not value]:
            del self.entries[place], self.left[place]
            if not self.left:  # Then so have the hooks been added.
                self.entries.clear()

    def take(self, made: dict[str, object]) -> Entries:
        """Ends the wait for what a trial run has made, and moves those values out of `made`."""
        taken = {}
        for place in sorted(made, key=by_number):  # A hook has another number each time.
            twins = (hook for hook in self.hooks & self.entries.keys() if parent(hook) == parent(place))
            if (saved := min(twins, key=by_number, default=place)) in self.entries:
                taken[place] = self.entries.pop(saved) | {"made": made.pop(place)}
        if not self.lacking & self.entries.keys():  # The rest has nothing left to guard.
            taken, self.entries = taken | self.entries, {}
        return taken


@contextlib.contextmanager
def keeping_tensors_and_generators(store: Store, keys: set[str]) -> Iterator[None]:
    """In paged mode a trial run computes, draws and writes for real."""
    old = {key: store.read(key) for key in keys}
    try:
        with torch.random.fork_rng([store.device] if store.device.type == "cuda" else []):
            yield
    finally:
        for key, value in old.items():
            if not torch.equal(store.read(key), value):
                store.write(key, value)
