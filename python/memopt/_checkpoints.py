"""Keeps the `state` of a model's optimizers and the moments in its checkpoints the same."""

from torch.optim import Optimizer

from memopt import _C, _moments
from memopt._optimizers import is_fused
from memopt._store import Store
from memopt._stored import StoredParameter


def parameters_in(optimizer: Optimizer, store: Store) -> list[StoredParameter]:
    return _moments.stored_parameters(optimizer).get(store, [])


def save(store: Store, folder: str) -> None:
    for optimizer in filter(is_fused, store.optimizers):
        slots = _moments.slots_of(optimizer)
        edited = [
            each
            for each in parameters_in(optimizer, store)
            if (each.key in store.unclaimed or store.owner_of(each.key) is optimizer)
            and not _moments.is_inside(optimizer.state.get(each, {}), each, slots)
        ]
        _moments.settle(optimizer, store, _moments.take_over(optimizer, store, edited))
    store.optimizers.save(store.model, folder)


def load(store: Store, folder: str, *, with_settings: bool) -> None:
    unfrozen = [key for key, each in store.parameters.items() if each.requires_grad]
    store.make_trainable([*unfrozen, *frozen_with_moments(store, folder, trains=bool(unfrozen))])
    store.optimizers.load(store.model, folder, with_settings=with_settings)
    store.owners, store.unclaimed = {}, store.updated_keys()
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
