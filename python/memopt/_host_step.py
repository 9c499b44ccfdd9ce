"""A step of an optimizer that the runtime does not know, on whole host copies of the parameters."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer

from memopt._moments import master_type, move_to_host, stored_parameters
from memopt._signals import held
from memopt._store import Store
from memopt._stored import StoredParameter


def exchange(first: Tensor, second: Tensor) -> None:
    """Each keeps its identity and its attributes, by which optimizers know a parameter."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = type(second), type(first)


class GradientOverflowError(Exception):
    """Ends the step from within its closure."""


class HostStep:
    """While the optimizer's own code runs, its parameters are plain ones on the host."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._stores = stored_parameters(optimizer)
        self._parked: dict[StoredParameter, Tensor] = {}  # What each one is outside the step.
        self._memory: dict[StoredParameter, StorageWeakRef] = {}  # Of the copy that each one got.
        self._versions: dict[StoredParameter, tuple[Tensor, int]] = {}  # Of the gradients.
        self._loss = None

    def run(self, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        """Calls `step`, with a closure if there is one."""
        if closure is None and self._skips():
            return None
        may_overflow = [each for each in self._stores if closure and each.skips_overflows]
        before = {store: self._weights(store) for store in may_overflow}
        try:
            self._enter()
            with contextlib.suppress(GradientOverflowError):
                return step(lambda: self._evaluate(closure)) if closure else step()
        finally:
            self._leave()
        for store, weights in before.items():  # The step may have begun to move them.
            store.model.load_state(weights)
        return self._loss

    def _weights(self, store: Store) -> list[tuple[str, Tensor]]:
        return [(each.key, store.model.tensor(each.key, master_type(each))) for each in self._stores[store]]

    def _skips(self) -> bool:
        for store, parameters in self._stores.items():
            keys = [each.key for each in parameters]
            if store.skips_overflows and not store.gradients.are_finite(set(keys)):
                store.model.update(keys)  # This only lowers the loss scale.
                for key in keys:
                    store.gradients.clear(key)
                return True
        return False

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._leave()
        self._loss = closure()
        if self._skips():
            raise GradientOverflowError
        self._enter()
        return self._loss

    @held
    def _enter(self) -> None:
        for store, parameters in self._stores.items():
            store.ties.refuse_training_both(
                store.gradients.names.intersection(each.key for each in parameters)
            )
        for store, parameters in self._stores.items():
            for parameter, (key, weight) in zip(parameters, self._weights(store), strict=True):
                copy = nn.Parameter(weight, parameter.requires_grad)
                if key in store.gradients.names:
                    copy.grad = gradient = store.gradients.read(key).to(copy.dtype)
                    self._versions[parameter] = gradient, gradient._version
                move_to_host(self._optimizer.state.get(parameter, {}))  # Some make it along with themselves.
                exchange(parameter, copy)
                self._parked[parameter] = copy
                self._memory[parameter] = StorageWeakRef(weight.untyped_storage())

    @held
    def _leave(self) -> None:
        copies, versions, self._parked, self._versions = self._parked, self._versions, {}, {}
        for parameter, copy in copies.items():
            exchange(parameter, copy)
        for parameter, copy in copies.items():
            if self._memory[parameter] != StorageWeakRef(
                copy.untyped_storage()
            ):  # The step has set its `data`.
                parameter.leave_views_behind()
        for store in {parameter.store for parameter in copies}:
            own = [each for each in copies if each.store is store]
            own.sort(key=versions.__contains__)  # Of two that share their data, the trained one counts.
            store.model.load_state([(each.key, copies[each].detach()) for each in own])
        for parameter, (given, version) in versions.items():
            gradients, gradient = parameter.store.gradients, copies[parameter].grad
            if gradient is None:
                gradients.clear(parameter.key)
            elif not gradient.any():
                gradients.zero(parameter.key)
            elif gradient is not given or gradient._version != version:
                gradients.write(parameter.key, gradient)
