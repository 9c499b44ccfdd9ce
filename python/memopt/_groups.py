"""The settings of the parameter groups of a model's optimizers, as a checkpoint keeps them."""

import copy
import itertools
import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from memopt import _C
from memopt._errors import Error
from memopt._kinds import ADAM, has_clip, kind_in_checkpoint

Group = dict[str, Any]
MomentKinds = dict[str, str | None]
# The entry of a saved group that tells whose it is: the kind of optimizer, and how many of that kind were
# made after it for the same parameters.
MADE_BY = "made_by"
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
    def of_checkpoint(cls, folder: str, tensors: dict[int, Group]) -> Self:
        """The checkpoints of the command and of C++ have their settings by parameter."""
        parameters, clip, extra = _C.checkpoint_settings(folder)
        try:
            saved = json.loads(extra)
            groups = [
                {MADE_BY: [ADAM, 0]} | group | tensors.get(number, {})
                for number, group in enumerate(saved["param_groups"])
            ]
            return cls(groups, saved["clip"], saved.get("moments", {}))
        except (ValueError, KeyError, TypeError):
            groups = [values | {"params": [name], MADE_BY: [ADAM, 0]} for name, values in parameters.items()]
            return cls(groups, clip or None)

    def as_text(self) -> str:
        groups = [storable_part(group) for group in self.groups]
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
            if storable_part(other) != storable_part(settings[0]):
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
        self.loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # By `load_state_dict`, since then.
        self._known = NO_SETTINGS  # Those of the last steps, or of a checkpoint.
        self._is_resuming = False  # No step has followed the loading of those.
        self._began_empty: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self.updates = 0
        self.has_stepped = False  # Since the last backward pass.
        self._updating: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Their steps are the last update.

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._kinds))

    def add(self, optimizer: Optimizer) -> None:
        """`optimizer` has got another group. After a load, that takes the checkpoint's settings."""
        before = {each: self._made_by(each) for each in self._kinds} if self._is_resuming else {}
        self._kinds[optimizer] = kind_in_checkpoint(optimizer)
        self.newer.add(optimizer)
        if self._is_resuming:
            # An older optimizer for the same parameters has had this one's settings, for want of a younger.
            displaced = [each for each, made_by in before.items() if self._made_by(each) != made_by]
            changes = self._changes(self._known, optimizer, first_group=-1 if optimizer in before else 0)
            for each in displaced:
                changes += self._changes(self._known, each)
            self._restore(changes, [optimizer])

    def note_use(self, optimizer: Optimizer) -> None:
        """Comes before a step or a load gives it state. What it has by then is from its constructor."""
        if optimizer not in self._began_empty:
            states = optimizer.state.values()
            self._began_empty[optimizer] = all(isinstance(each, dict) and not each for each in states)

    def is_known_to_begin_empty(self, optimizer: Optimizer) -> bool:
        return self._began_empty.get(optimizer, False)

    def has_lost_its_first_state(self, optimizer: Optimizer) -> bool:
        """Whether its constructor made state, as Adagrad's does, which may have changed since."""
        return not self._began_empty.get(optimizer, True)

    def begin_step(self) -> None:
        for optimizer in self._kinds:  # One may step inside another.
            self.note_use(optimizer)
        self._is_resuming = False
        self.newer.clear()
        self.loaded.clear()

    def finish_step(self, optimizer: Optimizer) -> None:
        """A checkpoint has these settings if it is saved when the optimizer no longer exists.

        The steps of several optimizers are one update, unless a backward pass comes between them.
        """
        self._known = self._settings_of([optimizer] if optimizer in self._kinds else []).over(self._known)
        if not self._updating or optimizer in self._updating:
            self._updating.clear()
            self.updates += 1
        self._updating.add(optimizer)
        self.has_stepped = True

    def note_backward(self) -> None:
        self._updating.clear()
        self.has_stepped = False

    def settings(self) -> GroupSettings:
        return self._settings_of(self._kinds).over(self._known)

    def load(self, model: _C.Model, folder: str, settings: GroupSettings) -> None:
        """Groups that do not match the checkpoint's are refused before anything changes."""
        changes = [pair for each in self._kinds for pair in self._changes(settings, each)]
        model.load_checkpoint(folder)
        self._known, self._is_resuming, self.updates = settings, True, model.steps()
        self._updating.clear()
        self._restore(changes, self._kinds)

    def named_groups(self, optimizer: Optimizer) -> list[dict[str, Tensor]]:
        """A parameter outside all models, such as a loss's, is named by its place and its shape."""
        groups = [group["params"] for group in optimizer.param_groups]
        keys = [[self._key_of(each) for each in group] for group in groups]
        first, numbers = next(filter(None, itertools.chain(*keys)), None), itertools.count()
        return [
            {
                key or f"{first}+{next(numbers)}{list(each.shape)}": each
                for key, each in zip(own_keys, group, strict=True)
                if key or is_outside(each)
            }
            for own_keys, group in zip(keys, groups, strict=True)
        ]

    def named_parameters(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {name: each for group in self.named_groups(optimizer) for name, each in group.items()}

    def _key_of(self, parameter: Tensor) -> str | None:
        key = getattr(parameter, "key", "")
        return key if self._parameters.get(key) is parameter else None

    def _made_by(self, optimizer: Optimizer) -> list[Any]:
        kind = self._kinds[optimizer]
        alike = [each for each, other in self._kinds.items() if other == kind]
        younger = alike[alike.index(optimizer) + 1 :]
        names = set(self.named_parameters(optimizer)) if younger else set()
        return [kind, sum(not names.isdisjoint(self.named_parameters(each)) for each in younger)]

    def _settings_of(self, optimizers: Iterable[Optimizer]) -> GroupSettings:
        groups, clip = [], None
        for optimizer in optimizers:
            made_by = self._made_by(optimizer)
            groups += [
                group | {"params": list(names), MADE_BY: made_by}
                for group, names in zip(optimizer.param_groups, self.named_groups(optimizer), strict=True)
            ]
            clip = optimizer.clip if has_clip(optimizer) else clip  # type: ignore[attr-defined]
        return GroupSettings(groups, clip)

    def _changes(
        self, settings: GroupSettings, optimizer: Optimizer, first_group: int = 0
    ) -> list[tuple[Group, Group]]:
        made_by = self._made_by(optimizer)
        groups = list(zip(optimizer.param_groups, self.named_groups(optimizer), strict=True))[first_group:]
        return [(group, settings.for_parameters(set(names), made_by)) for group, names in groups]

    def _restore(self, changes: list[tuple[Group, Group]], optimizers: Iterable[Any]) -> None:
        for group, settings in changes:
            for key, value in settings.items():
                group[key] = as_setting(group.get(key), value)
        for optimizer in filter(has_clip, optimizers):
            if optimizer.clip is None:
                optimizer.clip = self._known.clip


def is_outside(parameter: object) -> bool:
    """Whether it belongs to no optimized module."""
    return type(parameter) in (Tensor, nn.Parameter)


def as_setting(old: object, saved: Any) -> Any:
    """JSON has no tuples. Several groups may take one saved tensor, and then write to it."""
    if isinstance(old, Tensor) and isinstance(saved, Tensor):
        return saved.to(old.device, copy=True)
    return tuple(saved) if type(old) is tuple and type(saved) is list else copy.deepcopy(saved)


def storable_part(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "param_names" and is_storable(value)}


def is_storable(value: object) -> bool:
    """As JSON, in which tensors of one element and NumPy's scalars are numbers."""
    try:
        json.dumps(value, default=float)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True
