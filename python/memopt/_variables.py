"""The variables outside a module that its code names: globals, closed-over ones and class attributes."""

import argparse
import collections
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

MISSING = object()
# Other objects may be live ones, such as a logger with a thread, which must not be put back to an old state.
DATA = frozenset(
    {type(None), bool, int, float, str, Tensor, list, dict, set, types.SimpleNamespace, argparse.Namespace}
    | {collections.deque, collections.defaultdict, collections.OrderedDict, collections.Counter}
)


class Variable(NamedTuple):
    owner: dict[str, Any] | types.CellType | type
    name: str

    def read(self) -> list[Any]:
        if isinstance(self.owner, types.CellType):
            try:
                value = self.owner.cell_contents
            except ValueError:
                value = MISSING
        else:
            value = (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, MISSING)
        return [value if type(value) in DATA else MISSING]

    def write(self, contents: list[Any]) -> None:
        if contents[0] is MISSING:
            return
        if isinstance(self.owner, dict):
            self.owner[self.name] = contents[0]
        else:
            setattr(self.owner, self.name if isinstance(self.owner, type) else "cell_contents", contents[0])


def is_torchs(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] in ("torch", "memopt", "builtins", "abc", "typing")


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> list[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names.update(global_names(inner))
    return sorted(names)


def variables_of(code: type | types.FunctionType) -> Iterator[Variable]:
    """Those that hold data now. For a class, this covers its bases and their methods."""
    return (variable for variable in candidates(code) if variable.read()[0] is not MISSING)


def candidates(code: type | types.FunctionType) -> Iterator[Variable]:
    if isinstance(code, type):
        for base in code.__mro__:
            for name, value in () if is_torchs(base) else list(vars(base).items()):
                if isinstance(value, types.FunctionType) and name != "__init__":
                    yield from candidates(value)
                elif not name.startswith("__"):
                    yield Variable(base, name)
    elif isinstance(function := inspect.unwrap(code), types.FunctionType) and not is_torchs(function):
        yield from (Variable(function.__globals__, name) for name in global_names(function.__code__))
        yield from map(Variable, function.__closure__ or (), function.__code__.co_freevars)
