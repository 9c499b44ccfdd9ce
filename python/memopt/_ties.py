"""After `weight.data = other`, the two share their values, although the runtime keeps its own.

The stored tensor is then tied to plain memory: that of `other`, or a host copy if `other` is stored too. A
write to that memory passes through no operator, so it is found by comparing the memory with its last values.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from memopt._errors import Error
from memopt._mirrors import have_same_bits
from memopt._options import Settings

if TYPE_CHECKING:
    from memopt._store import Store

HINT = "hint: to tie them, assign the tensor itself; to copy values, use copy_()"


class Tie:
    def __init__(self, memory: Tensor, values: Tensor) -> None:
        self.memory, self.storage = memory.data, memory.untyped_storage()
        self.values = values  # What both sides last had.
        self.overlaps: set[str] = set()  # The keys of the model's other tensors in that memory.
        self.start = int(memory.storage_offset()) * memory.itemsize
        last = sum((size - 1) * stride for size, stride in zip(memory.shape, memory.stride(), strict=True))
        self.end = self.start + (last + 1) * memory.itemsize

    def shares_bytes_with(self, other: "Tie") -> bool:
        if self.storage is not other.storage or self.end <= other.start or other.end <= self.start:
            return False
        start = min(self.start, other.start)  # They may still interleave, as blocks of columns do.
        marks = torch.zeros(max(self.end, other.end) - start, dtype=torch.bool, device="cpu")
        self._bytes_in(marks, start).fill_(True)
        return bool(other._bytes_in(marks, start).any())

    def _bytes_in(self, marks: Tensor, start: int) -> Tensor:
        size = self.memory.itemsize
        strides = [stride * size for stride in self.memory.stride()]
        return marks.as_strided((*self.memory.shape, size), (*strides, 1), self.start - start)


class Ties:
    """Those of one model, by their keys. One ends when nothing else refers to its memory."""

    def __init__(self, store: "Store", settings: Settings) -> None:
        self._store: Store = weakref.proxy(store)  # A cycle would keep the budget taken.
        self._settings = settings
        self._ties: dict[str, Tie] = {}
        self._replaced: dict[
            str, StorageWeakRef
        ] = {}  # What each had before the model itself set its `data`.
        self._last_assigned: list[str] = []
        self._is_busy = False  # The reads and writes are its own.
        self._has_given_notice = False

    def __bool__(self) -> bool:
        return bool(self._ties)

    def add(self, key: str, memory: Tensor) -> None:
        """The stored tensor has the values that are in `memory`."""
        self._ties[key] = tie = Tie(memory, self._store.spill.keep(memory.detach().to("cpu", copy=True)))
        for name, other in self._ties.items():
            if other is not tie and tie.shares_bytes_with(other):
                tie.overlaps.add(name)
                other.overlaps.add(key)

    def memory_of(self, key: str) -> Tensor:
        """Makes some if the tensor has none."""
        if key not in self._ties:
            self.add(key, self._store.spill.keep(self._store.read(key)))
        else:
            self.pull([key])
            self._push([key])
        return self._ties[key].memory

    def release(self, key: str) -> Tensor | None:
        """The memory keeps the present values, and has no more to do with the stored tensor."""
        if key not in self._ties:
            return None
        memory = self.memory_of(key)
        self._remove(key)
        return memory

    def _remove(self, key: str) -> None:
        for name in self._ties.pop(key).overlaps:
            self._ties[name].overlaps.remove(key)

    def note_assignment(self, key: str) -> None:
        """A loop that gives each weight new data still holds the last one's when it assigns the next."""
        self._last_assigned = [*self._last_assigned[-1:], key]
        self._drop_unused(self._last_assigned)

    def note_assignment_in_pass(self, key: str, old: Tensor, new: Tensor) -> None:
        first = self._replaced.setdefault(key, StorageWeakRef(old.untyped_storage()))
        if first == StorageWeakRef(new.untyped_storage()):
            del self._replaced[key]

    def _drop_unused(self, keys: Iterable[str]) -> None:
        """All ranks call this. They must keep the same ties, since reading a tensor takes all of them."""
        holders = Counter(id(tie.storage) for tie in self._ties.values())
        used = {  # The storage's Python object is one user, and each tie's tensor another.
            key: bool(tie.overlaps)
            or torch._C._storage_Use_Count(tie.storage._cdata) > 1 + holders[id(tie.storage)]
            for key in keys
            if (tie := self._ties.get(key))
        }
        by_rank: list[Any] = [used]
        if (group := self._settings.process_group) is not None:
            by_rank *= group.size()
            with self._settings.on_device():
                torch.distributed.all_gather_object(by_rank, used, group)
        for key in used:
            if not (all(key in own for own in by_rank) and any(own[key] for own in by_rank)):
                self.pull([key])
                self._remove(key)

    def refuse_training_both(self, keys: Collection[str]) -> None:
        for key, tie in self._ties.items():
            if key in keys and (other := min(tie.overlaps.intersection(keys), default=None)):
                raise Error(f"{key} and {other} share their `data`, and cannot both be trained\n{HINT}")

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        """For a forward pass, which may write to any tensor."""
        if not self._settings.static:
            self._replaced.clear()
        if self._ties:
            self._drop_unused(self._ties)
        self.pull_all()
        if self._ties and not self._has_given_notice:
            self._has_given_notice = True
            self._settings.notice(
                f"{next(iter(self._ties))} shares its `data` with another tensor, which slows "
                "each step\nhint: if it only needs the values, use copy_() instead of assigning"
            )
        yield
        for key in self._replaced.keys() & self._ties.keys():
            self._remove(key)
        for key in self._push(self._written_by_model()):
            if other := min(self._ties[key].overlaps, default=None):
                raise Error(f"{key} and {other} share their `data`, and forward writes to it\n{HINT}")

    def _written_by_model(self) -> list[str]:
        return self._take_written() if self._ties else []

    def _take_written(self) -> list[str]:
        names = self._store.model.take_written_names()
        self._store.written.update(names)
        return names

    def complete_written(self) -> None:
        """Updates the store's `written`. The runtime names each write only once, so ties come first."""
        if not self._ties:
            self._take_written()

    @contextlib.contextmanager
    def around_method(self, method: str, args: Any) -> Iterator[None]:
        """For a method of the runtime's model."""
        written: list[str] = []
        if method == "tensor":
            self.pull(args[:1])
        elif method == "load_state":
            written = [key for key, _ in args[0]]
        elif method == "load_checkpoint":
            written = list(self._ties)
        elif method == "update":
            self.refuse_training_both(self._store.gradients.names.intersection(args[0]))
        if method in ("update", "state", "static_module", "save_checkpoint"):
            self.pull_all()
        self.pull(written)  # The load may be refused, or leave parts of shared memory alone.
        yield
        self._push(written, last_wins=True)
        if method == "update":  # Backward may have written too.
            self._push([*args[0], *self._written_by_model()])

    def pull_all(self) -> None:
        if self._ties:
            self._store.mirrors.write_back()
            self.pull(self._ties)

    def pull(self, keys: Iterable[str]) -> None:
        """Stores what has been written to their memory."""
        if self._store.mirrors.is_busy:  # A mirror would take the new values for a write of its own.
            return
        with self._working_on(keys) as ties:
            for key, tie in ties:
                if not have_same_bits(tie.memory.cpu().resolve_conj(), tie.values):
                    self._store.write_changes(key, tie.memory.to("cpu", copy=True))
                    overwrite(tie.values, tie.memory)

    def _push(self, keys: Iterable[str], *, last_wins: bool = False) -> list[str]:
        """Writes changed values to their memory, and returns their keys.

        With `last_wins`, unchanged values also overwrite those of earlier keys that they overlap.
        """
        pushed = []
        with self._working_on(keys) as ties:
            for key, tie in ties:
                stored = self._store.read(key)
                if not have_same_bits(stored, tie.values) or (last_wins and tie.overlaps):
                    overwrite(tie.memory, stored)
                    overwrite(tie.values, stored)
                    pushed.append(key)
        return pushed

    @contextlib.contextmanager
    def _working_on(self, keys: Iterable[str]) -> Iterator[list[tuple[str, Tie]]]:
        ties = [] if self._is_busy else [(key, self._ties[key]) for key in keys if key in self._ties]
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield ties
        finally:
            self._is_busy = was_busy


def can_be_tied(memory: Tensor) -> bool:
    """Nothing can be written to an expanded tensor."""
    repeats = any(size > 1 and not stride for size, stride in zip(memory.shape, memory.stride(), strict=True))
    return type(memory) in (Tensor, torch.nn.Parameter) and memory.numel() > 0 and not repeats


@torch.inference_mode()
def overwrite(target: Tensor, values: Tensor) -> None:
    """Only in this mode can a tensor be written to whichever mode it was made in."""
    target.copy_(values)
