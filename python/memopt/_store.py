"""The runtime's model, as an optimized module, its tensors and its optimizers share it."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from memopt import _C
from memopt._deferred import DeferredResults
from memopt._errors import Error
from memopt._gradients import Gradients, gradient_place
from memopt._groups import Optimizers
from memopt._mirrors import Mirrors
from memopt._options import Settings
from memopt._signals import held
from memopt._ties import Ties

if TYPE_CHECKING:
    from memopt._moments import Moment
    from memopt._resumption import Resumption, SavedStates
    from memopt._stored import StoredParameter

READS = frozenset(
    {
        "tensor",
        "state",
        "optimizer_state",
        "updated_names",
        "quantized_names",
        "gradient",
        "gradient_names",
        "gradient_norm",
        "take_written_names",
    }
)
CHANGE_WEIGHTS = frozenset({"update", "load_state", "load_checkpoint", "load_optimizer_state", "unfreeze"})
NARROW_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Store:
    _model: _C.Model

    def __init__(self, settings: Settings) -> None:
        self.device, self.has_masters, self.is_sharded = (
            settings.device,
            settings.has_masters,
            settings.is_sharded,
        )
        self.can_train = not settings.infer
        self.skips_overflows = settings.amp == "fp16"
        self._quantizes = settings.quantizes
        self.notice = settings.notice
        self._expected_types = {settings.amp}  # Narrowing to these needs no notice.
        self.gradients = Gradients(weakref.proxy(self))
        self.deferred: weakref.WeakSet[DeferredResults] = weakref.WeakSet()
        self.holds_results = True  # The budget has had room to compute those.
        self.trainable: set[str] = set()  # The parameters that the runtime can give gradients.
        self.parameters: weakref.WeakValueDictionary[str, StoredParameter] = weakref.WeakValueDictionary()
        self.rebuilds = 0
        self.before_backward: Callable[[], Callable[[], None] | None] = lambda: None
        self.moments_inside: weakref.WeakSet[Moment] = weakref.WeakSet()
        self.owners: dict[str, weakref.ref[torch.optim.Optimizer]] = {}  # The last to step each parameter.
        self.moment_kinds: dict[str, str] = {}  # "Adam" or "SGD", for each parameter that has moments.
        self.unclaimed: set[str] = set()  # Their moments are a checkpoint's, and no optimizer's yet.
        self.resumption: Resumption | None = None
        self.kept_states: SavedStates = {}  # Like the runtime's moments, they outlast their optimizers.
        self.written: set[str] = set()  # The tensors that the model's code is known to write to.
        self.ties = Ties(self, settings)
        self.adamw: Callable[[], Any] = lambda: None  # The last `memopt.AdamW`, if it still exists.
        self.optimizers = Optimizers(self.parameters)
        self.spill = settings.spill
        self.mirrors = Mirrors(self.spill)  # By the tensors' keys, and by `gradient_place`.
        self._turns: dict[int, threading.RLock] = {}
        self._running_in: int | None = None  # The id of the process.
        self._writes: dict[str, Tensor] | None = None
        self._gathered: dict[str, Any] | None = None

    @property
    def model(self) -> _C.Model:
        """Has the model's methods, each of which waits for its turn."""
        return cast(_C.Model, ModelInTurn(self))

    @model.setter
    def model(self, model: _C.Model) -> None:
        self._model = model

    @property
    def turn(self) -> threading.RLock:
        """The runtime takes one thread at a time. A forked child must not wait for its parent's threads."""
        return self._turns.setdefault(os.getpid(), threading.RLock())

    def refuse_inside_pass(self) -> None:
        """For the thread whose turn it is."""
        if self._running_in == os.getpid():
            raise Error(
                "the optimized module cannot be used from inside its own forward or backward pass\n"
                "hint: in a hook or a signal handler, set a flag and act on it after the call"
            )

    @contextlib.contextmanager
    def running(self, *, only_reads: bool = False) -> Iterator[_C.Model]:
        """The model itself, for this thread alone. Python code that it calls back cannot get it again."""
        with self.turn:
            self.refuse_inside_pass()
            with contextlib.nullcontext() if only_reads else self.mirrors.following():
                self._running_in = os.getpid()
                try:
                    self.gradients.flush(self._model)
                    yield self._model
                finally:
                    self._running_in = None
                    if not only_reads:
                        self.gradients.forget_names()

    @contextlib.contextmanager
    def calling(self) -> Iterator[_C.Model]:
        """`running`, for a forward pass."""
        with self.turn, self.ties.around_call(), self.running() as model:
            yield model

    def call(self, batch: _C.Batch, around_backward: Callable[[], Any] = contextlib.nullcontext) -> Any:
        """`around_backward` makes a context manager, in which this call's backward pass will run.

        Returns the result and, if some of it is deferred, a function that computes that.
        """
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise Error("an optimized module cannot be traced or exported\nhint: use its static_module()")
        with self.calling() as model:
            return model.call(batch, functools.partial(run_backward, weakref.ref(self), around_backward))

    def make_trainable(self, keys: list[str]) -> None:
        """This plans the model anew, so all that have been unfrozen come along."""
        if not self.trainable.issuperset(keys):
            unfrozen = {key for key, parameter in self.parameters.items() if parameter.requires_grad}
            new = unfrozen.union(keys) - self.trainable
            self.model.unfreeze(sorted(new))
            self.trainable |= new
            self.rebuilds += 1

    def read(self, key: str) -> Tensor:
        """A host copy, which is the caller's."""
        if self._writes and key in self._writes:
            return self.model.tensor(key, None).copy_(self._writes[key])
        return self.model.tensor(key, None)

    def write_changes(self, key: str, values: Tensor) -> None:
        """Elements that stay as they were keep the precision of their master."""
        master = self.read_master(key, values.dtype)
        self.write(key, values if master is None else keeping_precision(master, values))

    def read_master(self, key: str, dtype: torch.dtype) -> Tensor | None:
        """The tensor in fp32, if it is kept more precisely than its type says."""
        is_narrow = dtype in NARROW_TYPES and self.has_masters
        return self.model.tensor(key, torch.float32) if is_narrow else None

    def write(self, key: str, value: Tensor) -> None:
        if self._writes is not None:
            self._writes[key] = value.detach()
        elif self._quantizes and key in self._model.quantized_names():
            raise Error(
                f"{key} is quantized, so rounding would undo a small change to it, such as a merged adapter\n"
                "hint: merge or edit the model's static_module(), or give new values with load_state_dict"
            )
        else:
            self.model.load_state([(key, value.detach())])

    def note_narrowing(self, key: str, dtype: torch.dtype) -> None:
        if (name := NARROW_TYPES[dtype]) not in self._expected_types:
            self._expected_types.add(name)
            self.notice(
                f"{key} takes the {name} values that it is given, but stays in fp32\n"
                f"hint: pass amp='{name}' to optimize, to compute in that type"
            )

    @contextlib.contextmanager
    def writing_at_once(self, before: Callable[[Collection[str]], None]) -> Iterator[None]:
        """The writes inside happen at the end, and only if nothing fails. `before` then gets their keys."""
        self.mirrors.write_back()
        self.ties.pull_all()
        self._writes = {}
        try:
            yield
        finally:
            writes, self._writes = self._writes, None
        before(writes)
        self.model.load_state(list(writes.items()))

    def weights(self, only_rank0: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        if self._gathered and "weights" in self._gathered and dtype is None:
            return dict(self._gathered["weights"])
        return dict(self.model.state(only_rank0, dtype))

    def moments(self) -> dict[str, Tensor]:
        if self._gathered and "moments" in self._gathered:
            return dict(self._gathered["moments"])
        return dict(self.model.optimizer_state())

    def updated_keys(self) -> set[str]:
        """The parameters that the runtime has a step count for."""
        return set(self.model.updated_names())

    def owner_of(self, key: str) -> torch.optim.Optimizer | None:
        return self.owners.get(key, lambda: None)()

    @property
    def is_writing_at_once(self) -> bool:
        return self._writes is not None

    @property
    def is_gathered(self) -> bool:
        return self._gathered is not None

    @contextlib.contextmanager
    def gathered(self, what: str) -> Iterator[None]:
        """All ranks enter this. Inside, one of them alone can ask for the "weights" or the "moments"."""
        self._gathered = {what: self.weights(False, None) if what == "weights" else self.moments()}
        try:
            yield
        finally:
            self._gathered = None


def keeping_precision(master: Tensor, values: Tensor) -> Tensor:
    return master.where(master.to(values.dtype) == values, values)


class ModelInTurn:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    @held
    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        store = self._store
        for results in list(store.deferred) if method in CHANGE_WEIGHTS else ():
            results.compute_if_possible()
        with store.turn, store.ties.around_method(method, args) if store.ties else contextlib.nullcontext():
            if method == "tensor":
                store.mirrors.write_back(args[0])
            elif method == "gradient":
                store.mirrors.write_back(gradient_place(args[0]))
            elif method in ("state", "gradient_norm"):
                store.mirrors.write_back()
            with store.running(only_reads=method in READS) as model:
                return getattr(model, method)(*args, **kwargs)


@held
def run_backward(owner: weakref.ref[Store], around: Callable[[], Any], backward: Callable[[], None]) -> None:
    """A result must not keep the model alive. Without a model, `backward` raises."""
    if store := owner():
        store.optimizers.note_backward()
        if prepare := store.before_backward():
            prepare()
    with store.running() if store else contextlib.nullcontext(), around():
        backward()
