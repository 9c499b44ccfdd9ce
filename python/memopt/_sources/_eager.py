"""An eager module as the runtime's callable.

`_recorded` runs it in every call, and `_static` only to capture it.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from memopt import _C
from memopt._composite import is_wrapper, rewrapped
from memopt._deferred import DeferredTensor, compute_deferred
from memopt._errors import Error, RestartError
from memopt._options import Arguments
from memopt._signals import held, interruptibly
from memopt._sources import _bitsandbytes
from memopt._sources._attributes import ChangedAttributes, derived_places
from memopt._sources._call import Call, Target
from memopt._sources._copy import copy_module
from memopt._sources._generators import Seed, refuse_in_capture
from memopt._sources._model_tensors import HAS_HOOK, ModelTensors
from memopt._sources._patches import guarding_gradients, patched, patched_in_both_passes
from memopt._sources._pointers import RAW_POINTER, REFUSAL, Pointers
from memopt._sources._snapshot import Snapshot
from memopt._sources._source import GONE, Entry, Made, Source
from memopt._stored import StoredGradient, StoredTensor


class EagerSource(Source):
    runs_in_every_call: ClassVar[bool]

    def build(self, module: nn.Module, class_for: Callable[[nn.Module], type]) -> Any:
        self._tensors = tensors = ModelTensors(module, self.store)
        self._leaves, self._stored = tensors.leaves, tensors.stored
        self._weights = set(self._leaves.values())
        self._plain_class = type(module)
        root = copy_module(module, tensors.take_replacements(), class_for(module), shares_attributes=True)
        # The attributes that a checkpoint need not hold.
        self._scratch = tuple(f"{place}." for place in _bitsandbytes.prepare(root) | derived_places(root))
        self.saves_from_copies = _bitsandbytes.is_repacked(root)
        self._attach(root)
        self.attributes = ChangedAttributes(root, self._settings.notice, self.store.written)
        self._views: dict[
            int, tuple[Tensor, Tensor]
        ] = {}  # Of leaves in this pass, each with what it stands for.
        self._open: weakref.WeakKeyDictionary[Link, Call] = weakref.WeakKeyDictionary()
        self._has_planned = False
        self._graded: set[str] = set()  # The parameters that had a gradient when the call began.
        self._current: Any = None  # The call whose forward or backward pass the runtime is in.
        self._raised: BaseException | None = None
        self._pointers = Pointers()
        self._threads_in_pass: dict[int, bool] = {}  # At most one, with whether its call is direct.
        self._is_direct = False
        self._in_pass = contextlib.ExitStack()
        for path, part in root.named_modules():
            has_tensors = any(True for _ in itertools.chain(part.parameters(), part.buffers()))
            if path and has_tensors and not isinstance(part, torch.jit.ScriptModule):
                part._compiled_call_impl = entry_of(part, path, weakly(self.call), self._threads_in_pass)
        return root

    @abstractmethod
    def _prepare(self, target: Target, arguments: Arguments) -> Any:
        """The `Call`."""

    @abstractmethod
    def _run(self, call: Any, tensors: list[Tensor]) -> tuple[list[Tensor], object]:
        """Calls the module under the runtime, on these stand-ins for the call's tensors."""

    @abstractmethod
    def _finish(self, call: Any, returned: Any, link: "Link") -> Any:
        """The module's result, from the runtime's."""

    @abstractmethod
    def _enter_backward(self, call: Any) -> None:
        """Readies the module for Python code in a backward pass that runs apart from `_run`."""

    @abstractmethod
    def _undo(self, call: Any) -> None:
        """The pass that has run for `call` is not to count."""

    @abstractmethod
    def _set_up_again(self, target: Target, arguments: Arguments) -> None:
        """Before a call, makes what a checkpoint could not hold."""

    def start(self, entry: Entry[Made], example: Arguments | None) -> Made:
        hooks = (
            weakly(self.attributes.save),
            weakly(self.attributes.read),
            weakly(self._leave),
            weakly(self._enter),
        )
        source = _C.Callable(
            weakly(self._forward),
            self._tensors.parameters,
            self._tensors.buffers,
            *hooks,
            self.runs_in_every_call,
        )
        if example is None:
            return entry(source, None, self._settings.native)
        root = self.root
        call = self._prepare(Target(root, "__call__", root.__call__, self._settings.select), example)
        with self._serving(call):
            made = entry(source, call.batch(), self._settings.native)
        self._undo(call)
        self._has_planned = True
        return made

    def release_weights(self) -> None:
        for leaf in self._leaves.values():
            _C.release_value(leaf)

    def _leaf_for(self, tensor: Tensor) -> Tensor:
        if (
            not isinstance(tensor, StoredTensor)
            or tensor.store is not self.store
            or type(tensor) is StoredGradient
            or not tensor.is_in_store
        ):
            return tensor
        leaf = tensor.view_in(self._leaves[tensor.key])
        if tensor.views:
            self._views[id(leaf)] = leaf, tensor
        return leaf

    def _stored_for(self, tensor: Tensor) -> Tensor:
        return (
            self._views.pop(id(tensor))[1]
            if id(tensor) in self._views
            else self._stored.get(id(tensor), tensor)
        )

    def _enter(self, is_backward: bool) -> None:
        self._pointers.start_pass()
        self._threads_in_pass[threading.get_ident()] = self._is_direct
        self._in_pass.enter_context(self._patched_torch())
        self._in_pass.enter_context(self._tensors.sharing_attributes())
        graded = self.store.trainable if is_backward else self._graded
        self._in_pass.enter_context(guarding_gradients(functools.partial(self._refuse_gradient, graded)))
        if is_backward:
            self._enter_backward(self._current)

    def _patched_torch(self) -> contextlib.AbstractContextManager[None]:
        return patched_in_both_passes(self._pointers, self._seed)

    def _refuse_gradient(self, graded: set[str], tensor: Tensor, is_given: bool) -> None:
        """A leaf's own `grad` is None, whatever the store holds for its parameter."""
        stored = self._stored.get(id(tensor))
        if stored is not None and (is_given or stored.key in graded):
            raise Error(
                f"the gradient of {stored.key} cannot be used inside the model's forward or backward pass\n"
                "hint: read or change it between calls"
            )

    def _leave(self, raised_in_backward: BaseException | None) -> None:
        self._raised = self._raised or raised_in_backward
        try:
            self._in_pass.close()
        finally:
            self._threads_in_pass.clear()
            self._views = {}

    def call(
        self, module: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if threading.get_ident() in self._threads_in_pass:
            return method(*args, **kwargs)
        if any(isinstance(each, Tensor) and _C.lacks_memory(each) for each in args):
            raise Error("the model calls a part of itself on another thread\nhint: call it directly")
        while True:
            with contextlib.suppress(RestartError):
                return self._call_in_turn(module, name, method, (args, kwargs))

    @held
    def _call_in_turn(
        self, module: nn.Module, name: str, method: Callable[..., Any], arguments: Arguments
    ) -> Any:
        with self.store.turn:
            if torch.is_grad_enabled() and self._trained.choose():
                self._has_planned = False
            select = self._settings.select if self._selects and module is self.root else None
            arguments = (
                tree_map_only(StoredTensor, Tensor.clone, arguments) if has_stored(arguments) else arguments
            )
            target = Target(module, name, method, select)
            if self.attributes.set_ups:
                self._set_up_again(target, arguments)
            return self._call_target(target, arguments)

    def _call_target(self, target: Target, arguments: Arguments) -> Any:
        call = self._prepare(target, arguments)
        if DeferredTensor in map(type, call.tensors):  # Otherwise spare the seconds of importing Dynamo.
            compute_deferred(call.tensors)
        self._graded = set(self.store.gradients.names)
        link = Link(self, call)
        with self._serving(call):
            returned, call.compute_deferred = self.store.call(call.batch(), link.around_backward)
        self._has_planned = True
        return self._finish(call, returned, link)

    @contextlib.contextmanager
    def _serving(self, call: Call) -> Iterator[None]:
        outer, self._current = self._current, call
        self._seed = Seed.of(self.store.device)
        try:
            with self._raising_own_errors():
                yield
        except BaseException:
            self._undo(call)
            raise
        finally:
            self._current = outer

    @contextlib.contextmanager
    def _raising_own_errors(self) -> Iterator[None]:
        """An exception in forward crosses the runtime as text. The caller gets the original."""
        try:
            yield
        except Error as error:
            raised = self._raised
            if self._pointers.caused(error, raised):
                raise Error(REFUSAL) from raised or error
            if isinstance(raised, NotImplementedError):
                self._refuse_parameter_without_values(raised)
            is_runtimes = type(raised) is RuntimeError and any(
                mark in str(raised) for mark in ("\nhint: ", RAW_POINTER)
            )
            if raised is None or is_runtimes:
                raise
            raise raised from raised.__cause__
        finally:
            raised = self._raised = None  # Its traceback leads here.

    def _refuse_parameter_without_values(self, cause: BaseException) -> None:
        """Libraries add an adapter on the meta device, and then fail to fill it."""
        for name, parameter in self.root.named_parameters():
            if not isinstance(parameter, StoredTensor) and parameter.is_meta:
                raise Error(
                    f"{name} was added after optimize, and has no values\n"
                    "hint: add adapters and load their weights before you optimize the module"
                ) from cause

    def _forward(self, _number: int, tensors: list[Tensor]) -> tuple[list[Tensor], object]:
        self._raised = None
        try:
            return self._run(self._current, tensors)
        except BaseException as error:
            self._raised = error
            raise

    def _write(self, call: Call, written: dict[int, Tensor], changed: set[str]) -> None:
        """Ends a call that has changed those attributes, and has written to those of its tensors."""
        first = len(call.inputs.tensors)
        places = changed | {call.state.paths[id(call.tensors[index])] for index in written if index >= first}
        self._note_changed(call.state, places)
        call.write(written)

    def _note_changed(self, before: Snapshot, changed: set[str]) -> None:
        """An attribute's first change is announced with the module as it was before the call."""
        places = {place for place in changed if not f"{place}.".startswith(self._scratch)}
        if places and self.attributes.note_call(places):
            with before.restored(lambda tensor: tensor):
                self.attributes.will_change(places)

    def _call_module(self, call: Call) -> Any:
        args, kwargs = call.arguments
        module, _, method, select = call.target
        if any(each is self._seed.generator for each in call.state.generators + call.inputs.generators):
            refuse_in_capture()
        with patched(call.state.paths):
            result = interruptibly(lambda: method(*args, **kwargs))
            if select:
                result = interruptibly(lambda: select(result))
        self._pointers.refuse_lost_writes()
        for name, leaf in self._leaves.items():
            if hooks := leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
                hooks.clear()
                raise Error(f"{name} {HAS_HOOK}")
        return call.without_caches(result) if torch.is_grad_enabled() and module.training else result

    def restore_attributes(self) -> None:
        self.attributes.restore()

    def weights(self, only_rank0: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        return self._tensors.on_host(only_rank0, dtype)

    @contextlib.contextmanager
    def holding(self, values: dict[str, Tensor]) -> Iterator[None]:
        wrappers: dict[int, Tensor] = {}

        def replace(tensor: Tensor) -> Tensor:
            if is_wrapper(tensor):
                if id(tensor) not in wrappers:
                    wrappers[id(tensor)] = rewrapped(tensor, replace)
                return wrappers[id(tensor)]
            if isinstance(tensor, StoredTensor) and tensor.is_in_store:
                return tensor.view_in(values[tensor.key])
            return tensor.detach().to("cpu", copy=True)

        with Snapshot(self.root, with_variables=False).restored(replace):
            self._tensors.give_attributes(values)
            yield

    def static_module(self, only_rank0: bool, dtype: torch.dtype | None) -> nn.Module:
        values = self.weights(only_rank0, dtype)
        with self.holding(values):
            module = copy_module(
                self.root,
                {id(value): value for value in values.values()},
                self._plain_class,
                shares_attributes=False,
            )
        for part in module.modules():
            vars(part).pop("_compiled_call_impl", None)
        vars(module).pop("_is_accelerate_prepared", None)
        return module


class Link:
    """From a call's autograd node to what its backward pass needs: the call, and through it the module."""

    def __init__(self, source: EagerSource, call: Call) -> None:
        self._source = weakref.ref(source)
        self._needed: tuple[nn.Module, Call] | None = source.root, call

    def weaken(self) -> None:
        """For a module that keeps one of the results. The collector cannot see a cycle through autograd."""
        if self._needed and (source := self._source()):
            source._open[self], self._needed = self._needed[1], None

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        source = self._source()
        call = self._needed[1] if self._needed else source and source._open.get(self)
        with source._serving(call) if source and call else contextlib.nullcontext():
            yield
        self._needed = None
        if source:
            source._open.pop(self, None)


def entry_of(
    module: nn.Module, path: str, call: Callable[..., Any], in_pass: dict[int, bool]
) -> Callable[..., Any]:
    """Where `nn.Module.__call__` of a submodule leads."""
    reference = weakref.ref(module)

    def enter(*args: Any, **kwargs: Any) -> Any:
        part: Any = reference()
        if threading.get_ident() not in in_pass:
            return call(part, path, part._call_impl, args, kwargs)
        return part._call_impl(*args, **kwargs)

    if type(module)._call_impl is not nn.Module._call_impl:
        return enter
    hooks = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    shortcut: Callable[..., Any] = _C.shortcut_to(reference, enter, in_pass, *hooks)
    return shortcut


def has_stored(arguments: Arguments) -> bool:
    return any(isinstance(each, StoredTensor) for each in tree_leaves(arguments))


def weakly(method: Callable[..., Made]) -> Callable[..., Made]:
    """The garbage collector cannot see a cycle that passes through the runtime."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> Made:
        if (alive := reference()) is None:
            raise Error(GONE)
        return alive(*args, **kwargs)

    return call
