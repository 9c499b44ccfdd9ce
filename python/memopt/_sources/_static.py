"""A module whose calls follow from its arguments and training modes, so it only runs to be captured."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from memopt import _C
from memopt._errors import Error
from memopt._options import Arguments, Settings
from memopt._sources._call import Call, StandIns, Target, caches_among
from memopt._sources._eager import EagerSource, Link
from memopt._sources._generators import GeneratorStates
from memopt._sources._outcome import Outcome
from memopt._sources._snapshot import Snapshot

MOST_SIGNATURES = 64  # More than the runtime keeps plans.


class StaticCall(Call):
    left: dict[int, list[Any]] | None = None  # What a paged forward has changed in the module.


def refuse_cache(call: Call) -> None:
    """What forward adds to a key-value cache would be dropped, and the next token would be wrong."""
    if caches_among(call.inputs.objects):
        raise Error(
            "with static=True, a call cannot fill the key-value cache that it is given, as generate needs\n"
            "hint: pass use_cache=False, or leave out static=True"
        )


class StaticSource(EagerSource):
    runs_in_every_call = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._states: dict[Hashable, Snapshot] = {}  # By the training modes.
        self._numbers: OrderedDict[Hashable, int] = OrderedDict()
        self._count = 0
        self._parts: list[nn.Module] | None = None

    def note_new_structure(self) -> None:
        self._states.clear()
        self._numbers.clear()
        self._parts = None

    def _prepare(self, target: Target, arguments: Arguments) -> StaticCall:
        root = self.root
        if self._parts is None:
            self._parts = list(root.modules())[1:]
        modes = root.training, *(part.training for part in self._parts)
        if modes not in self._states:
            self._states[modes] = Snapshot(root, with_variables=False)
        call = StaticCall(target, self._states[modes], arguments, self.store.device)
        refuse_cache(call)
        signature = modes, call.inputs.signature, target.name, target.select is None
        call.number = self._numbers[signature] = self._numbers.pop(signature, self._count)
        self._count += call.number == self._count
        if len(self._numbers) > MOST_SIGNATURES:
            self._numbers.popitem(last=False)
        return call

    def _run(self, call: StaticCall, tensors: list[Tensor]) -> tuple[list[Tensor], Outcome]:
        stand_ins = StandIns(call, tensors)

        def replace(tensor: Tensor) -> Tensor:
            return stand_ins.of.get(id(tensor), self._leaf_for(tensor))

        # A backward pass that is captured with this one must find the module as forward leaves it.
        self._in_pass.enter_context(call.inputs.restored(replace))
        self._in_pass.enter_context(call.state.restored(replace))
        self._in_pass.callback(GeneratorStates(call.state.generators + call.inputs.generators).restore)
        result = self._call_module(call)
        if not _C.is_captured():
            call.left = call.state.changes(call.state.contents)
        outcome = Outcome((result, stand_ins.written()), self._known_to(call))
        outputs = outcome.take_tensors()
        for node in stand_ins.nodes_behind(outputs):
            stand_ins.refuse_lost_gradient(node, self._weights)
        return outputs, outcome

    @staticmethod
    def _known_to(call: Call) -> list[object]:
        return call.inputs.objects + call.state.objects

    def _finish(self, call: Call, returned: tuple[list[Tensor], Outcome], link: Link) -> Any:
        outputs, outcome = returned
        result, written = outcome.rebuild(outputs, self._known_to(call))
        self._write(call, written, set())
        self._trained.watch(outputs)
        return result

    def _enter_backward(self, call: StaticCall) -> None:
        self._in_pass.enter_context(call.state.restored(self._leaf_for))
        call.state.write(call.left or {})

    def _undo(self, call: Call) -> None:
        """Each run has undone itself."""

    def _set_up_again(self, target: Target, arguments: Arguments) -> None:
        """Each run sets up what it needs."""
