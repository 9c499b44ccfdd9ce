"""Keeps the `state` of a model's optimizers and the moments in its checkpoints the same."""

from torch.optim import Optimizer

from memopt import _C, _moments
from memopt._groups import ADAM
from memopt._optimizers import is_fused
from memopt._store import Store
from memopt._stored import StoredParameter


def parameters_in(optimizer: Optimizer, store: Store) -> list[StoredParameter]:
    return _moments.stored_parameters(optimizer).get(store, [])


def stands_for(optimizer: Optimizer, parameter: StoredParameter) -> bool:
    """Whether it stepped the parameter last, or has taken the place of the one that did."""
    store = parameter.store
    if parameter.key in store.unclaimed:
        return _moments.is_on_offer(parameter, optimizer)
    if (owner := store.owner_of(parameter.key)) is not None:
        return owner is optimizer
    return optimizer in store.optimizers.newer or bool(optimizer.state.get(parameter))


def save(store: Store, folder: str) -> None:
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
    store.optimizers.save(store.model, folder, others)


def load(store: Store, folder: str, *, with_settings: bool) -> None:
    unfrozen = [key for key, each in store.parameters.items() if each.requires_grad]
    store.make_trainable(unfrozen)
    load_for_trainable(store, folder, with_settings=with_settings)
    # Only now, since a checkpoint that is refused must change nothing.
    if frozen := frozen_with_moments(store, folder, trains=bool(unfrozen)):
        store.make_trainable(sorted(frozen))
        load_for_trainable(store, folder, with_settings=with_settings)


def load_for_trainable(store: Store, folder: str, *, with_settings: bool) -> None:
    others = store.optimizers.load(store.model, folder, with_settings=with_settings)
    store.moment_kinds = {key: kind for key in store.updated_keys() if (kind := others.get(key, ADAM))}
    store.owners, store.unclaimed = {}, set(store.moment_kinds)
    for optimizer in filter(is_fused, store.optimizers):
        parameters = parameters_in(optimizer, store)
        for parameter in parameters:
            optimizer.state.pop(parameter, None)
        _moments.offer_checkpoint(optimizer, parameters)


def frozen_with_moments(store: Store, folder: str, *, trains: bool) -> set[str]:
    """They may be unfrozen later, unless the optimizers that exist leave them out."""
    if optimizers := list(store.optimizers):
        keys = {each.key for optimizer in optimizers for each in parameters_in(optimizer, store)}
    else:
        keys = set(store.parameters) if trains else set()
    keys -= {*store.trainable, *store.model.quantized_names()}
    keys = {key for key in keys if store.can_train and store.parameters[key].is_floating_point()}
    return keys.intersection(_C.checkpoint_settings(folder)[0]) if keys else keys
