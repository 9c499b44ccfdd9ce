"""One call of an eager module: its arguments, and the Python state that it starts from."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._composite import TRAINED_WRAPPER, is_wrapper
from memopt._errors import Error
from memopt._options import Arguments
from memopt._sources._generators import GeneratorStates
from memopt._sources._snapshot import Snapshot

OUTSIDE_PARAMETER = (
    "forward uses a trained parameter that it does not reach through the module, or that was added later\n"
    "hint: register it on the module before you optimize it and use it through self, or freeze it"
)
NEW_PARAMETER = "forward creates a parameter\nhint: call the module once before you optimize it"

CACHES = "transformers.cache_utils"


class Target(NamedTuple):
    """What is called."""

    module: nn.Module
    name: str  # Tells it from the model's other targets.
    method: Callable[..., Any]
    select: Callable[[Any], Any] | None


class Call:
    def __init__(self, target: Target, state: Snapshot, arguments: Arguments, device: torch.device) -> None:
        self.target, self._device = target, device
        self.arguments: list[Any] = list(arguments)
        self.inputs = Snapshot(self.arguments, with_variables=False)
        self.generators = GeneratorStates(state.generators + self.inputs.generators)
        self.compute_deferred: Any = None
        self.given: list[Tensor] = []  # What the runtime has got for its tensors.
        self.number = 0  # Calls with other numbers never share a plan.
        self.start_from(state)

    def start_from(self, state: Snapshot) -> None:
        def needs_stand_in(tensor: Tensor) -> bool:
            """Any other becomes an input only if forward reads it, where it is and without a gradient."""
            if id(tensor) in self.inputs.numbers or tensor.is_meta or tensor.layout != torch.strided:
                return False
            must_move = tensor.device != self._device and id(tensor) not in state.listed
            return id(tensor) in state.attributes or must_move or (tensor.requires_grad and tensor.is_leaf)

        self.state = state
        self.attributes = list(filter(needs_stand_in, state.tensors))
        self.tensors = self.inputs.tensors + self.attributes

    def batch(self) -> _C.Batch:
        # An attribute may hold an earlier call's result, whose backward pass is over.
        attributes = [tensor if tensor.is_leaf else tensor.detach() for tensor in self.attributes]
        self.given = list(map(own_alias, self.inputs.tensors + attributes))
        return _C.Batch(self.number, self.given)

    def write(self, written: dict[int, Tensor]) -> None:
        """Gives its tensors the values that forward has left in their stand-ins."""
        for index, value in written.items():
            tensor = self.tensors[index]
            if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
                (tensor if value.requires_grad else tensor.detach()).copy_(value)
            else:
                tensor.data = value

    def without_caches(self, result: Any) -> Any:
        """A training call drops transformers' key-value cache, unless it was asked for."""
        caches = sys.modules.get(CACHES)
        if not caches or self.arguments[1].get("use_cache"):
            return result
        box = [result]
        Snapshot(box, with_variables=False).swap(
            lambda cache: cache if id(cache) in self.inputs.numbers else DroppedCache(), caches.Cache
        )
        return box[0]


def caches_among(objects: list[Any]) -> list[Any]:
    """transformers' key-value caches."""
    caches = sys.modules.get(CACHES)
    return [each for each in objects if isinstance(each, caches.Cache)] if caches else []


class DroppedCache:
    """Stands for a key-value cache, which training seldom uses."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Error("a training call returns no key-value cache by default\nhint: pass use_cache=True")

    def __repr__(self) -> str:
        return "<not returned: pass use_cache=True>"


class StandIns:
    """What forward gets in place of a call's tensors."""

    def __init__(self, call: Call, tensors: list[Tensor]) -> None:
        # The runtime holds `tensors`, so only an alias can show whether forward keeps one.
        self.tensors = [
            tensor.view_as(tensor) if tensor.requires_grad else tensor.detach() for tensor in tensors
        ]
        for index, original in enumerate(call.tensors):
            if type(original) not in (Tensor, nn.Parameter):
                self.tensors[index] = self.tensors[index].as_subclass(type(original))
            vars(self.tensors[index]).update(vars(original))
        self._histories = [tensor.grad_fn for tensor in self.tensors[: len(call.inputs.tensors)]]
        self._ends = {tensor.grad_fn._sequence_nr() for tensor in self.tensors if tensor.grad_fn}
        self._dead_ends = {}  # Leaves that no gradient may reach, with the reason.
        for index, tensor in enumerate(call.attributes, len(call.inputs.tensors)):
            if torch.is_grad_enabled() and (reason := why_no_gradient(tensor, call.state.paths[id(tensor)])):
                leaf = self.tensors[index].detach().requires_grad_()
                self._dead_ends[leaf], self.tensors[index] = reason, leaf.clone()
        self.of = dict(zip(map(id, call.tensors), self.tensors, strict=True))
        self.originals = dict(zip(map(id, self.tensors), call.tensors, strict=True))
        self._marks = list(map(mark_of, self.tensors))

    def written(self) -> dict[int, Tensor]:
        """An argument may get a history that way, as in `x += bias`."""
        found = {}
        for index, tensor in enumerate(self.tensors):
            if mark_of(tensor) != self._marks[index]:
                has_history = index < len(self._histories) and tensor.grad_fn is not self._histories[index]
                found[index] = tensor.view_as(tensor) if has_history else tensor.detach()
        return found

    def nodes_behind(self, tensors: list[Tensor]) -> list[Any]:
        """The leaves and the `autograd.Function`s in autograd's graph."""
        return _C.special_nodes_behind(tensors, self._ends)

    def refuse_lost_gradient(self, node: Any, weights: set[Tensor]) -> None:
        leaf = getattr(node, "variable", None)
        if not isinstance(leaf, Tensor) or leaf in weights:
            return
        if leaf in self._dead_ends:
            raise Error(self._dead_ends[leaf])
        if is_wrapper(leaf):
            raise Error(f"a {type(leaf).__name__} {TRAINED_WRAPPER}")
        if isinstance(leaf, nn.Parameter):
            raise Error(NEW_PARAMETER if _C.lacks_memory(leaf) else OUTSIDE_PARAMETER)
        if _C.is_from_outside(leaf):
            raise Error(
                "gradients would flow into an earlier call, or into a tensor that is no argument\n"
                "hint: detach() what forward takes from elsewhere, or pass it as an argument"
            )


def own_alias(tensor: Tensor) -> Tensor:
    """One that can be given other data without the caller noticing, unless autograd needs the original."""
    if type(tensor) is not Tensor or tensor.requires_grad:
        return tensor
    with torch.inference_mode(tensor.is_inference()):
        return tensor.detach()


def mark_of(tensor: Tensor) -> Hashable:
    """Differs once forward has changed the tensor in any way."""
    return _C.writes_to(tensor), tensor.untyped_storage()._cdata, tensor.shape, tensor.stride()


def why_no_gradient(tensor: Tensor, place: str) -> str | None:
    if not tensor.is_leaf:
        return f"gradients would flow into an earlier call through {place}\nhint: detach() it"
    return OUTSIDE_PARAMETER if isinstance(tensor, nn.Parameter) and tensor.requires_grad else None
