"""The tensors that forward has computed and left inside a function or another object that is not data."""

import gc
import types
from collections.abc import Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memopt import _C
from memopt._sources._snapshot import OPAQUE


class KeptTensors:
    def __init__(self, root: nn.Module) -> None:
        self._outside = frozenset(map(id, root.modules()))  # Their attributes have places of their own.
        self._kept = WeakIdKeyDictionary()

    def note(self, tensors: Iterable[Tensor]) -> None:
        self._kept.update(dict.fromkeys(tensors))

    def inside(self, value: object) -> list[Tensor]:
        """In the same order for two values that the same code has made."""
        pending, seen, found = [value], set(self._outside), []
        while pending:
            if id(each := pending.pop()) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, Tensor):
                found.append(each)
            elif isinstance(each, types.FunctionType):  # Not its globals.
                pending += each.__closure__, each.__defaults__, each.__kwdefaults__
            elif isinstance(each, types.MethodType) or not isinstance(each, OPAQUE):
                pending += gc.get_referents(each)
        return [tensor for tensor in found if tensor in self._kept]

    def fill(self, value: object, saved: list[Tensor]) -> None:
        """A trial run computes nothing, or computes it from another batch and other weights."""
        tensors = self.inside(value)
        if [tensor.dtype for tensor in tensors] == [tensor.dtype for tensor in saved]:
            for tensor, values in zip(tensors, saved, strict=True):
                _C.give_value(tensor, values)
