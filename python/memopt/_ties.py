"""After `a.data = b.data`, two parameters share their values. The runtime has both, so a change is copied."""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from memopt._errors import Error

if TYPE_CHECKING:
    from memopt._stored import StoredTensor


class Side:
    """A view of a parameter, which keeps neither it nor its model alive."""

    def __init__(self, view: "StoredTensor") -> None:
        self._parameter, self._data = weakref.ref(view.store.parameters[view.key]), weakref.ref(view.shared)
        self._views = view.views
        self._layout = view.view_in(torch.empty_like(view.store.parameters[view.key], device="meta"))

    def tensor(self) -> "StoredTensor | None":
        """None once the parameter is gone or has other data."""
        parameter = self._parameter()
        if parameter is None or parameter.shared is not self._data():
            return None
        made = parameter.alias(self._layout)
        made.views = self._views
        return made


class Tie:
    """It belongs to the data of the parameter that was assigned to."""

    def __init__(self, *views: "StoredTensor") -> None:
        self._sides = [Side(view) for view in views]
        self.is_copying = False
        for view in views:
            view.store.ties.add(self)

    def sides(self) -> list["StoredTensor"]:
        sides = [tensor for side in self._sides if (tensor := side.tensor()) is not None]
        return sides if len(sides) == 2 and not self.is_copying else []

    def copy(self, source: "StoredTensor", target: "StoredTensor") -> None:
        self.is_copying = True
        try:
            target.copy_(source)
        finally:
            self.is_copying = False


class Ties(weakref.WeakSet[Tie]):
    """Those in which one model takes part."""

    def _among(
        self, keys: Collection[str]
    ) -> Iterator[tuple[Tie, list["StoredTensor"], list["StoredTensor"]]]:
        """Each with its sides, and those of them that are named."""
        for tie in list(self):
            sides = tie.sides()
            if named := [side for side in sides if side.store.ties is self and side.key in keys]:
                yield tie, sides, named

    def refuse_training_both(self, keys: Collection[str]) -> None:
        for _, sides, named in self._among(keys):
            if len(named) == 2:
                raise Error(
                    f"{sides[0].key} and {sides[1].key} share their `data`, and cannot both be trained\n"
                    "hint: to tie them, assign the parameter itself; to copy values, use copy_()"
                )

    @contextlib.contextmanager
    def following(self, keys: Sequence[str]) -> Iterator[None]:
        """Inside, these parameters are changed, in this order."""
        yield
        order = {key: index for index, key in enumerate(keys)}
        for tie, sides, named in self._among(order):
            last = max(named, key=lambda side: order[side.key])
            tie.copy(last, sides[last is sides[0]])
