"""A model's gradients, as code that handles one parameter at a time sees them.

The runtime clears or scales all gradients at no cost, but has to move them to treat some differently. So
changes to single ones wait here until the runtime is next used, by when they mostly cover all.
"""

import collections
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from memopt import _C
from memopt._signals import held

if TYPE_CHECKING:
    from memopt._store import Store


def gradient_place(key: str) -> tuple[str, str]:
    """Names a parameter's gradient among the store's mirrors."""
    return key, "grad"


def is_gradient_place(place: Hashable) -> bool:
    return isinstance(place, tuple) and place == gradient_place(place[0])


class Gradients:
    def __init__(self, store: "Store") -> None:
        self._store = store
        self._names: set[str] | None = None
        self._cleared: set[str] = set()
        self._zeroed: set[str] = set()
        self._factors: dict[str, float] = {}
        self._scaled_outside: bool | None = False  # None once the runtime knows.
        self._clearings: collections.Counter[str | None] = collections.Counter()  # None counts for all.

    def generation(self, key: str) -> int:
        """Differs once the parameter's gradient has been cleared."""
        return self._clearings[key] + self._clearings[None]

    @property
    def names(self) -> set[str]:
        """The parameters that have one."""
        if self._names is None:
            self._names = set(self._store.model.gradient_names())
        return self._names

    def forget_names(self) -> None:
        self._names = None

    def read(self, key: str) -> Tensor:
        gradient = self._store.model.gradient(key)
        assert gradient is not None
        return gradient

    def are_finite(self, keys: set[str]) -> bool:
        if keys >= self.names:
            return not self.names or math.isfinite(self._store.model.gradient_norm())
        return all(self.read(key).isfinite().all() for key in keys & self.names)

    def write(self, key: str, value: Tensor) -> None:
        self._store.make_trainable([key])
        self._store.model.set_gradient(key, value.detach())

    def add(self, key: str, value: Tensor) -> None:
        self.write(key, self.read(key).add_(value.cpu()) if key in self.names else value)

    def clear(self, key: str) -> None:
        if key in self.names:
            self._store.mirrors.release(gradient_place(key))
            self.names.remove(key)
            self._cleared.add(key)
            self._zeroed.discard(key)
            self._factors.pop(key, None)
            self._clearings[key] += 1

    def zero(self, key: str) -> None:
        with self._store.mirrors.following(gradient_place(key)):
            self._zeroed.add(key)
            self._factors.pop(key, None)

    @held
    def clear_all(self, *, set_to_none: bool) -> None:
        if not set_to_none:
            for key in list(self.names):
                self.zero(key)
            return
        with self._store.turn:
            self._store.refuse_inside_pass()
            for place in filter(is_gradient_place, self._store.mirrors.places):
                self._store.mirrors.release(place)
            self._cleared, self._zeroed, self._factors = set(), set(), {}
            self._clearings[None] += 1
            if self._scaled_outside:
                self._store.model.stop_loss_scaling()  # It clears them too.
                self._scaled_outside = None
            else:
                self._store.model.zero_grad(True)

    def scale(self, key: str, factor: float) -> None:
        with self._store.mirrors.following(gradient_place(key)):
            self._factors[key] = self._factors.get(key, 1.0) * factor

    def note_grad_scaler(self) -> None:
        """The caller scales the loss, so the runtime is to stop doing so."""
        if self._scaled_outside is False:
            self._scaled_outside = True

    def flush(self, model: _C.Model) -> None:
        if not (self._cleared or self._zeroed or self._factors):
            return
        cleared, zeroed, factors = self._cleared, self._zeroed, self._factors
        self._cleared, self._zeroed, self._factors = set(), set(), {}
        if cleared:
            model.clear_gradients(sorted(cleared))
        names = set(model.gradient_names())
        if self._scaled_outside and zeroed == names:
            model.stop_loss_scaling()
            self._scaled_outside = self._names = None
        elif zeroed == names:
            model.zero_grad(False)
        else:
            for key in sorted(zeroed):
                model.set_gradient(key, model.tensor(key, None).zero_())
        # A NaN equals nothing, but its text does.
        if factors and len({repr(factors.get(key, 1.0)) for key in names}) == 1:
            model.scale_gradients(next(iter(factors.values())))
            return
        for key, factor in sorted(factors.items()):
            if factor != 1 and (gradient := model.gradient(key)) is not None:
                model.set_gradient(key, gradient.mul_(factor))
