"""Keeps the `state` of a model's optimizers and its checkpoints the same.

The runtime saves one set of moments for each parameter. All other state is the checkpoint's attachment: that
of optimizers that step on the host, of further ones for a parameter, and of parameters outside the model.
"""

import functools
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from memopt import _C, _moments
from memopt._attachment import Attachment
from memopt._groups import NO_SETTINGS, GroupSettings
from memopt._kinds import ADAM, is_fused, kind_in_checkpoint
from memopt._resumption import (
    Resumption,
    SavedState,
    SavedStates,
    catch_up,
    common_state,
    forget_common_state,
    optimizers_to_save,
    places_of,
    update_type,
)
from memopt._store import Store
from memopt._stored import StoredParameter, StoredTensor


def parameters_in(optimizer: Optimizer, store: Store) -> list[StoredParameter]:
    return _moments.stored_parameters(optimizer).get(store, [])


def stands_for(optimizer: Optimizer, parameter: StoredParameter) -> bool:
    """Whether it stepped the parameter last, or has taken the place of the one that did."""
    store = parameter.store
    if store.resumption and parameter.key in store.unclaimed:
        return store.resumption.has_offered(optimizer, parameter)
    if (owner := store.owner_of(parameter.key)) is not None:
        return owner is optimizer
    return optimizer in store.optimizers.newer or bool(optimizer.state.get(parameter))


def save(store: Store, folder: str) -> None:
    set_used_gradients_aside(store)
    catch_up(store)
    optimizers = [each for each in store.optimizers if is_fused(each)]
    chosen = {  # The youngest, if there are several.
        parameter: optimizer
        for optimizer in optimizers
        for parameter in parameters_in(optimizer, store)
        if stands_for(optimizer, parameter)
    }
    for optimizer in optimizers:
        slots = _moments.SLOTS[_moments.kind_of(optimizer)]
        edited = [
            each
            for each, its in chosen.items()
            if its is optimizer and not _moments.is_inside(optimizer.state.get(each, {}), each, slots)
        ]
        _moments.settle(optimizer, store, _moments.take_over(optimizer, store, edited))
    states = states_outside(store)
    kinds = {key: kind_of_moments(store, key, states) for key in sorted(store.updated_keys())}
    others = {key: kind for key, kind in kinds.items() if kind != ADAM}
    settings = replace(store.optimizers.settings(), moments=others)
    attachment = Attachment.holding(states, settings.groups)
    if store.resumption:
        attachment.lost |= store.resumption.lost
    for kind in attachment.lost_kinds:
        store.notice(
            f"the state of {kind} has objects that a checkpoint cannot hold\nhint: save its state_dict() too"
        )
    store.model.set_steps(store.optimizers.updates)
    store.model.save_checkpoint(folder, settings.as_text(), attachment.as_bytes())


def set_used_gradients_aside(store: Store) -> None:
    """After a step on the host, or one that `GradScaler` has skipped, the runtime still awaits an update."""
    if store.optimizers.has_stepped or not store.gradients.are_finite(store.gradients.names):
        store.model.move_gradients_to_host()


def kind_of_moments(store: Store, key: str, states: SavedStates) -> str | None:
    """None if an optimizer that steps on the host has taken the place of theirs."""
    kind = store.moment_kinds.get(key)
    own = states.get((kind or "", key), [])
    return None if own and not any(each.is_fused for each in own) else kind


def keep_state(optimizer: Optimizer, store: Store) -> None:
    """Follows a step. It may have stepped other optimizers, which have the same parameters."""
    if is_fused(optimizer):
        return
    keys = {each.key for each in parameters_in(optimizer, store)}
    common, fused = functools.cache(common_state), functools.cache(is_fused)
    for (kind, key), owners in optimizers_to_save(store).items():
        if key in keys and not any(is_in_runtime(*each) for each in owners.items()):
            store.kept_states[kind, key] = [
                SavedState(
                    False, dict(owner.state.get(its, {})), common(owner), update_type(its), fused(owner)
                )
                for owner, its in owners.items()
            ]


def is_in_runtime(optimizer: Optimizer, parameter: Tensor) -> bool:
    return any(isinstance(value, StoredTensor) for value in optimizer.state.get(parameter, {}).values())


def states_outside(store: Store) -> SavedStates:
    """Leaves out each parameter for which the runtime's moments say it all."""
    moments_of = functools.cache(Store.moments)
    common, fused = functools.cache(common_state), functools.cache(is_fused)

    def saved(optimizer: Optimizer, parameter: Tensor) -> SavedState:
        state, slots = optimizer.state.get(parameter, {}), _moments.SLOTS[_moments.kind_of(optimizer)]
        is_inside = (
            fused(optimizer)
            and isinstance(parameter, StoredParameter)
            and _moments.is_inside(state, parameter, slots)
        )
        names = [name for name in state if not (is_inside and name in slots)]
        own = {name: _moments.plain(state[name], moments_of) for name in names}
        return SavedState(is_inside, own, common(optimizer), update_type(parameter), fused(optimizer))

    # The optimizers of the first are gone, and those of the second may come later.
    states = store.kept_states | (store.resumption.states if store.resumption else {})
    for (kind, name), parameters in optimizers_to_save(store).items():
        states[kind, name] = [saved(optimizer, parameter) for optimizer, parameter in parameters.items()]
    return {
        place: own
        for place, own in states.items()
        if len(own) > 1 or own[0].own or own[0].common or not own[0].is_fused
    }


def load(store: Store, folder: str, *, with_settings: bool) -> None:
    attachment = Attachment.of_checkpoint(folder)
    saved = GroupSettings.of_checkpoint(folder, attachment.group_tensors)
    settings = saved if with_settings else NO_SETTINGS
    set_used_gradients_aside(store)
    unfrozen = [key for key, each in store.parameters.items() if each.requires_grad]
    store.make_trainable(unfrozen)
    store.optimizers.load(store.model, folder, settings)
    try:
        # Only now, since a checkpoint that is refused must change nothing.
        if frozen := frozen_with_moments(store, folder, trains=bool(unfrozen)):
            store.make_trainable(sorted(frozen))
            store.optimizers.load(store.model, folder, settings)
    finally:
        resume(store, attachment, saved.moments)
    for kind in attachment.lost_kinds:
        store.notice(f"the checkpoint could not hold the state of {kind}\nhint: load its state_dict() too")


def resume(store: Store, attachment: Attachment, others: dict[str, str | None]) -> None:
    states, lost = attachment.states, set(attachment.lost)
    store.moment_kinds = {key: kind for key in store.updated_keys() if (kind := others.get(key, ADAM))}
    store.owners, store.unclaimed = {}, set(store.moment_kinds)
    for (kind, key), own in states.items():
        for saved in own:
            saved.is_inside &= store.moment_kinds.get(key) == kind
    for key, kind in store.moment_kinds.items():
        own = states.setdefault((kind, key), [])
        if not any(saved.is_inside for saved in own):
            own.append(SavedState(is_inside=True))
    changed = []
    for optimizer in store.optimizers:  # The checkpoint may be from before its first step.
        is_saved = kind_in_checkpoint(optimizer) not in attachment.lost_kinds
        if is_fused(optimizer) or (is_saved and store.optimizers.is_known_to_begin_empty(optimizer)):
            forget_common_state(optimizer)
            for parameter in store.optimizers.named_parameters(optimizer).values():
                optimizer.state.pop(parameter, None)
        elif optimizer in store.optimizers.loaded:
            lost -= places_of(optimizer, store)
        elif is_saved and store.optimizers.has_lost_its_first_state(optimizer):
            changed.append(optimizer)
    resumption = Resumption(states, lost)
    store.resumption, store.kept_states = resumption, {}
    catch_up(store)
    resumption.outdated.update(each for each in changed if not resumption.has_given_all(each, store))


def frozen_with_moments(store: Store, folder: str, *, trains: bool) -> set[str]:
    """They may be unfrozen later, unless the optimizers that exist leave them out."""
    if optimizers := list(store.optimizers):
        keys = {each.key for optimizer in optimizers for each in parameters_in(optimizer, store)}
    else:
        keys = set(store.parameters) if trains else set()
    keys -= {*store.trainable, *store.model.quantized_names()}
    keys = {key for key in keys if store.can_train and store.parameters[key].is_floating_point()}
    return keys.intersection(_C.checkpoint_settings(folder)[0]) if keys else keys
