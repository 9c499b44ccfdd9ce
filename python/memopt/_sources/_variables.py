"""The variables outside a module that its code names: globals, closed-over ones and attributes.

They only serve to undo a trial run. No plan depends on finding them all.
"""

import argparse
import collections
import dis
import enum
import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt._sources._generators import is_generator

MISSING = object()
COLLECTIONS = frozenset(
    {list, dict, set, types.SimpleNamespace, argparse.Namespace}
    | {collections.deque, collections.defaultdict, collections.OrderedDict, collections.Counter}
)
# Other objects may be live ones, such as a logger with a thread, which must not be put back to an old state.
DATA = COLLECTIONS | {type(None), bytes, range, slice, frozenset, Tensor, torch.dtype, torch.device}
NO_HELPERS = type, types.ModuleType, types.FunctionType, logging.Logger, nn.Module, Tensor
LOADS = "LOAD_ATTR", "LOAD_METHOD"


def is_data(value: object) -> bool:
    if type(value) in DATA or isinstance(value, int | float | complex | str | tuple | enum.Enum):
        return True
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and (isinstance(value, numpy.generic) or type(value) is numpy.ndarray)
    return is_numpys or is_generator(value)


class Variable(NamedTuple):
    owner: dict[str, Any] | types.CellType | type
    name: str
    is_assigned: bool = False  # So it may hold anything, or not exist yet.

    def lookup(self) -> tuple[Callable[[str, object], Any], str]:
        """The `get` of its namespace, and its name. Not for one in a closure."""
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get, self.name

    def value(self) -> Any:
        if not isinstance(self.owner, types.CellType):
            get, name = self.lookup()
            return get(name, MISSING)
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING

    def read(self) -> list[Any]:
        value = self.value()
        return [value if self.is_assigned or is_data(value) else MISSING]

    def write(self, contents: list[Any]) -> None:
        if contents[0] is MISSING:
            if self.is_assigned and isinstance(self.owner, dict):
                self.owner.pop(self.name, None)
        elif isinstance(self.owner, dict):
            self.owner[self.name] = contents[0]
        else:
            setattr(self.owner, self.name if isinstance(self.owner, type) else "cell_contents", contents[0])


def is_torchs(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] in ("torch", "memopt", "builtins", "abc", "typing")


@functools.lru_cache(maxsize=4096)
def uses_of_names(code: types.CodeType) -> set[tuple[str, str]]:
    """Each opname with a name that it takes. Disassembling is slow, so it is done once."""
    uses = {(op.opname, op.argval) for op in dis.get_instructions(code) if op.opcode in dis.hasname}
    return uses.union(*(uses_of_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def names_in(code: types.CodeType, *opnames: str) -> list[str]:
    return sorted({name for opname, name in uses_of_names(code) if opname in opnames})


def own_function(value: object) -> types.FunctionType | None:
    """The function behind a method, a property or a decorator, unless it is torch's."""
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        value = inspect.unwrap(value)
    return value if isinstance(value, types.FunctionType) and not is_torchs(value) else None


def variables_of(code: object) -> Iterator[Variable]:
    """Those that hold data now, or that the code assigns. For a class, this covers its bases and methods."""
    found = of_class(code) if isinstance(code, type) else of_callable(code, set())
    return (variable for variable in found if variable.is_assigned or variable.read()[0] is not MISSING)


def of_class(kind: type) -> Iterator[Variable]:
    seen: set[object] = set()
    for base in kind.__mro__:
        for name, value in () if is_torchs(base) else list(vars(base).items()):
            if (function := own_function(value)) and name != "__init__":
                yield from of_callable(function, seen)
            elif not name.startswith("__"):
                yield Variable(base, name)


def of_callable(code: Any, seen: set[object]) -> Iterator[Variable]:
    """It also reaches what is bound to it, attributes that it names in objects, and its file's functions."""
    bound = []
    while isinstance(code, functools.partial):
        bound += [*code.args, *code.keywords.values()]
        code = code.func
    if not inspect.isroutine(code):
        code = code.__call__
    if not (function := own_function(code)) or function in seen:
        return
    seen.add(function)
    bound += [getattr(code, "__self__", None), *(function.__defaults__ or ())]
    bound += (function.__kwdefaults__ or {}).values()
    scope, body = function.__globals__, function.__code__
    yield from (Variable(scope, name, is_assigned=True) for name in names_in(body, "STORE_GLOBAL"))
    named = [Variable(scope, name) for name in names_in(body, "LOAD_GLOBAL")]
    named += map(Variable, function.__closure__ or (), body.co_freevars)
    yield from named
    yield from (Variable({function.__name__: each}, function.__name__) for each in bound if is_mutable(each))
    for value in bound + [variable.value() for variable in named]:
        if isinstance(value, types.FunctionType) and value.__globals__ is scope:
            yield from of_callable(value, seen)
        elif hasattr(value, "__dict__") and not (is_data(value) or isinstance(value, NO_HELPERS)):
            yield from attributes_of(value, function)


def is_mutable(value: object) -> bool:
    return type(value) in COLLECTIONS or is_generator(value)


def attributes_of(helper: object, function: types.FunctionType) -> Iterator[Variable]:
    """Those that `function` names, itself or through the helper's methods."""
    functions = [function]
    for each in functions:  # It grows meanwhile.
        for name in names_in(each.__code__, *LOADS):
            method = own_function(inspect.getattr_static(type(helper), name, None))
            if method and method not in functions:
                functions.append(method)
    for opnames in (("STORE_ATTR",), LOADS):
        for name in sorted({name for each in functions for name in names_in(each.__code__, *opnames)}):
            yield Variable(vars(helper), name, opnames != LOADS)
