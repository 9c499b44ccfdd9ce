"""A module that runs in every call, on stand-ins. The operators that it calls select the plan.

Its effects on Python's state simply happen. The stand-ins that it leaves behind, in its result or anywhere
else, are the plan's outputs, and then become ordinary tensors in place.
"""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from memopt import _C
from memopt._composite import is_wrapper, rewrapped
from memopt._deferred import DeferredResults, worth_deferring
from memopt._errors import RestartError
from memopt._integrations import claim_caches
from memopt._options import Arguments, Settings
from memopt._saved_inputs import SavedInputs, Strides, bytes_to_save, dense_strides
from memopt._sources._call import Call, StandIns, Target, caches_among
from memopt._sources._eager import EagerSource, Link
from memopt._sources._generators import GeneratorStates
from memopt._sources._late_hooks import forward_late_hooks
from memopt._sources._patches import finding_kept_tensors, hiding_hook_closures
from memopt._sources._places import value_at
from memopt._sources._set_up import TrialEndedError, keeping_tensors_and_generators
from memopt._sources._snapshot import Snapshot, same, substitute
from memopt._stored import StoredTensor


@dataclass(eq=False)
class Run:
    """One run of forward."""

    result: Any = None
    written: dict[int, Tensor] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # The attributes.
    kept: list[Tensor] = field(default_factory=list)  # In the order of the outputs.
    toggled: list[tuple[StoredTensor, bool]] = field(default_factory=list)  # With their new `requires_grad`.
    cached: set[int] = field(default_factory=set)  # The ids of those in key-value caches.
    result_count = 0  # They come first.
    edges: list[tuple[Any, int]] = field(default_factory=list)  # Their places in the graph inside the model.
    known: dict[int, Tensor | None] = field(
        default_factory=dict
    )  # Their values by their ids, if it is dropped.
    input_strides: list[Strides | None] = field(default_factory=list)
    old_data: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Of tensors whose `data` it has set.


class RecordedCall(Call):
    run: Run | None = None
    requires_grad: dict[int, bool] | None = None  # By the ids of the leaves.
    has_unchecked_state = False
    has_returned = False
    before_backward: Snapshot | None = None
    has_gradients: bool

    def kind_of_result(self, place: int) -> Hashable:
        return self.target.name, self.has_gradients, place


class RecordedSource(EagerSource):
    runs_in_every_call = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._state: Snapshot | None = None
        self._may_check_late = not settings.is_sharded
        self._is_setting_up = False
        self._sets_up_for_real = False  # Only paged mode does, so only it pays for a copy of what it writes.
        self._read: set[Hashable] = set()  # The kinds of large results that the caller has needed.

    def _snapshot(self) -> Snapshot:
        if self._state is None or not self._state.is_current():
            self._state = Snapshot(self.root, select=self._settings.select)
        return self._state

    def _prepare(self, target: Target, arguments: Arguments) -> RecordedCall:
        """The device may be idle, so all that can waits for `_run`, when it has started on a guessed plan."""
        last = self._state if self._may_check_late and self._state and not self._state.tensors else None
        call = RecordedCall(target, last or self._snapshot(), arguments, self.store.device)
        call.has_gradients, call.has_unchecked_state = torch.is_grad_enabled(), last is not None
        return call

    def _set_up_again(self, target: Target, arguments: Arguments) -> None:
        def try_out() -> dict[str, object]:
            changing = {key for key, _ in self._tensors.buffers} | (self.store.written & self._leaves.keys())
            self._is_setting_up = True
            try:
                with keeping_tensors_and_generators(
                    self.store, changing if self._sets_up_for_real else set()
                ):
                    EagerSource._call_target(self, target, arguments)  # Never a direct call.
            except TrialEndedError as ended:
                return ended.values
            finally:
                self._is_setting_up = False
            raise AssertionError

        self.attributes.set_up_again((target.name, self.root.training, torch.is_grad_enabled()), try_out)

    def _check_state(self, call: RecordedCall) -> None:
        """Until now, the call has only depended on the state's tensors and generators."""
        state = self._snapshot()
        if state.tensors or not same(state.generators, call.state.generators):
            self._may_check_late = False
            raise RestartError
        call.start_from(state)
        call.has_unchecked_state = False

    def _run(self, call: RecordedCall, tensors: list[Tensor]) -> tuple[list[Tensor], None]:
        is_trial = not self._has_planned or call.run is not None or self._is_setting_up
        self._undo(call)
        if self._is_setting_up and not (_C.is_captured() or self._sets_up_for_real):
            self._sets_up_for_real = True
            raise RestartError
        if call.has_unchecked_state:
            self._check_state(call)
        if call.requires_grad is None:
            call.requires_grad = {leaf: stored.requires_grad for leaf, stored in self._stored.items()}
        for leaf in self._weights:
            if leaf.requires_grad and not call.requires_grad[id(leaf)]:
                leaf.requires_grad_(False)
        if not call.has_returned:
            call.run = Run()
            outputs = self._record(call, call.run, tensors, is_trial=is_trial)
            if self._is_setting_up:
                self.attributes.kept.note(call.run.kept)
                raise TrialEndedError({place: value_at(self.root, place) for place in call.run.changed})
            return outputs, None
        # Backward has turned the model to paged mode, which needs a forward pass of its own.
        present = GeneratorStates(call.state.generators + call.inputs.generators)
        with call.inputs.restored(lambda tensor: tensor), call.state.restored(lambda tensor: tensor):
            call.generators.restore()
            try:
                return self._record(call, Run(), tensors, is_trial=False), None
            finally:
                present.restore()

    def _record(self, call: RecordedCall, run: Run, tensors: list[Tensor], *, is_trial: bool) -> list[Tensor]:
        try:
            with collecting_garbage_at_the_end(), finding_kept_tensors(run.old_data) as saving_hooks:
                results = self._call_on(call, run, StandIns(call, tensors))
        except BaseException:
            if _C.is_captured():
                run.kept = [tensor for tensor, _ in _C.take_kept_tensors()]
                run.known = {id(tensor): _C.known_value(tensor) for tensor in run.kept}
            raise
        # The runtime takes the first output that can get a gradient for the loss.
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(results)))}
        pairs = _C.take_kept_tensors()
        pairs.sort(key=lambda pair: (places.get(id(pair[0]), len(results)), not pair[1].requires_grad))
        run.kept, run.result_count = (
            [tensor for tensor, _ in pairs],
            len(places.keys() & {id(each) for each, _ in pairs}),
        )
        run.edges = [(twin.grad_fn, twin.output_nr) for _, twin in pairs]
        if saving_hooks:  # Their unpacking is Python code in backward, and this makes the runtime see some.
            for node in {node for node, _ in run.edges if node}:
                node.register_prehook(lambda _: None)
        run.input_strides = dense_strides(tensors)
        large = worth_deferring(run.kept[: run.result_count], bytes_to_save(call.given, run.input_strides))
        for place in () if self.store.is_sharded else large:
            if call.kind_of_result(place) not in self._read:
                _C.defer(pairs[place][1])
        for tensor, twin in pairs:
            if id(tensor) in run.cached:
                _C.keep_within_budget(twin)
        if is_trial:  # What it has left in a cache must serve the next run.
            run.known = {
                id(tensor): _C.known_value(twin)
                for tensor, twin in pairs
                if _C.is_captured() or id(tensor) not in places
            }
        return [twin for _, twin in pairs]

    def _call_on(self, call: RecordedCall, run: Run, stand_ins: StandIns) -> list[Tensor]:
        """Returns the tensors of the result."""

        def forth(tensor: Tensor) -> Tensor:
            return stand_ins.of.get(id(tensor), self._leaf_for(tensor))

        def back(tensor: Tensor) -> Tensor:
            return stand_ins.originals.get(id(tensor), self._stored_for(tensor))

        flags = [(leaf, leaf.requires_grad) for leaf in self._weights]
        try:
            call.inputs.swap(forth)
            call.state.swap(forth)
            with hiding_hook_closures():
                box = [self._call_module(call)]
        finally:
            call.inputs.swap(back)
            call.state.swap(back)
        run.toggled = [(self._stored[id(leaf)], not was) for leaf, was in flags if leaf.requires_grad != was]
        unfrozen = {stored.key for stored, is_trained in run.toggled if is_trained and call.has_gradients}
        self._trained.notice_unfrozen(unfrozen)
        for key in unfrozen - self.store.trainable:  # In the example's run, which trains nothing.
            self._leaves[key].requires_grad_(False)
        if not call.state.is_current():
            self._state = None
            self._take_back_new_state(back)
            run.changed = call.state.places(call.state.changes(call.state.contents))

        def returned(tensor: Tensor) -> Tensor:
            original = stand_ins.originals.get(id(tensor))
            if original is not None and original.device == tensor.device and not tensor.requires_grad:
                return original
            return tensor.view_as(tensor) if tensor in self._weights else tensor

        Snapshot(box, with_variables=False).swap(returned)
        run.result, run.written = box[0], stand_ins.written()
        results = [leaf for leaf in tree_leaves(box) if isinstance(leaf, Tensor)]
        inside = Snapshot(box, with_variables=False)
        results += inside.tensors
        if caches := caches_among(inside.objects + call.inputs.objects):
            claim_caches(caches, self)
            held = set(map(id, Snapshot(caches, with_variables=False).tensors))
            run.cached = held | {
                id(new) for index, new in run.written.items() if id(call.tensors[index]) in held
            }
        for node in stand_ins.nodes_behind(results):
            stand_ins.refuse_lost_gradient(node, self._weights)
            hide_context(node)
        searched = set(map(id, results))
        for node in stand_ins.nodes_behind([each for each in _C.kept_tensors() if id(each) not in searched]):
            hide_context(node)
        return results

    def _take_back_new_state(self, back: Callable[[Tensor], Tensor]) -> Snapshot:
        """Forward may have put leaves, or views of them, in new places."""
        after = Snapshot(self.root, select=self._settings.select)
        storages = {leaf.untyped_storage()._cdata: leaf for leaf in self._weights} if after.tensors else {}
        after.swap(lambda tensor: self._as_stored_view(back(tensor), storages))
        return after

    def _as_stored_view(self, tensor: Tensor, storages: dict[int, Tensor]) -> Tensor:
        """A view of a weight or a buffer must go on following it."""
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        leaf = storages.get(tensor.untyped_storage()._cdata) if is_plain or _C.lacks_memory(tensor) else None
        if leaf is None or leaf.dtype != tensor.dtype or leaf.storage_offset() != 0:
            return tensor
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        stored = self._stored[id(leaf)]
        whole = stored if tensor.requires_grad else stored.alias(stored, Tensor.detach)
        return whole.alias(tensor, lambda values: values.as_strided(*layout))

    def _finish(self, call: RecordedCall, returned: tuple[Tensor, ...], link: Link) -> Any:
        run, call.run, call.has_returned, call.before_backward = call.run, None, True, None
        assert run is not None
        for index, (tensor, value) in enumerate(zip(run.kept, returned, strict=True)):
            # Under fp16 the runtime widens all that it returns, but for key-value caches.
            _C.give_value(
                tensor, value if index < run.result_count or value.requires_grad else value.to(tensor.dtype)
            )
        if run.changed:
            self.attributes.kept.note(run.kept)
        forward_late_hooks(run.kept, run.edges)
        compute, call.compute_deferred = call.compute_deferred, None
        if compute:
            deferred = (place for place, tensor in enumerate(run.kept) if _C.lacks_memory(tensor))
            DeferredResults(
                self.store,
                compute,
                SavedInputs(call.given, run.input_strides),
                {place: (run.kept[place], call.kind_of_result(place)) for place in deferred},
                self._read,
            )
        toggled = {f"{parameter.key}.requires_grad" for parameter, _ in run.toggled}
        self._write(call, run.written, run.changed | toggled)
        for parameter, requires_grad in run.toggled:
            parameter.requires_grad_(requires_grad)
        if any(tensor.requires_grad for tensor in run.kept[run.result_count :]) or run.changed:
            link.weaken()
            self._forget_history(call)
        self._note_finished(call, run)
        return run.result

    def _note_finished(self, call: RecordedCall, run: Run) -> None:
        """A subclass may learn from it."""

    def _forget_history(self, call: RecordedCall) -> None:
        """The state that a call starts from may hold the last call's results, and so every earlier call."""
        detached = {id(each): each.detach() for each in call.state.tensors if each.grad_fn}
        if detached:
            with call.state.restored(lambda tensor: detached.get(id(tensor), tensor)):
                call.start_from(Snapshot(self.root, select=self._settings.select))
            self._state = None

    def _enter_backward(self, call: RecordedCall) -> None:
        state = call.before_backward = self._snapshot()
        self._in_pass.callback(state.swap, self._stored_for)
        state.swap(self._leaf_for)

    def _undo(self, call: RecordedCall) -> None:
        state, call.before_backward = call.before_backward, None
        if state and call.has_returned:
            state.restore()
        run, call.run = call.run, None
        if run is None:
            return
        call.inputs.restore()
        call.state.restore()
        call.generators.restore()
        for tensor, data in reversed(run.old_data):
            tensor.data = data
        for tensor in filter(_C.lacks_memory, run.kept):
            _C.give_value(tensor, run.known.get(id(tensor)))


def hide_context(node: Any) -> None:
    """What an `autograd.Function` puts on its context is only for backward, so it stays within the budget."""
    if not isinstance(node, BackwardCFunction):
        return

    def untracked(tensor: Tensor) -> Tensor:
        return rewrapped(tensor, untracked) if is_wrapper(tensor) else _C.untracked(tensor, True)

    def hidden(value: Any) -> Any:
        return substitute(value, untracked)

    for name, value in vars(node).items():
        has_tensors = type(value) is list and any(isinstance(item, Tensor) for item in value)
        vars(node)[name] = list(map(hidden, value)) if has_tensors else hidden(value)


@contextlib.contextmanager
def collecting_garbage_at_the_end() -> Iterator[None]:
    """A stand-in in a dead cycle must not seem to be kept. With the collector off, such cycles are young."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()
