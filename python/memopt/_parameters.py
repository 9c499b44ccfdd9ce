"""Which of a model's parameters get gradients, as their `requires_grad` says at each call."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from memopt._errors import Error, RestartError
from memopt._moments import stored_parameters
from memopt._store import Store
from memopt._stored import StoredParameter


class TrainedParameters:
    def __init__(self, store: Store, parameters: Iterable[nn.Parameter]) -> None:
        self._store = store
        self._all = [each for each in parameters if isinstance(each, StoredParameter)]
        store.parameters.update({each.key: each for each in self._all})
        store.trainable = {each.key for each in self._all if each.requires_grad}
        store.before_backward = weakref.WeakMethod(self.leave_out_frozen)
        self._rebuilds = 0
        self.frozen: set[str] = set()  # Of those, for now.
        self._unfrozen_in_forward: set[str] = set()
        self._chosen: list[str] | None = None

    def _wanted(self) -> list[str]:
        return [each.key for each in self._all if each.requires_grad or each.key in self._unfrozen_in_forward]

    def choose(self) -> bool:
        """Comes before each call with gradients. Returns whether the model has to be planned anew."""
        keys = self._wanted()
        self._store.make_trainable(keys)
        is_rebuilt, self._rebuilds = self._rebuilds != self._store.rebuilds, self._store.rebuilds
        self.frozen = self._store.trainable.difference(keys)
        if adamw := self._store.adamw():
            updated = {each.key for each in stored_parameters(adamw)[self._store]}
            keys = [key for key in keys if key in updated]
        if keys != self._chosen or is_rebuilt:
            self._store.model.update_only(keys)
            self._chosen = keys
        return is_rebuilt

    def leave_out_frozen(self) -> None:
        """Comes before each backward pass."""
        if self._chosen:
            wanted = set(self._wanted())
            if (keys := [key for key in self._chosen if key in wanted]) != self._chosen:
                self._store.model.update_only(keys)
                self._chosen = keys

    def notice_unfrozen(self, keys: set[str]) -> None:
        """Forward has set `requires_grad` on these, so the call starts again with them among the trained."""
        are_new = not keys <= self._unfrozen_in_forward
        self._unfrozen_in_forward |= keys
        if are_new and self._chosen is not None:  # Before the first choice, it is the example that runs.
            raise RestartError

    def watch(self, result: Any) -> None:
        """Backward gives gradients to the parameters that the latest call has chosen."""
        if not (frozen := self.frozen):
            return

        def refuse_thawed(_: object) -> None:
            if thawed := frozen.intersection(self._chosen or ()):
                raise Error(
                    f"{min(thawed)} was frozen in the call that backward has reached, and is trained now\n"
                    "hint: call backward before you unfreeze it"
                )

        for node in {
            each.grad_fn for each in tree_leaves(result) if isinstance(each, Tensor) and each.grad_fn
        }:
            node.register_prehook(refuse_thawed)
