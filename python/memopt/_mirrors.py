"""Host copies of stored tensors, for code that needs their memory: NumPy, DLPack, storages and addresses.

A write to such memory passes through no operator. So a mirror is compared with the stored values before the
runtime next uses those, and follows them afterwards for as long as anything refers to its memory.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from memopt._errors import Error
from memopt._host_memory import CopySpill


class Original(NamedTuple):
    """The stored values that a mirror shows."""

    name: str
    read: Callable[[], Tensor | None]  # None once they no longer exist.
    write: Callable[[Tensor], None]


class Mirrors:
    """Those that do not fit lie in files, so that a model larger than the host can be saved."""

    def __init__(self, spill: CopySpill) -> None:
        self._spill = spill
        self._values: dict[Hashable, Tensor] = {}
        self._originals: dict[Hashable, Original] = {}
        self.is_busy = False  # The reads and writes are its own.

    @property
    def places(self) -> list[Hashable]:
        return list(self._values)

    def get(self, place: Hashable, original: Original) -> Tensor:
        """It stays the same one until the model is next used, and after that while its memory is in use."""
        if place not in self._values:
            if (values := original.read()) is None:
                raise Error(f"{original.name} has been used up by an update\nhint: read it before the step")
            self._values[place], self._originals[place] = self._spill.keep(values), original
        return self._values[place]

    def release(self, place: Hashable) -> Tensor | None:
        """The mirror keeps its present values, and has no more to do with the stored ones."""
        self._originals.pop(place, None)
        return self._values.pop(place, None)

    def write_back(self, place: Hashable | None = None) -> None:
        """Stores what has been written to the mirror of `place`, or to any."""
        with self._working_on(place) as places:
            # Stored tensors may overlap, so all are compared before any is written.
            for each in list(filter(self._is_changed, places)):
                self._originals[each].write(self._values[each])

    def _is_changed(self, place: Hashable) -> bool:
        original, values = self._originals[place], self._values[place]
        if values.untyped_storage().nbytes() < values.nbytes:
            self.release(place)
            raise Error(
                f"the storage of {original.name} has been resized, but its values are inside mem-opt\n"
                "hint: leave the storage as it is, since mem-opt moves tensors off the device itself"
            )
        return (stored := original.read()) is not None and not have_same_bits(values, stored)

    def refresh(self, place: Hashable | None = None) -> None:
        """The stored values may have changed. A mirror whose memory nothing refers to is dropped."""
        self._drop_unused(place)
        with self._working_on(place) as places:
            for each in places:
                if (stored := self._originals[each].read()) is None:
                    self.release(each)
                else:
                    self._values[each].copy_(stored)

    def _drop_unused(self, place: Hashable | None) -> None:
        with self._working_on(place) as places:
            for each in places:
                if (values := if_used_elsewhere(self._values, each)) is None:
                    self.release(each)
                else:
                    self._values[each] = values

    @contextlib.contextmanager
    def following(self, place: Hashable | None = None) -> Iterator[None]:
        """For a change to the stored values of `place`, or to any."""
        self.write_back(place)
        self._drop_unused(place)  # The runtime may need their room.
        try:
            yield
        finally:
            self.refresh(place)

    @contextlib.contextmanager
    def _working_on(self, place: Hashable | None) -> Iterator[list[Hashable]]:
        if self.is_busy or not self._values:
            yield []
            return
        self.is_busy = True
        try:
            with torch.no_grad():
                yield list(self._values) if place is None else [place] * (place in self._values)
        finally:
            self.is_busy = False


def if_used_elsewhere(tensors: dict[Hashable, Tensor], place: Hashable) -> Tensor | None:
    """Takes the tensor out of `tensors`. Returns one like it if something else keeps its memory alive."""
    tensor = tensors.pop(place)
    dtype, layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
    reference = StorageWeakRef(tensor.untyped_storage())
    del tensor
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    with torch.inference_mode(False):
        return None if storage is None else torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike equality, this holds for a NaN and tells the two zeros apart."""
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return torch.equal(first.view(integer), second.view(integer))
