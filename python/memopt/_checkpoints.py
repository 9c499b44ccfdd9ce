"""Keeps the `state` of a model's optimizers and its checkpoints the same.

The runtime saves one set of moments for each parameter. All other state is the checkpoint's attachment: that
of optimizers that step on the host, and of further ones for the same parameter.
"""

import functools
import io
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from memopt import _C, _moments
from memopt._errors import Error
from memopt._groups import ADAM, is_fused
from memopt._resumption import Resumption, SavedState, SavedStates, catch_up, optimizers_of
from memopt._sources._attributes import is_plain
from memopt._store import Store
from memopt._stored import StoredParameter

VERSION = 1  # Of the attachment.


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
    kinds = {key: store.moment_kinds.get(key) for key in sorted(store.updated_keys())}
    others = {key: kind for key, kind in kinds.items() if kind != ADAM}
    store.optimizers.save(store.model, folder, others, as_attachment(states_outside(store), store.notice))


def states_outside(store: Store) -> SavedStates:
    """Leaves out each parameter for which the runtime's moments say it all."""
    moments_of = functools.cache(Store.moments)

    @functools.cache
    def common(optimizer: Optimizer) -> _moments.State:
        state: dict[object, object] = dict(optimizer.state.items())
        return {name: value for name, value in state.items() if isinstance(name, str)}

    def saved(optimizer: Optimizer, parameter: StoredParameter) -> SavedState:
        state, slots = optimizer.state.get(parameter, {}), _moments.SLOTS[_moments.kind_of(optimizer)]
        is_inside = is_fused(optimizer) and _moments.is_inside(state, parameter, slots)
        names = [name for name in state if not (is_inside and name in slots)]
        own = {name: _moments.plain(state[name], moments_of) for name in names}
        return SavedState(is_inside, own, common(optimizer), _moments.master_type(parameter))

    states = dict(store.resumption.states) if store.resumption else {}  # Their optimizers may come later.
    on_host = set()
    for (kind, parameter), optimizers in optimizers_of(store).items():
        states[kind, parameter.key] = [saved(optimizer, parameter) for optimizer in optimizers]
        if not is_fused(optimizers[0]):
            on_host.add(kind)
    return {
        (kind, key): own
        for (kind, key), own in states.items()
        if kind in on_host or len(own) > 1 or own[0].own or own[0].common
    }


def as_attachment(states: SavedStates, notice: Callable[[str], None]) -> bytes:
    entries = {place: [vars(each) for each in own] for place, own in states.items()}
    lost = {kind for (kind, _), own in entries.items() if not is_plain(own)}
    for kind in sorted(lost):
        notice(
            f"the state of {kind} has objects that a checkpoint cannot hold\nhint: save its state_dict() too"
        )
    if not (entries := {(kind, key): own for (kind, key), own in entries.items() if kind not in lost}):
        return b""
    torch.save({"version": VERSION, "optimizers": entries}, file := io.BytesIO())
    return file.getvalue()


def states_in(folder: str) -> SavedStates:
    attachment = _C.checkpoint_attachment(folder)
    if not attachment:
        return {}
    try:
        loaded = torch.load(io.BytesIO(attachment), map_location="cpu", weights_only=True)
        if loaded["version"] == VERSION:
            return {
                place: [SavedState(**each) for each in own] for place, own in loaded["optimizers"].items()
            }
    except Exception:
        pass
    raise Error(
        f"the checkpoint in {folder} has an attachment from another program, or a newer mem-opt\n"
        "hint: resume with the program that saved it"
    )


def load(store: Store, folder: str, *, with_settings: bool) -> None:
    states = states_in(folder)
    unfrozen = [key for key, each in store.parameters.items() if each.requires_grad]
    store.make_trainable(unfrozen)
    others = store.optimizers.load(store.model, folder, with_settings=with_settings)
    try:
        # Only now, since a checkpoint that is refused must change nothing.
        if frozen := frozen_with_moments(store, folder, trains=bool(unfrozen)):
            store.make_trainable(sorted(frozen))
            store.optimizers.load(store.model, folder, with_settings=with_settings)
    finally:
        resume(store, states, others)


def resume(store: Store, states: SavedStates, others: dict[str, str | None]) -> None:
    store.moment_kinds = {key: kind for key in store.updated_keys() if (kind := others.get(key, ADAM))}
    store.owners, store.unclaimed = {}, set(store.moment_kinds)
    for (kind, key), own in states.items():
        for saved in own:
            saved.is_inside &= store.moment_kinds.get(key) == kind
    for key, kind in store.moment_kinds.items():
        own = states.setdefault((kind, key), [])
        if not any(saved.is_inside for saved in own):
            own.append(SavedState(is_inside=True))
    for optimizer in filter(is_fused, store.optimizers):
        for parameter in parameters_in(optimizer, store):
            optimizer.state.pop(parameter, None)
    store.resumption = Resumption(states)
    catch_up(store)


def frozen_with_moments(store: Store, folder: str, *, trains: bool) -> set[str]:
    """They may be unfrozen later, unless the optimizers that exist leave them out."""
    if optimizers := list(store.optimizers):
        keys = {each.key for optimizer in optimizers for each in parameters_in(optimizer, store)}
    else:
        keys = set(store.parameters) if trains else set()
    keys -= {*store.trainable, *store.model.quantized_names()}
    keys = {key for key in keys if store.can_train and store.parameters[key].is_floating_point()}
    return keys.intersection(_C.checkpoint_settings(folder)[0]) if keys else keys
