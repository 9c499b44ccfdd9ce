"""The optimizer. Gradients and moments are inside the runtime, so this only steers its update."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from memopt._composite import is_wrapper
from memopt._errors import Error
from memopt._moments import settle, stored_parameters, take_over
from memopt._optimizers import update_fused, with_moments
from memopt._resumption import note_own_state, note_step, offer_checkpoint
from memopt._signals import held
from memopt._store import Store
from memopt._stored import StoredParameter

# With these keys, `torch.optim.AdamW` loads a state dict of this optimizer.
FIXED = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` for the parameters of one optimized module.

    `clip` limits the global L2 norm of the gradients, as `clip_grad_norm_` would. After each step,
    `grad_norm` is that norm before clipping, and `skipped` tells whether an fp16 gradient overflowed.
    `foreach`, `fused` and `capturable` choose among torch's kernels, and make no difference here.
    """

    _store: Store
    _clips_in_update = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        clip: float | None = None,
    ) -> None:
        if clip is not None and not clip >= 0:
            raise ValueError(f"clip must be 0 or more, not {clip}")
        for name, given in (("amsgrad", amsgrad), ("maximize", maximize), ("differentiable", differentiable)):
            if given:
                raise ValueError(f"memopt.AdamW does not support {name}={given}")
        self.clip = clip
        self.grad_norm: float | None = None
        self.skipped = False
        self.loss_scale = 1.0
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **FIXED}
        )
        if not hasattr(self, "_store"):
            raise ValueError("optimizer got an empty parameter list")
        self._store.adamw = weakref.ref(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            check_group(self.param_groups[-1])
            for parameter in self.param_groups[-1]["params"]:
                if is_wrapper(parameter) and not parameter.requires_grad:  # A quantized weight.
                    continue
                is_stored = isinstance(parameter, StoredParameter)
                if not is_stored or vars(self).setdefault("_store", parameter.store) is not parameter.store:
                    raise Error(
                        "memopt.AdamW takes the parameters of one optimized module\n"
                        "hint: pass those of what memopt.optimize returned; others need a torch optimizer"
                    )
            if hasattr(self, "_store"):
                self._store.optimizers.add(self)
        except Exception:
            self.param_groups.pop()
            raise
        offer_checkpoint(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @held
    def _update(self) -> None:
        for group in self.param_groups:
            check_group(group)
        note_step(self, self._store)
        clip = 0.0 if self.clip in (None, math.inf) else self.clip
        parameters = stored_parameters(self)[self._store]
        self.grad_norm, self.skipped, self.loss_scale = update_fused(self, self._store, parameters, clip)
        self._store.optimizers.finish_step(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._store.gradients.clear_all(set_to_none=bool(set_to_none))

    @held
    def state_dict(self) -> dict[str, Any]:
        """Host copies, in the form that `torch.optim.AdamW` has."""
        with with_moments(self):
            return super().state_dict()

    @held
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = state_dict["param_groups"]
        if [len(group["params"]) for group in groups] != [
            len(group["params"]) for group in self.param_groups
        ]:
            raise ValueError("the state dict's parameter groups do not match this optimizer's")
        for group in groups:
            check_group(group)
        numbers = (
            number
            for group, own in zip(groups, self.param_groups, strict=True)
            for number, parameter in zip(group["params"], own["params"], strict=True)
            if isinstance(parameter, StoredParameter)
        )
        parameters = stored_parameters(self)[self._store]
        before = dict(self.state)
        try:
            for number, parameter in zip(numbers, parameters, strict=True):
                self.state[parameter] = dict(state_dict["state"].get(number, {}))
            settle(self, self._store, take_over(self, self._store, parameters))
        except BaseException:
            self.state.clear()
            self.state.update(before)
            raise
        note_own_state(self)
        loaded = {parameter: state for parameter, state in self.state.items() if state}
        # The base class would move the moments to the device.
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(loaded)


def check_group(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"each beta must be at least 0 and below 1, not {group['betas']}")
    for name, value in FIXED.items():
        if group.get(name, value) != value:
            raise ValueError(f"memopt.AdamW does not support {name}={group[name]}")
