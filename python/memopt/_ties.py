"""After `a.data = b.data`, two parameters share their values. The runtime has both, so a change is copied."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from memopt._errors import Error

if TYPE_CHECKING:
    from memopt._stored import StoredTensor


class Tie:
    """It belongs to the data of the parameter that was assigned to, and ends when either gets other data."""

    def __init__(self, parameter: "StoredTensor", source: "StoredTensor") -> None:
        self._parameter, self._source = weakref.ref(parameter), source
        self._data = weakref.ref(parameter.shared)
        self.is_copying = False
        parameter.store.ties.add(self)
        source.store.ties.add(self)

    def sides(self) -> list["StoredTensor"]:
        parameter = self._parameter()
        if parameter is None or parameter.shared is not self._data() or not self._source.is_in_store:
            return []
        return [parameter, self._source]


@contextlib.contextmanager
def keeping(store: object, ties: Iterable[Tie], changes: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Inside, these tensors of `store` get these whole values, or for None an update."""

    def new_values(side: "StoredTensor") -> Tensor | None:
        return None if (whole := changes[side.key]) is None else side.view_in(whole.to("cpu", side.dtype))

    def is_changed(side: "StoredTensor") -> bool:
        if side.store is not store or side.key not in changes:
            return False
        return (values := new_values(side)) is None or not values.equal(side.view_in(side.read_whole()))

    copies = []
    for tie in ties:
        sides = [] if tie.is_copying else tie.sides()
        changed = list(filter(is_changed, sides))
        if len(changed) == 1:
            copies.append((tie, changed[0], sides[changed[0] is sides[0]]))
        elif changed:
            first, second = map(new_values, changed)
            if first is None or second is None or not first.equal(second):
                raise Error(
                    f"{sides[0].key} and {sides[1].key} share their `data`, and cannot both be changed\n"
                    "hint: to tie them, assign the parameter itself; to copy values, use copy_()"
                )
    yield
    for tie, changed_side, other in copies:
        tie.is_copying = True
        try:
            with torch.no_grad():
                other.copy_(changed_side)
        finally:
            tie.is_copying = False
