"""Python's values as plain data, which `torch.load` reads without running code."""

import collections
import copy
import enum
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memopt._sources._snapshot import is_record, write_collection
from memopt._sources._variables import MISSING

LEAVES = Tensor, type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size
DICTS = dict, collections.OrderedDict, collections.Counter, collections.defaultdict
COLLECTIONS = list, tuple, set, frozenset, collections.deque
# A `defaultdict` needs its factory, which is code.
BUILT_IN = {kind.__name__: kind for kind in (*DICTS, *COLLECTIONS) if kind is not collections.defaultdict}

Packed = tuple[str, str, Any]  # Its form, the name of its class, and its contents.


class NotPlainError(Exception):
    """The value has code in it, or its class is not at hand."""


def is_plain(value: object) -> bool:
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return type(value) in LEAVES


def pack(value: Any, within: frozenset[int] = frozenset()) -> Packed:
    """A copy. It also takes the standard containers, NumPy's numbers, and objects that hold only such."""
    kind, numpy = type(value), sys.modules.get("numpy")
    name = kind.__qualname__
    if value is MISSING:
        return "missing", "", None
    if kind in LEAVES:
        return "leaf", name, value.detach().clone() if kind is Tensor else value
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufc":
        return "numpy", name, (value.dtype.str, value.shape, value.ravel().tolist())
    if isinstance(value, enum.Enum):
        return "enum", name, pack(value.value)
    if id(value) in within:
        raise NotPlainError
    within |= {id(value)}
    if kind in DICTS or is_record(value):
        items = (value if kind in DICTS else vars(value)).items()
        form = "dict" if kind in DICTS else "record"
        return form, name, [(pack(key, within), pack(each, within)) for key, each in items]
    if kind in COLLECTIONS or (isinstance(value, tuple) and hasattr(value, "_make")):
        return "collection", name, ([pack(each, within) for each in value], getattr(value, "maxlen", None))
    raise NotPlainError


class Unpacker(NamedTuple):
    """No class is found by its name. Any but the built-in ones is that of the value at the same place."""

    in_place: bool  # Whether that value is written to, so that other references to it stay right.
    written: set[int]

    def unpack(self, packed: Packed, present: Any = None, *, is_outermost: bool = False) -> Any:
        form, name, contents = packed
        if form == "missing":
            return MISSING
        if form == "leaf":
            return copy.deepcopy(contents)
        if form == "numpy":
            import numpy

            array = numpy.array(contents[2], contents[0]).reshape(contents[1])
            return array if name == "ndarray" else array[()]
        if type(present).__qualname__ != name:
            if name not in BUILT_IN:
                raise NotPlainError
            present = BUILT_IN[name]()
        if form == "enum" and isinstance(present, enum.Enum):
            return type(present)(self.unpack(contents))
        if form == "collection" and isinstance(present, COLLECTIONS):
            return self._collection(contents, present, is_outermost)
        if not (is_record(present) if form == "record" else type(present) in DICTS):
            raise NotPlainError
        old = vars(present) if form == "record" else present
        keys = [self.unpack(key) for key, _ in contents]
        new = {key: self.unpack(each, old.get(key)) for key, (_, each) in zip(keys, contents, strict=True)}
        made = self._target(present, is_outermost or form == "record")
        names = vars(made) if form == "record" else made
        names.clear()
        names.update(new)
        return made

    def _collection(self, contents: tuple[list[Packed], int | None], present: Any, is_outermost: bool) -> Any:
        (items, maxlen), old = contents, dict(enumerate(present))
        new = [self.unpack(each, old.get(index)) for index, each in enumerate(items)]
        if isinstance(present, tuple | frozenset):
            return getattr(present, "_make", type(present))(new)
        if getattr(present, "maxlen", None) != maxlen:
            return collections.deque(new, maxlen)
        write_collection(made := self._target(present, is_outermost), new)
        return made

    def _target(self, present: Any, may_be_shared: bool) -> Any:
        if not (self.in_place and may_be_shared) or id(present) in self.written:
            return copy.copy(present)
        self.written.add(id(present))
        return present


def unpack(packed: Packed, present: Any, *, in_place: bool) -> Any:
    return Unpacker(in_place, set()).unpack(packed, present, is_outermost=True)
