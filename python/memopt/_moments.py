"""The state of an optimizer whose update the runtime makes.

The runtime has one set of moments for each parameter, and the optimizer's `state` has stored tensors that
stand for them. Whatever else is found there at a step, such as moments that have been read, replaced or
removed, is given to the runtime first.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memopt._store import Store
from memopt._stored import Data, StoredParameter, StoredTensor

State = dict[str, Any]  # A parameter's entry in the optimizer's `state`.
Moments = dict[str, Tensor]  # Host copies, by the runtime's names.
# The runtime's name for each entry of a parameter's state.
SLOTS = {
    "Adam": {name: name for name in ("step", "exp_avg", "exp_avg_sq")},
    "SGD": {"momentum_buffer": "exp_avg"},
}


class Moment(Data):
    """The values of a moment or a step count. Asking for them brings all of the model's to the host."""

    def __init__(self, parameter: StoredParameter, slot: str) -> None:
        self.store, self.key, self.slot = parameter.store, parameter.key, slot
        layout = ((), ()) if slot == "step" else (parameter.shape, parameter.stride())
        dtype = torch.float32 if slot == "step" else master_type(parameter)
        self.layout = torch.empty_strided(*layout, dtype=dtype, device="meta")
        self.on_host: Tensor | None = None

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        if self.on_host is None:
            bring_to_host(self.store.moments_inside, self.store.moments())
        assert self.on_host is not None
        return self.on_host

    @torch.inference_mode(False)
    def among(self, moments: Moments) -> Tensor:
        found = moments.get(f"{self.key}.{self.slot}")
        if found is not None and (found.dtype, found.stride()) == (self.layout.dtype, self.layout.stride()):
            return found
        made = torch.zeros_like(self.layout, device="cpu")
        return made if found is None else made.copy_(found)


def master_type(parameter: StoredParameter) -> torch.dtype:
    is_narrow = parameter.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_narrow and parameter.store.has_masters else parameter.dtype


def bring_to_host(inside: Iterable[Moment], moments: Moments) -> None:
    for moment in list(inside):
        moment.on_host = moment.among(moments)
        moment.store.moments_inside.discard(moment)


def stored_parameters(optimizer: Optimizer) -> dict[Store, list[StoredParameter]]:
    found: dict[Store, list[StoredParameter]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, StoredParameter):
                found.setdefault(parameter.store, []).append(parameter)
    return found


def kind_of(optimizer: Optimizer) -> str:
    return "SGD" if isinstance(optimizer, torch.optim.SGD) else "Adam"


def without_momentum(optimizer: Optimizer) -> set[int]:
    """The ids of the parameters for which SGD keeps no state."""
    groups = (group for group in optimizer.param_groups if group.get("momentum") == 0)
    return {id(each) for group in groups for each in group["params"]}


def moment_of(value: object, parameter: StoredParameter, slot: str) -> Moment | None:
    """If `value` is all of that one, inside the runtime or not."""
    if not isinstance(value, StoredTensor) or value.views or not isinstance(moment := value.shared, Moment):
        return None
    return (
        moment if (moment.store, moment.key, moment.slot) == (parameter.store, parameter.key, slot) else None
    )


def is_inside(state: State, parameter: StoredParameter, slots: dict[str, str]) -> bool:
    for name, slot in slots.items():
        moment = moment_of(state.get(name), parameter, slot)
        if moment is None or moment.on_host is not None:
            return False
    return True


def plain(value: Any, moments_of: Callable[[Store], Moments]) -> Any:
    """A host tensor for a stored one, which stays where it is."""
    if not isinstance(value, StoredTensor):
        return value
    if isinstance(moment := value.shared, Moment) and moment.on_host is None:
        return value.view_in(moment.among(moments_of(moment.store)))
    return value.mirror()


def plain_state(optimizer: Optimizer) -> dict[Tensor, State]:
    moments_of = functools.cache(Store.moments)
    return {
        parameter: {name: plain(value, moments_of) for name, value in state.items()}
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, StoredParameter) and state
    }


def move_to_host(state: State) -> None:
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = value.mirror() if isinstance(value, StoredTensor) else value.cpu()


def leave_inside(optimizer: Optimizer, parameters: Iterable[StoredParameter]) -> None:
    """The runtime has this optimizer's moments. Tensors that stood for them before do so again."""
    for parameter in parameters:
        state, store = optimizer.state[parameter], parameter.store
        store.moment_kinds[parameter.key] = kind = kind_of(optimizer)
        for name, slot in SLOTS[kind].items():
            if (moment := moment_of(state.get(name), parameter, slot)) is None:
                moment = Moment(parameter, slot)
                device = torch.device("cpu") if slot == "step" else store.device
                key = f"{parameter.key}.{name}"
                state[name] = StoredTensor.shaped(moment.layout, device, store=store, key=key, shared=moment)
            moment.on_host = None
            store.moments_inside.add(moment)


def copy_out(optimizer: Optimizer, parameter: StoredParameter, moments: Moments) -> None:
    """For Adam or SGD with an option that makes it step on the host."""
    state = optimizer.state[parameter]
    for name, slot in SLOTS[kind_of(optimizer)].items():
        state[name] = Moment(parameter, slot).among(moments).clone()
    if "exp_avg_sq" in state and any(group.get("amsgrad") for group in optimizer.param_groups):
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()


def take_over(optimizer: Optimizer, store: Store, parameters: list[StoredParameter]) -> list[StoredParameter]:
    """Gives the runtime this optimizer's state. Returns the parameters whose state may need `settle`."""
    slots, stateless, updated = SLOTS[kind_of(optimizer)], without_momentum(optimizer), store.updated_keys()
    if store.unclaimed:
        store.unclaimed.difference_update(each.key for each in parameters)
    unsettled: list[StoredParameter] = []
    given: dict[str, State] = {}
    for parameter in parameters:
        key, state = parameter.key, optimizer.state.get(parameter, {})
        if is_inside(state, parameter, slots):
            continue
        own = {slot: state[name] for name, slot in slots.items() if state.get(name) is not None}
        keeps_none = id(parameter) in stateless and key not in store.moment_kinds
        if own or (key in updated and not keeps_none):
            given[key] = own
        if own or (key in store.trainable and id(parameter) not in stateless):
            unsettled.append(parameter)
    if given:
        replace_moments(store, given, keeps_others=not updated <= given.keys())
    store.owners.update(dict.fromkeys((each.key for each in parameters), weakref.ref(optimizer)))
    return unsettled


def replace_moments(store: Store, given: dict[str, State], *, keeps_others: bool) -> None:
    """`given` has values by parameter and slot. Tensors that stood for the old ones go on with those."""
    store.make_trainable([key for key, own in given.items() if own])
    moments_of = functools.cache(Store.moments)
    if displaced := [moment for moment in store.moments_inside if moment.key in given]:
        bring_to_host(displaced, moments_of(store))
    moments = moments_of(store) if keeps_others else {}
    kept = {name: value for name, value in moments.items() if name.rpartition(".")[0] not in given}
    for key, own in given.items():
        values = {slot: plain(value, moments_of) for slot, value in own.items()}
        if values:
            values["step"] = torch.tensor(int(values.get("step", 1)))
        kept |= {f"{key}.{slot}": value for slot, value in values.items()}
    store.model.load_optimizer_state(list(kept.items()))
    store.moment_kinds = {key: kind for key, kind in store.moment_kinds.items() if key not in given}


def settle(optimizer: Optimizer, store: Store, parameters: list[StoredParameter]) -> None:
    """Follows `take_over`. As eagerly, a parameter has no state before its first update."""
    updated = store.updated_keys() if parameters else set()
    leave_inside(optimizer, [each for each in parameters if each.key in updated])
