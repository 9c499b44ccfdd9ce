"""What stands behind an optimized module: the way in which the runtime gets to run it."""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._composite import is_wrapper, parts_of
from memopt._errors import Error
from memopt._options import Arguments, Settings
from memopt._parameters import TrainedParameters
from memopt._store import Store

Made = TypeVar("Made")
Entry = Callable[[Any, Any, _C.Options], Made]
GONE = "the optimized module no longer exists\nhint: keep what optimize returned, or use its static_module()"


class Source(ABC):
    """The module holds its source, which refers to it weakly."""

    is_exported = False
    saves_from_copies = False  # The module's `state_dict` changes its weights.

    def __init__(self, settings: Settings) -> None:
        self.store = Store(settings)
        self._settings = settings
        self._selects = True

    @abstractmethod
    def build(self, module: Any, class_for: Callable[[nn.Module], type]) -> Any:
        """Makes the optimized module, which is of the class that `class_for` gives for a plain one."""

    def _attach(self, root: Any) -> None:
        root._source, root._whole = self, None
        self._root = weakref.ref(root)
        self._trained = TrainedParameters(self.store, root.parameters())
        self._first_parameters = parameters_of(root)

    @property
    def root(self) -> nn.Module:
        if (root := self._root()) is None:
            raise Error(GONE)
        return root

    def require_first_parameters(self) -> None:
        """A checkpoint has the runtime's parameters, so those must be the module's. New names do no harm."""
        with self.store.running(only_reads=True):
            first, now = self._first_parameters, parameters_of(self.root)
        known, present = set(map(id, first.values())), set(map(id, now.values()))
        changed = [
            name for name, each in now.items() if id(each) not in known or first.get(name, each) is not each
        ]
        changed += [name for name, each in first.items() if id(each) not in present]
        if changed:
            raise Error(
                f"{changed[0]} has been replaced, added or removed, which checkpoints cannot follow\n"
                "hint: change parameters in place, as with copy_(), or use state_dict() or save_pretrained()"
            )

    @abstractmethod
    def start(self, entry: Entry[Made], example: Arguments | None) -> Made:
        """Hands the module and an example to `optimize` or `trace_memory`."""

    @abstractmethod
    def release_weights(self) -> None:
        """The runtime has its own copy, so the original's memory can go when the original does."""

    @abstractmethod
    def call(
        self, module: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs `method` of the module or a submodule within the budget. `name` tells it from the others."""

    def note_new_structure(self) -> None:  # noqa: B027
        """Submodules have been replaced."""

    def weights(self, only_rank0: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Host copies of the stored tensors, by their keys."""
        return self.store.weights(only_rank0, dtype)

    @abstractmethod
    def holding(self, values: dict[str, Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Gives the module host tensors for a while."""

    @abstractmethod
    def static_module(self, only_rank0: bool, dtype: torch.dtype | None) -> nn.Module: ...

    @abstractmethod
    def restore_attributes(self) -> None:
        """Follows the loading of a checkpoint."""

    @contextlib.contextmanager
    def giving_whole_results(self) -> Iterator[None]:
        with self.store.turn:
            selects, self._selects = self._selects, False
            try:
                yield
            finally:
                self._selects = selects


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """A wrapper's inner tensors stand for it."""
    found: dict[str, Tensor] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        found.update(parts_of(name, parameter) if is_wrapper(parameter) else [(name, parameter)])
    return found
