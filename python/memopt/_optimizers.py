"""Makes any `torch.optim.Optimizer` work on an optimized module's parameters.

One that is given such a parameter becomes an instance of a subclass of its own class. For torch's AdamW,
Adam and SGD, the runtime makes the update. Any other steps on the host, on whole copies.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memopt import _checkpoints, _moments, _resumption
from memopt._errors import Error
from memopt._host_step import HostStep
from memopt._kinds import is_fused
from memopt._moments import master_type, stored_parameters
from memopt._signals import held
from memopt._store import Store
from memopt._stored import StoredParameter, StoredTensor

Group = dict[str, Any]


def hyperparameters_of(optimizer: Optimizer, group: Group) -> dict[str, float | str]:
    common = {"lr": float(group["lr"]), "weight_decay": float(group["weight_decay"])}
    if isinstance(optimizer, torch.optim.SGD):
        return {**common, "optimizer": "sgd", "beta1": float(group["momentum"]), "beta2": 0.0, "eps": 0.0}
    beta1, beta2 = map(float, group["betas"])
    kind = "adamw" if group.get("decoupled_weight_decay") else "adam"
    return {**common, "optimizer": kind, "beta1": beta1, "beta2": beta2, "eps": float(group["eps"])}


@held
def update_fused(
    optimizer: Optimizer, store: Store, parameters: list[StoredParameter], clip: float
) -> tuple[float, bool, float]:
    """Returns the gradients' norm, whether the update was skipped, and the loss scale."""
    unsettled = _moments.take_over(optimizer, store, parameters)
    for group in optimizer.param_groups:
        keys = [
            each.key for each in group["params"] if isinstance(each, StoredParameter) and each.store is store
        ]
        store.model.set_hyperparameters(keys, **hyperparameters_of(optimizer, group))
    store.model.set_clip(clip)
    outcome = store.model.update([each.key for each in parameters])
    _moments.settle(optimizer, store, unsettled)
    return outcome


@contextlib.contextmanager
def with_moments(optimizer: Optimizer) -> Iterator[None]:
    """For a while, its `state` has host copies of what the runtime holds for it."""
    before, copies = dict(optimizer.state), _moments.plain_state(optimizer)
    try:
        for parameter in before:
            if isinstance(parameter, StoredParameter):
                del optimizer.state[parameter]
        optimizer.state.update(copies)
        yield
    finally:
        optimizer.state.clear()
        optimizer.state.update(before)


@contextlib.contextmanager
def with_parameters(optimizer: Optimizer, replace: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """For a while, other parameters have the state of its own. Those that become None are left out."""
    originals = [list(group["params"]) for group in optimizer.param_groups]
    pairs = [[(old, new) for old in own if (new := replace(old)) is not None] for own in originals]

    def move_state(*, back: bool) -> None:
        for pair in (pair for own in pairs for pair in own):
            source, target = reversed(pair) if back else pair
            if source in optimizer.state:
                optimizer.state[target] = optimizer.state.pop(source)

    try:
        for group, own in zip(optimizer.param_groups, pairs, strict=True):
            group["params"][:] = [new for _, new in own]
        move_state(back=False)
        yield
    finally:
        move_state(back=True)
        for group, parameters in zip(optimizer.param_groups, originals, strict=True):
            group["params"][:] = parameters


def load_on_host(optimizer: Optimizer, load: Callable[[], None]) -> None:
    """torch would move the state to each parameter's device, and round it to its type."""

    def placeholder(parameter: Tensor) -> Tensor:
        if not isinstance(parameter, StoredParameter):
            return parameter
        return nn.Parameter(torch.zeros((), dtype=master_type(parameter)).expand(parameter.shape), False)

    with with_parameters(optimizer, placeholder):
        load()


class Adopted(Optimizer):
    """Comes before the optimizer's own class."""

    _plain_class: Any

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        step = self._plain_class.step  # The hooks are called around this class's.
        return (step.__wrapped__ if getattr(step, "hooked", False) else step)(self, *args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        stores = stored_parameters(self)
        if not stores:  # Another optimizer's step has put them on the host.
            for state in self.state.values():
                if any(isinstance(value, StoredTensor) for value in state.values()):
                    _moments.move_to_host(state)
            return self._plain_step(*args, **kwargs)
        for store in stores:
            _resumption.note_step(self, store)
        loss = (self._step_fused if is_fused(self) else self._step_on_host)(*args, **kwargs)
        for store in stores:
            store.optimizers.finish_step(self)
            _checkpoints.keep_state(self, store)
        return loss

    def _step_fused(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # `GradScaler` leaves these two to an optimizer that calls itself fused.
        if not getattr(self, "found_inf", None):
            for store, parameters in stored_parameters(self).items():
                for gradient in (
                    each.grad for each in parameters if getattr(self, "grad_scale", None) is not None
                ):
                    if gradient is not None:
                        gradient.div_(vars(self)["grad_scale"])
                update_fused(self, store, parameters, 0.0)
        with with_parameters(self, lambda each: None if isinstance(each, StoredParameter) else each):
            if any(group["params"] for group in self.param_groups):
                self._plain_step()
        return loss

    def _step_on_host(self, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            return HostStep(self).run(lambda own: self._plain_step(own, *args[1:], **kwargs), args[0])
        if closure := kwargs.get("closure"):
            return HostStep(self).run(
                lambda own: self._plain_step(*args, **kwargs | {"closure": own}), closure
            )
        return HostStep(self).run(lambda: self._plain_step(*args, **kwargs), None)

    def _with_whole_state(self) -> contextlib.AbstractContextManager[None]:
        for store in stored_parameters(self):
            _resumption.catch_up(store)
        return with_moments(self) if is_fused(self) else contextlib.nullcontext()

    @held
    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self._with_whole_state():
            return super().state_dict(*args, **kwargs)

    @held
    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for store in stored_parameters(self):
            store.optimizers.note_use(self)
        load_on_host(self, functools.partial(super().load_state_dict, *args, **kwargs))
        _resumption.note_own_state(self)
        for store, parameters in stored_parameters(self).items() if is_fused(self) else ():
            _moments.settle(self, store, _moments.take_over(self, store, parameters))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self._with_whole_state():
            state = self.__getstate__() | {"state": self.state.copy()}
        return object.__new__, (self._plain_class,), state


@functools.cache
def adopted_class(kind: type) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_plain_class": kind}
    made: Any = types.new_class(kind.__name__, (Adopted, kind), exec_body=lambda own: own.update(names))
    made.step = Optimizer.profile_hook_step(Adopted.step)
    made.step.hooked = True
    return made


def adopt(optimizer: Optimizer) -> None:
    """It has stored parameters, and has just got its last group."""
    if not isinstance(optimizer, Adopted):
        kind: Any = type(optimizer)
        optimizer.__class__ = adopted_class(kind)
    try:
        for store in stored_parameters(optimizer):
            store.optimizers.add(optimizer)
    except Error:
        optimizer.param_groups.pop()
        raise
    _resumption.offer_checkpoint(optimizer)
