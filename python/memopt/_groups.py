"""The settings of the parameter groups of a model's optimizers, as a checkpoint keeps them."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from memopt import _C
from memopt._errors import Error

Group = dict[str, Any]
MomentKinds = dict[str, str | None]
# The entry of a saved group that tells whose it is: the kind of optimizer, and how many of that kind were
# made after it for the same parameters.
MADE_BY = "made_by"
ADAM = "Adam"
# These follow from the optimizer's class, or choose among kernels that a machine may lack.
NOT_RESTORED = "params", "param_names", MADE_BY, "decoupled_weight_decay", "foreach", "fused", "capturable"


@dataclass(frozen=True)
class GroupSettings:
    """Each of `groups` is a copy of a parameter group, with names for its `params`."""

    groups: list[Group]
    clip: float | None
    # The parameters whose moments are not Adam's: "SGD", or None if its momentum was 0.
    moments: MomentKinds = field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, folder: str) -> Self:
        """The checkpoints of the command and of C++ have their settings by parameter."""
        parameters, clip, extra = _C.checkpoint_settings(folder)
        try:
            saved = json.loads(extra)
            groups = [{MADE_BY: [ADAM, 0]} | group for group in saved["param_groups"]]
            return cls(groups, saved["clip"], saved.get("moments", {}))
        except (ValueError, KeyError, TypeError):
            groups = [values | {"params": [name], MADE_BY: [ADAM, 0]} for name, values in parameters.items()]
            return cls(groups, clip or None)

    def as_text(self) -> str:
        groups = [
            {key: value for key, value in group.items() if key != "param_names" and is_storable(value)}
            for group in self.groups
        ]
        return json.dumps({"param_groups": groups, "clip": self.clip, "moments": self.moments}, default=float)

    def over(self, older: "GroupSettings") -> "GroupSettings":
        """These settings, and the older ones of all other parameters."""
        covered = {name for group in self.groups for name in group["params"]}
        rest = [
            group | {"params": names}
            for group in older.groups
            if (names := [name for name in group["params"] if name not in covered])
        ]
        return GroupSettings(self.groups + rest, older.clip if self.clip is None and rest else self.clip)

    def for_parameters(self, names: set[str], made_by: list[Any]) -> Group:
        """The settings that they had. Empty if none of them was in such an optimizer."""
        found = [
            saved
            for saved in self.groups
            if saved[MADE_BY] == made_by and not names.isdisjoint(saved["params"])
        ]
        settings = [
            {key: value for key, value in saved.items() if key not in NOT_RESTORED} for saved in found
        ]
        for saved, other in zip(found, settings, strict=True):
            if other != settings[0]:
                first, second = (min(names.intersection(one["params"])) for one in (found[0], saved))
                raise Error(
                    f"{first} and {second} are in one group, but their settings differ in the checkpoint\n"
                    "hint: make the groups as that run did, or use load_checkpoint(folder, settings=False)"
                )
        return settings[0] if settings else {}


NO_SETTINGS = GroupSettings([], None)


class Optimizers:
    """The optimizers that have parameters of one model. It does not keep them alive."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._kinds: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()  # Oldest first.
        self.newer: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Than the last step.
        self._known = NO_SETTINGS  # Those of the last steps, or of a checkpoint.
        self._is_resuming = False  # No step has followed the loading of those.

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._kinds))

    def add(self, optimizer: Optimizer, *, is_adam: bool = False) -> None:
        """`optimizer` has got another group. After a load, that takes the checkpoint's settings."""
        is_adam = is_adam or isinstance(optimizer, torch.optim.Adam)
        before = {each: self._made_by(each) for each in self._kinds} if self._is_resuming else {}
        self._kinds[optimizer] = ADAM if is_adam else type(optimizer).__qualname__
        self.newer.add(optimizer)
        if self._is_resuming:
            # An older optimizer for the same parameters has had this one's settings, for want of a younger.
            displaced = [each for each, made_by in before.items() if self._made_by(each) != made_by]
            changes = self._changes(self._known, optimizer, optimizer.param_groups[-1:])
            for each in displaced:
                changes += self._changes(self._known, each, each.param_groups)
            self._restore(changes, [optimizer])

    def note_step(self, optimizer: Optimizer) -> None:
        """A checkpoint has these settings if it is saved when the optimizer no longer exists."""
        self._is_resuming = False
        self.newer.clear()
        self._known = self._settings_of([optimizer] if optimizer in self._kinds else []).over(self._known)

    def save(self, model: _C.Model, folder: str, moments: MomentKinds, attachment: bytes) -> None:
        settings = replace(self._settings_of(self._kinds).over(self._known), moments=moments)
        model.save_checkpoint(folder, settings.as_text(), attachment)

    def load(self, model: _C.Model, folder: str, *, with_settings: bool) -> MomentKinds:
        """Groups that do not match the checkpoint's are refused before anything changes."""
        saved = GroupSettings.of_checkpoint(folder)
        settings = saved if with_settings else NO_SETTINGS
        changes = [pair for each in self._kinds for pair in self._changes(settings, each, each.param_groups)]
        model.load_checkpoint(folder)
        self._known, self._is_resuming = settings, True
        self._restore(changes, self._kinds)
        return saved.moments

    def _names_in(self, *groups: Group) -> list[str]:
        named = ((getattr(each, "key", ""), each) for group in groups for each in group["params"])
        return [key for key, each in named if self._parameters.get(key) is each]

    def _made_by(self, optimizer: Optimizer) -> list[Any]:
        kind = self._kinds[optimizer]
        alike = [each for each, other in self._kinds.items() if other == kind]
        younger = alike[alike.index(optimizer) + 1 :]
        names = set(self._names_in(*optimizer.param_groups)) if younger else set()
        return [kind, sum(not names.isdisjoint(self._names_in(*each.param_groups)) for each in younger)]

    def _settings_of(self, optimizers: Iterable[Optimizer]) -> GroupSettings:
        groups, clip = [], None
        for optimizer in optimizers:
            made_by = self._made_by(optimizer)
            groups += [
                group | {"params": self._names_in(group), MADE_BY: made_by}
                for group in optimizer.param_groups
            ]
            clip = optimizer.clip if has_clip(optimizer) else clip  # type: ignore[attr-defined]
        return GroupSettings(groups, clip)

    def _changes(
        self, settings: GroupSettings, optimizer: Optimizer, groups: list[Group]
    ) -> list[tuple[Group, Group]]:
        made_by = self._made_by(optimizer)
        return [(group, settings.for_parameters(set(self._names_in(group)), made_by)) for group in groups]

    def _restore(self, changes: list[tuple[Group, Group]], optimizers: Iterable[Any]) -> None:
        for group, settings in changes:
            for key, value in settings.items():  # JSON has no tuples.
                group[key] = tuple(value) if type(group.get(key)) is tuple and type(value) is list else value
        for optimizer in filter(has_clip, optimizers):
            if optimizer.clip is None:
                optimizer.clip = self._known.clip


def has_clip(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_clips_in_update", False)


def is_fused(optimizer: Optimizer) -> bool:
    """Whether the runtime makes its update."""
    return has_clip(optimizer) or getattr(optimizer, "_is_fused", bool)()


def is_storable(value: object) -> bool:
    """Tensors and NumPy's scalars are stored as numbers. Other objects in a group are left out."""
    try:
        json.dumps(value, default=float)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True
