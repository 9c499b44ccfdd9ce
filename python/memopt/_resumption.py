"""Gives a checkpoint's optimizer state to the optimizers that exist, and to those made before a step."""

import copy
import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memopt import _moments
from memopt._errors import Error
from memopt._kinds import is_fused, kind_in_checkpoint
from memopt._moments import Moments, State
from memopt._store import Store
from memopt._stored import StoredParameter


@dataclass(eq=False)
class SavedState:
    """What one optimizer had for one parameter."""

    is_inside: bool  # The runtime's moments are a part of it.
    own: State = field(default_factory=dict)
    common: State = field(default_factory=dict)  # The entries of `state` that are not for any parameter.
    dtype: torch.dtype | None = None  # That in which the parameter was updated.
    is_fused: bool = True


Place = tuple[str, str]  # The kind of optimizer and the parameter's name.
SavedStates = dict[Place, list[SavedState]]  # Each list has the oldest optimizer's first.


def places_of(optimizer: Optimizer, store: Store) -> set[Place]:
    kind = kind_in_checkpoint(optimizer)
    return {(kind, name) for name in store.optimizers.named_parameters(optimizer)}


def optimizers_of(store: Store) -> dict[Place, dict[Optimizer, Tensor]]:
    """Laid out like `SavedStates`. Each has the parameter that it knows by that name."""
    found: dict[Place, dict[Optimizer, Tensor]] = {}
    for optimizer in store.optimizers:
        kind = kind_in_checkpoint(optimizer)
        for name, parameter in store.optimizers.named_parameters(optimizer).items():
            found.setdefault((kind, name), {})[optimizer] = parameter
    return found


def optimizers_to_save(store: Store) -> dict[Place, dict[Optimizer, Tensor]]:
    """Leaves out those for which the checkpoint that was loaded still has the last word."""
    found = optimizers_of(store)
    if not (resumption := store.resumption) or not (resumption.states or resumption.outdated):
        return found
    unclear = resumption.unclear_places(found)
    return {
        place: current
        for place, own in found.items()
        if place not in unclear
        and (current := {each: own[each] for each in own if each not in resumption.outdated})
    }


def update_type(parameter: Tensor) -> torch.dtype:
    return _moments.master_type(parameter) if isinstance(parameter, StoredParameter) else parameter.dtype


def common_state(optimizer: Optimizer) -> State:
    state: dict[object, object] = dict(optimizer.state.items())
    return {name: value for name, value in state.items() if isinstance(name, str)}


def forget_common_state(optimizer: Optimizer) -> None:
    for name in common_state(optimizer):
        del optimizer.state[name]  # type: ignore[arg-type]


class Resumption:
    """It forgets a parameter's states at that parameter's first step."""

    def __init__(self, states: SavedStates, lost: set[Place]) -> None:
        self.states = states
        self.lost = lost  # The checkpoint could not hold these, and no `load_state_dict` has brought them.
        self._given: weakref.WeakKeyDictionary[Optimizer, dict[str, SavedState]] = weakref.WeakKeyDictionary()
        self._used: weakref.WeakSet[SavedState] = weakref.WeakSet()
        self.have_their_own: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # From `load_state_dict`.
        # The checkpoint has nothing for these, and what they have is from a later time.
        self.outdated: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def has_given_all(self, optimizer: Optimizer, store: Store) -> bool:
        return self._given.get(optimizer, {}).keys() >= store.optimizers.named_parameters(optimizer).keys()

    def unclear_places(self, existing: dict[Place, dict[Optimizer, Tensor]]) -> set[Place]:
        """Where an optimizer could stand for one that had stepped, or for a newer one that had not."""
        return {
            place
            for place, optimizers in existing.items()
            if is_unclear(list(optimizers), self.states.get(place, []))
            and not all(each in self.have_their_own for each in optimizers)
        }

    def refuse_step(self, optimizer: Optimizer, store: Store) -> None:
        """If the checkpoint does not say what state it has."""
        kind, places = kind_in_checkpoint(optimizer), places_of(optimizer, store)
        hint = "call its load_state_dict first; to start afresh, pass a new optimizer's state_dict()"
        if self.lost & places:
            raise Error(f"the checkpoint could not hold the state of {kind}\nhint: {hint}")
        if optimizer in self.outdated:
            raise Error(
                f"the checkpoint is older than this {kind}, and cannot reset it\nhint: make a new one"
            )
        if places & self.states.keys() and places & self.unclear_places(optimizers_of(store)):
            raise Error(
                f"the checkpoint has several optimizers like this {kind}, and the newest had not stepped\n"
                "hint: make all of them again, in the same order"
            )

    def hand_out(self, store: Store, only: Collection[Optimizer] | None = None) -> None:
        """A new optimizer may change which state an older one gets."""
        moments_of = functools.cache(Store.moments)
        for (kind, name), parameters in optimizers_of(store).items():
            for optimizer, saved in pair(list(parameters), self.states.get((kind, name), [])):
                is_wanted = (only is None or optimizer in only) and optimizer not in self.have_their_own
                if is_wanted and self._given.get(optimizer, {}).get(name) is not saved:
                    store.optimizers.note_use(optimizer)
                    self._given.setdefault(optimizer, {})[name] = saved
                    self._give(optimizer, parameters[optimizer], saved, moments_of)

    def _give(
        self,
        optimizer: Optimizer,
        parameter: Tensor,
        saved: SavedState,
        moments_of: Callable[[Store], Moments],
    ) -> None:
        own, common = (
            copy.deepcopy((saved.own, saved.common)) if saved in self._used else (saved.own, saved.common)
        )
        self._used.add(saved)
        optimizer.state.pop(parameter, None)
        forget_common_state(optimizer)
        optimizer.state.update(common)  # type: ignore[arg-type]
        if own:
            dtype = update_type(parameter)
            optimizer.state[parameter] = {
                name: converted(value, saved.dtype, dtype) for name, value in own.items()
            }
        if not isinstance(parameter, StoredParameter):
            move_to_parameter(optimizer, parameter)
        elif self.has_offered(optimizer, parameter):
            _moments.leave_inside(optimizer, [parameter])
        elif saved.is_inside and parameter.key in parameter.store.unclaimed:
            _moments.copy_out(optimizer, parameter, moments_of(parameter.store))

    def has_offered(self, optimizer: Optimizer, parameter: StoredParameter) -> bool:
        """Whether it has been given the runtime's moments, and those are still the checkpoint's."""
        saved = self._given.get(optimizer, {}).get(parameter.key)
        is_given = saved is not None and saved.is_inside and optimizer not in self.have_their_own
        return is_given and is_fused(optimizer) and parameter.key in parameter.store.unclaimed

    def note_step(self, optimizer: Optimizer, store: Store) -> None:
        """If it takes the runtime's moments, the other optimizers that were offered them start afresh."""
        parameters = _moments.stored_parameters(optimizer)[store]
        keys = set(store.optimizers.named_parameters(optimizer))
        if keys.isdisjoint(key for _, key in self.states):
            return
        self.hand_out(store)
        for parameter in (each for each in parameters if self.has_offered(optimizer, each)):
            for other in (each for each in store.optimizers if self.has_offered(each, parameter)):
                if other.state.get(parameter) is not optimizer.state.get(parameter):
                    other.state.pop(parameter, None)
        store.unclaimed -= keys
        self.states = {place: saved for place, saved in self.states.items() if place[1] not in keys}
        for given in self._given.values():  # They hold the tensors.
            for key in keys:
                given.pop(key, None)


def candidates(optimizers: list[Optimizer], saved: list[SavedState]) -> list[SavedState]:
    alike = [each for each in saved if all(each.is_fused == is_fused(own) for own in optimizers)]
    return alike if len(alike) >= len(optimizers) else saved


def is_unclear(optimizers: list[Optimizer], saved: list[SavedState]) -> bool:
    stepped = [each.is_inside or bool(each.own) for each in candidates(optimizers, saved)]
    return len(optimizers) < len(stepped) and any(stepped) and not stepped[-1]


def pair(optimizers: list[Optimizer], saved: list[SavedState]) -> list[tuple[Optimizer, SavedState]]:
    """They match from the youngest back. If that is unclear, the first to step has the runtime's moments."""
    saved = candidates(optimizers, saved)
    inside = [each for each in saved if each.is_inside]
    are_fewer = len(optimizers) < len(saved)
    if inside and (are_fewer or len(saved) == 1):
        return [(optimizer, inside[-1]) for optimizer in optimizers]
    wanted = [each for each in saved if each.own or not are_fewer]
    return list(zip(reversed(optimizers), reversed(wanted), strict=False))


def converted(value: Any, old: torch.dtype | None, new: torch.dtype) -> Any:
    """For a run with another `amp`. Step counts stay as they are."""
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old and value.dim() else value


def move_to_parameter(optimizer: Optimizer, parameter: Tensor) -> None:
    """As in torch, a step count stays on the host unless a kernel reads it."""
    group = next(each for each in optimizer.param_groups if any(own is parameter for own in each["params"]))
    state = optimizer.state.get(parameter, {})
    for name, value in state.items():
        if isinstance(value, Tensor) and (name != "step" or group.get("fused") or group.get("capturable")):
            state[name] = value.to(parameter.device)


def offer_checkpoint(optimizer: Optimizer) -> None:
    """It has another group. One that steps on the host waits, since its constructor may yet make state."""
    for store in _moments.stored_parameters(optimizer):
        if store.resumption and store.resumption.states and is_fused(optimizer):
            store.resumption.hand_out(store, list(filter(is_fused, store.optimizers)))


def catch_up(store: Store) -> None:
    """Comes before the state of any of the model's optimizers is used."""
    if store.resumption and store.resumption.states:
        store.resumption.hand_out(store)


def note_step(optimizer: Optimizer, store: Store) -> None:
    if store.resumption and (store.resumption.states or store.resumption.lost or store.resumption.outdated):
        store.resumption.refuse_step(optimizer, store)
        if store.resumption.lost:
            store.resumption.lost.intersection_update(optimizers_of(store))
    if store.kept_states:
        names = store.optimizers.named_parameters(optimizer)
        store.kept_states = {place: own for place, own in store.kept_states.items() if place[1] not in names}
    if store.resumption and store.resumption.states:
        store.resumption.note_step(optimizer, store)
    store.optimizers.begin_step()


def note_own_state(optimizer: Optimizer) -> None:
    for store in _moments.stored_parameters(optimizer):
        store.optimizers.loaded.add(optimizer)
        if store.resumption:
            store.resumption.have_their_own.add(optimizer)
            store.resumption.outdated.discard(optimizer)
            store.resumption.lost -= places_of(optimizer, store)
