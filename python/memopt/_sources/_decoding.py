"""A module that is recorded in every call, except where it decodes.

Those calls are *direct*: its code runs on its real weights. They must cost little more than eager code, so
all that follows from the module's state is prepared once.
"""

import contextlib
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._integrations import claim_caches
from memopt._options import Arguments, Settings
from memopt._signals import interruptibly
from memopt._sources._call import Call, Target, caches_among
from memopt._sources._patches import patched, patched_in_direct_call
from memopt._sources._recorded import RecordedCall, RecordedSource, Run
from memopt._sources._snapshot import ATOMS, OPAQUE, Snapshot, same, substitute

PASSED_OVER = (*OPAQUE, nn.Module)


class Found(NamedTuple):
    """What arguments or a result hold."""

    tensors: list[Tensor]  # Outside key-value caches.
    cached: list[Tensor]
    caches: list[Any]


def find(*roots: object) -> Found:
    """Unlike a `Snapshot`, it copies nothing, and looks only into the usual containers and attributes."""
    found, seen = Found([], [], []), set()

    def search(pending: list[Any], tensors: list[Tensor]) -> None:
        for item in pending:  # It grows meanwhile.
            if type(item) in ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                tensors.append(item)
            elif isinstance(item, dict):
                pending += dict.values(item)
            elif isinstance(item, (list, tuple)):
                pending += item
            elif tensors is found.tensors and caches_among([item]):
                found.caches.append(item)
            elif not isinstance(item, PASSED_OVER):
                pending += getattr(item, "__dict__", {}).values()

    search(list(roots), found.tensors)
    search([vars(cache) for cache in found.caches], found.cached)
    return found


class Exchange:
    """`Snapshot.swap` and its reverse, for as long as the snapshot is current."""

    def __init__(self, state: Snapshot, replace: Callable[[Tensor], Tensor]) -> None:
        self._items: list[tuple[dict[Any, Any], Any, Any, Any]] = []
        self._cells = []
        for cell in state.holders:
            if type(cell.target) is dict:
                for key, old in cell.target.items():
                    if (new := substitute(old, replace)) is not old:
                        self._items.append((cell.target, key, old, new))
                continue
            contents = cell.read(cell.target)
            if not same(contents, replaced := [substitute(item, replace) for item in contents]):
                self._cells.append((cell, contents, replaced))

    def __enter__(self) -> None:
        for names, key, _, new in self._items:
            names[key] = new
        for cell, _, new in self._cells:
            cell.write(cell.target, new)

    def __exit__(self, *_: object) -> None:
        """What the model has changed meanwhile stays."""
        for names, key, old, new in self._items:
            if names.get(key) is new:
                names[key] = old
        for cell, old, new in self._cells:
            if same(cell.read(cell.target), new):
                cell.write(cell.target, old)


@dataclass
class Outcome:
    result: Any = None
    raised: BaseException | None = None
    changed: set[str] = field(default_factory=set)  # The attributes.

    def take_raised(self) -> BaseException:
        """Its traceback leads here, and a cycle would keep the budget taken."""
        raised, self.raised = self.raised, None
        assert raised
        return raised


class Ready(NamedTuple):
    """What follows from one state of the module."""

    state: Snapshot
    modes: tuple[bool, ...]
    exchange: Exchange | None  # None if only a recording can take that state.

    def kind_of(self, target: Target, arguments: Any) -> Hashable:
        """A switch, or labels, can change what a call needs."""
        args, kwargs = arguments
        given = (*enumerate(args), *kwargs.items())
        switches = frozenset((name, bool(value) if type(value) in ATOMS else None) for name, value in given)
        return target.name, target.select is None, self.modes, switches


class DecodingSource(RecordedSource):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ready: Ready | None = None
        self._callers: dict[Hashable, _C.DirectCaller] = {}  # By the kinds of calls.
        self._trainable: list[tuple[Tensor, Tensor]] = []
        self._compared = _C.Leaves([])

    def _patched_torch(self) -> contextlib.AbstractContextManager[None]:
        return patched_in_direct_call(self._pointers) if self._is_direct else super()._patched_torch()

    def _get_ready(self, target: Target) -> Ready:
        state = self._snapshot()
        if not self._ready or self._ready.state is not state:
            held = Call(target, state, ((), {}), self.store.device).attributes
            is_simple = not state.has_stored_views and all(each.device == self.store.device for each in held)
            modes = tuple(part.training for part in self.root.modules())
            self._ready = Ready(state, modes, Exchange(state, self._leaf_for) if is_simple else None)
        return self._ready

    def _note_finished(self, call: RecordedCall, run: Run) -> None:
        if call.has_gradients or (self._selects and not run.cached):
            self._ready = None  # Its state may hold an earlier call's results.
            return
        kind = self._get_ready(call.target).kind_of(call.target, call.arguments)
        keeps_only_caches = all(id(tensor) in run.cached for tensor in run.kept[run.result_count :])
        writes_only_arguments = all(index < len(call.inputs.tensors) for index in run.written)
        if writes_only_arguments and (keeps_only_caches or run.changed) and not run.toggled:
            self._callers[kind] = self.store.model.direct_caller(find(call.arguments).tensors)
        else:
            self._callers.pop(kind, None)

    def _call_target(self, target: Target, arguments: Arguments) -> Any:
        outcome = self._call_directly(target, arguments) if self._callers else None
        if not outcome:
            return super()._call_target(target, arguments)
        if outcome.raised:
            raise outcome.take_raised()
        return outcome.result

    def _call_directly(self, target: Target, arguments: Arguments) -> Outcome | None:
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            return None
        given, outcome = find(arguments), Outcome()
        if (self._selects and not given.caches) or {*map(type, given.tensors + given.cached)} - {Tensor}:
            return None
        ready = self._get_ready(target)
        if not ready.exchange or not (caller := self._callers.get(ready.kind_of(target, arguments))):
            return None

        move_lengths(given.cached, self.store.device)

        def work() -> None:
            given.cached.clear()  # Each is freed when the model replaces it.
            self._run_directly(ready, target, arguments, outcome)

        self._graded = self.store.gradients.names
        with self.store.calling() as model:
            self._is_direct = True
            try:
                has_run = model.call_directly(caller, given.tensors, given.cached, work)
            finally:
                self._is_direct = False
        if not has_run:
            return None
        self._note_changed(ready.state, outcome.changed)
        if self._settings.amp == "fp16":
            widen(find(outcome.result).tensors, given)
        return outcome

    def _differing_in_gradient(self) -> list[tuple[Tensor, Tensor]]:
        """The trainable leaves, with their parameters, where only one of the two requires a gradient."""
        if len(self._trainable) != len(self.store.trainable):  # It only grows.
            self._trainable = [
                (leaf := self._leaves[key], self._stored[id(leaf)]) for key in self.store.trainable
            ]
            self._compared = _C.Leaves(self._trainable)
        return [self._trainable[place] for place in self._compared.differing()]

    def _run_directly(self, ready: Ready, target: Target, arguments: Arguments, outcome: Outcome) -> None:
        for leaf, stored in self._differing_in_gradient():
            leaf.requires_grad_(stored.requires_grad)
        box: list[Any] = [None]
        assert ready.exchange
        try:
            with ready.exchange, patched(None):
                box[0] = interruptibly(lambda: target.method(*arguments[0], **arguments[1]))
                if select := target.select:
                    box[0] = interruptibly(lambda: select(box[0]))
            self._pointers.refuse_lost_writes()
        except BaseException as error:
            outcome.raised = error
        for leaf, stored in self._differing_in_gradient():
            stored.requires_grad_(leaf.requires_grad)
        left = find(box, arguments)
        if any(id(tensor) in self._stored for tensor in left.tensors):
            Snapshot(box, with_variables=False).swap(lambda each: each.view_as(each))
            left = find(box, arguments)
        if not ready.state.is_current():
            left.tensors.extend(self._take_back_new_state(self._stored_for).tensors)
            outcome.changed = ready.state.places(ready.state.changes(ready.state.contents))
        claim_caches(left.caches, self)
        hand_over(left.cached, left.tensors)
        outcome.result = box[0]


def move_lengths(cached: list[Tensor], device: torch.device) -> None:
    """As a `StaticCache` does with its length."""
    for tensor in cached:
        if tensor.numel() == 1 and tensor.device != device:
            tensor.data = tensor.to(device)


def hand_over(cached: list[Tensor], others: list[Tensor]) -> None:
    """The budget's memory serves other calls later, so whatever else the model has kept must leave it too."""
    if _C.end_direct_call(cached, others):
        return
    gc.collect()
    _C.end_direct_call([], [each for each in gc.get_objects() if issubclass(type(each), Tensor)])


def widen(results: list[Tensor], given: Found) -> None:
    """Under fp16 all calls return fp32."""
    arguments = set(map(id, given.tensors))
    for tensor in results:
        if tensor.dtype == torch.float16 and id(tensor) not in arguments:
            tensor.data = tensor.float()
