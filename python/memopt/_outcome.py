"""What a forward returned and changed, apart from its tensors, so that each run of a plan can rebuild it."""

import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from memopt._errors import Error
from memopt._snapshot import ATOMS, OPAQUE
from memopt._variables import MISSING

KEPT_AS_THEY_ARE = (*OPAQUE, weakref.ref, types.BuiltinFunctionType)


class DroppedCache:
    """Stands for a key-value cache, which training seldom uses and which would lie outside the budget."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Error("a training call returns no key-value cache by default\nhint: pass use_cache=True")

    def __repr__(self) -> str:
        return "<not returned: pass use_cache=True>"


class Outcome:
    """A pickle that refers to the call's output tensors, and to what existed before the call, by number."""

    def __init__(
        self, result: object, changes: object, known: Sequence[object], *, drop_caches: bool
    ) -> None:
        writer = Writer(known, drop_caches)
        try:
            writer.dump(result)
            self.result_count = len(writer.tensors)
            writer.outputs_known_tensors = False
            writer.dump(changes)
        except (pickle.PicklingError, TypeError) as error:
            raise Error(
                f"forward returns or keeps a value that cannot be copied: {error}\n"
                "hint: use tensors, numbers and strings, in any containers or classes"
            ) from None
        self._pickled, self._kept = writer.file.getvalue(), writer.kept
        self._tensors = writer.tensors

    def take_tensors(self) -> list[Tensor]:
        """Those of the result come first."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def rebuild(self, tensors: Sequence[Tensor], known: Sequence[object]) -> tuple[Any, Any]:
        """The result and the changes."""
        reader = Reader(self._pickled, {"tensor": tensors, "known": known, "kept": self._kept})
        return reader.load(), reader.load()


class Writer(pickle.Pickler):
    def __init__(self, known: Sequence[object], drop_caches: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.tensors: list[Tensor] = []
        self.kept: list[object] = []
        self.outputs_known_tensors = True
        self._known = {id(value): number for number, value in enumerate(known)}
        self._outputs: dict[int, int] = {}
        caches = sys.modules.get("transformers.cache_utils")
        self._dropped = (caches.Cache,) if caches and drop_caches else ()

    def persistent_id(self, value: object) -> tuple[str, int] | None:
        if type(value) in ATOMS:
            return None
        is_tensor = isinstance(value, Tensor)
        if id(value) in self._known and not (is_tensor and self.outputs_known_tensors):
            return "known", self._known[id(value)]
        if isinstance(value, nn.Parameter) and not self.outputs_known_tensors:
            raise Error("forward creates a parameter\nhint: call the module once before you optimize it")
        if isinstance(value, Tensor):
            if id(value) not in self._outputs:
                self._outputs[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return "tensor", self._outputs[id(value)]
        if isinstance(value, self._dropped) and self.outputs_known_tensors:
            value = DroppedCache()
        elif value is not MISSING and not isinstance(value, KEPT_AS_THEY_ARE):
            return None
        self.kept.append(value)
        return "kept", len(self.kept) - 1


class Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, tables: dict[str, Sequence[object]]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tables = tables

    def persistent_load(self, reference: tuple[str, int]) -> object:
        return self._tables[reference[0]][reference[1]]
