"""The Python state that a forward can reach from a module or its arguments.

A snapshot finds the tensors that must be exchanged for a call, and can undo a run whose effects must not
count, such as that on the example.
"""

import collections
import contextlib
import copyreg
import enum
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._composite import is_frozen_subclass, is_wrapper
from memopt._sources._generators import is_generator
from memopt._sources._variables import MISSING, Variable, variables_of
from memopt._store import Store
from memopt._stored import Data, StoredComposite, StoredTensor

ATOMS = frozenset({type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size})
OPAQUE = (
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    enum.Enum,
    logging.Logger,
    torch.optim.Optimizer,  # A module may lead to these two, as Lightning's do through their trainer.
    torch.utils.data.DataLoader,
    torch.fx.Graph,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    Store,
    Data,
)
NAMESPACES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
VARIABLE = "the variable "  # Starts the place of what is no attribute.
ITEM = "an item of "  # Starts the place of a module in a set, whose order is another in each process.


class Cell(NamedTuple):
    """Something mutable, whose contents can be read and written as a list."""

    target: Any
    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], None]
    place: str  # The attribute that holds it, or for a namespace the module.
    is_namespace: bool = False


def read_dict(target: dict[Any, Any]) -> list[Any]:
    return [*target, *target.values()]


def as_dict(contents: list[Any]) -> dict[Any, Any]:
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


def write_dict(target: dict[Any, Any], contents: list[Any]) -> None:
    base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    base.clear(target)
    for key, value in as_dict(contents).items():
        base.__setitem__(target, key, value)


def write_collection(target: Any, contents: list[Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(contents)


def slot_names(target: object) -> list[str]:
    return copyreg._slotnames(type(target))  # type: ignore[attr-defined]


def read_slots(target: object) -> list[Any]:
    return [getattr(target, name, MISSING) for name in slot_names(target)]


def write_slots(target: object, contents: list[Any]) -> None:
    for name, value in zip(slot_names(target), contents, strict=True):
        if value is not MISSING:
            object.__setattr__(target, name, value)


def read_scripted(module: Any) -> list[Any]:
    names = {"training", *module._parameters.keys(), *module._buffers.keys()}
    if hasattr(module, "_concrete_type"):
        names |= module._concrete_type.get_attributes().keys()
    return read_dict({name: module._c.getattr(name) for name in sorted(names) if module._c.hasattr(name)})


def write_scripted(module: Any, contents: list[Any]) -> None:
    for name, value in as_dict(contents).items():
        module._c.setattr(name, value)


def write_array(target: Any, contents: list[Any]) -> None:
    if target.tobytes() != contents[0]:
        target.flat = sys.modules["numpy"].frombuffer(contents[0], target.dtype)


def is_python_object(value: object) -> bool:
    """Whether its attributes are all of its state."""
    make = type(value).__new__
    return (
        make is object.__new__ or isinstance(make, types.FunctionType) or type(value) is types.SimpleNamespace
    )


def is_record(value: object) -> bool:
    """Whether its `__dict__` is all of its state."""
    is_other = isinstance(value, (*OPAQUE, tuple, Tensor, nn.Module))
    return not is_other and is_python_object(value) and hasattr(value, "__dict__") and not slot_names(value)


def holds_hooks(cell: Cell) -> bool:
    is_named_so = cell.place.rpartition(".")[2].startswith(("_forward_", "_backward_"))
    return is_named_so and type(cell.target) is collections.OrderedDict


def is_plain(cell: Cell) -> bool:
    """Whether `_C.Contents` sees all that `read` does. Hooks lie in OrderedDicts, which are mostly empty."""
    kind = type(cell.target)
    return kind in (dict, list, set) or (kind is collections.OrderedDict and not cell.target)


def is_named(cell: Cell) -> bool:
    return isinstance(cell.target, Variable) and not isinstance(cell.target.owner, types.CellType)


def same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def dotted(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def substitute(value: Any, replace: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """`value` with other objects of that kind, as far as they are not in cells."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, tuple):
        items = [substitute(item, replace, kind) for item in value]
        return value if same(items, list(value)) else getattr(value, "_make", type(value))(items)
    # An RNN tells by these whether its weights were replaced.
    if isinstance(value, weakref.ref) and isinstance(target := value(), kind):
        return value if (other := replace(target)) is target else weakref.ref(other)
    return value


class Identity:
    """Compares what has no usable equality, and keeps its address from being used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Snapshot:
    """Two snapshots with equal signatures list their objects, cells and tensors in the same order."""

    def __init__(self, root: object, *, with_variables: bool = True, select: object = None) -> None:
        self.objects: list[Any] = []
        self.cells: list[Cell] = []
        self.contents: list[list[Any]] = []
        self.tensors: list[Tensor] = []  # Those that are neither stored nor wrappers.
        self.attributes: dict[int, Tensor] = {}  # Those of them that a module holds itself, by their ids.
        self.listed: set[int] = set()  # Those in a list, a set or a deque.
        self.generators: list[Any] = []
        self.has_stored_views = False
        self.paths: dict[int, str] = {}  # Of modules and tensors, by their ids.
        self.numbers: dict[int, int] = {}  # Of objects, by their ids.
        self.unregistered: dict[str, nn.Module] = {}  # The modules that only containers hold, by their paths.
        self._registered: dict[int, str] | None = None
        self._marks: list[object] = []
        self._with_variables = with_variables
        self._seen_code: set[object] = set()
        self._holders: dict[int, Cell] = {}  # The cells that have tensors.
        self._records: set[int] = set()  # The `vars` of the objects that attributes alone lead to.
        self._cell: Cell | None = None
        self._visit(root, "")
        if select:
            self._add_variables(select)
        for cell in self.cells:  # It grows meanwhile.
            self._cell = cell
            self.contents.append(contents := cell.read(cell.target))
            self._marks.append(len(contents))
            if cell.is_namespace:
                self._visit_namespace(as_dict(contents), cell.place)
            elif id(cell.target) in self._records:
                for name, value in as_dict(contents).items():
                    self._marks.append(name)
                    self._visit(value, dotted(cell.place, name), is_attribute=True)
            else:
                for value in contents:
                    self._visit(value, cell.place)
        if isinstance(root, nn.Module):  # It may hold this snapshot, and must not be part of a cycle.
            self.objects[0] = None
        self.signature = tuple(self._marks)
        self._plain = _C.Contents([cell.target for cell in self.cells if is_plain(cell)])
        not_plain = [each for each in zip(self.cells, self.contents, strict=True) if not is_plain(each[0])]
        self._named = [each for each in not_plain if is_named(each[0])]
        self._others = [each for each in not_plain if not is_named(each[0])]
        self._lookups = [cell.target.lookup() for cell, _ in self._named]
        self._found = [get(name, MISSING) for get, name in self._lookups]

    def _visit_namespace(self, names: dict[str, Any], path: str) -> None:
        for name, value in names.items():
            self._marks.append(name)
            if name in NAMESPACES and isinstance(value, dict):
                self._add_namespace(value, path)
            else:
                self._visit(value, dotted(path, name), is_attribute=True)
            for hook in value.values() if name in HOOKS and isinstance(value, dict) else ():
                self._add_variables(hook)

    def _add_namespace(self, names: dict[str, Any], path: str) -> None:
        if self._is_new(names):
            self.cells.append(Cell(names, read_dict, write_dict, path, is_namespace=True))

    def _is_new(self, value: object) -> bool:
        number = self.numbers.setdefault(id(value), len(self.objects))
        self._marks.append((type(value), number))
        if number < len(self.objects):
            return False
        self.objects.append(value)
        return True

    def _visit(self, value: Any, place: str, *, is_attribute: bool = False) -> None:
        kind = type(value)
        if kind in ATOMS:
            self._marks.append((kind, value))
            return
        numpy = sys.modules.get("numpy")
        if self._cell and isinstance(value, Tensor | weakref.ref):
            self._holders[id(self._cell)] = self._cell
            if self._cell.read is list:
                self.listed.add(id(value))
            if self._cell.is_namespace and not (
                isinstance(value, StoredTensor | weakref.ref) or is_wrapper(value)
            ):
                self.attributes[id(value)] = value
        if isinstance(value, float | complex | slice) or (numpy and isinstance(value, numpy.generic)):
            self._marks.append((kind, repr(value)))
        elif isinstance(value, StoredTensor):
            self._marks.append((kind, value.key))
            self.has_stored_views |= bool(value.views)
            if isinstance(value, StoredComposite):
                self._visit(vars(value), place)
        elif isinstance(value, tuple):
            self._marks.append((kind, len(value)))
            for item in value:
                self._visit(item, place)
        elif not self._is_new(value):
            pass
        elif isinstance(value, Tensor):
            self._marks.append((value.shape, value.dtype, value.requires_grad, value.is_leaf))
            self.paths[id(value)] = place
            if not is_wrapper(value):
                self.tensors.append(value)
            if is_wrapper(value) or is_frozen_subclass(value):
                self._visit(vars(value), place)
        elif numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            self._marks.append((value.shape, value.dtype))
            self.cells.append(Cell(value, lambda array: [array.tobytes()], write_array, place))
        elif is_generator(value):
            self._marks.append(Identity(value))
            self.generators.append(value)
        elif isinstance(value, nn.Module):
            self._add_module(value, place if is_attribute or not place else self._item_path(value, place))
        elif isinstance(value, OPAQUE) or not self._add_cells(value, place):
            self._marks.append(value if isinstance(value, types.MethodType | frozenset) else Identity(value))
            if isinstance(value, types.FunctionType):
                self._add_variables(value)
            elif isinstance(value, torch.optim.Optimizer):  # Not its state, which would be copied in.
                self._visit(value.param_groups, dotted(place, "param_groups"))
        elif is_attribute and is_record(value):
            self._records.add(id(vars(value)))

    def _item_path(self, module: nn.Module, place: str) -> str:
        """For a module in a container: its name as a submodule, or else its number among those at `place`."""
        if self._registered is None:
            parts = root.named_modules() if isinstance(root := self.objects[0], nn.Module) else ()
            self._registered = {id(part): path for path, part in parts}
        if id(module) in self._registered:
            return self._registered[id(module)]
        if self._cell and isinstance(self._cell.target, set):
            return ITEM + place
        paths = (f"{place}[{number}]" for number in itertools.count())
        self.unregistered[path := next(each for each in paths if each not in self.unregistered)] = module
        return path

    def _add_module(self, module: nn.Module, path: str) -> None:
        self.paths[id(module)] = path
        if not isinstance(module, torch.jit.ScriptModule):
            self._add_namespace(vars(module), path)
            self._add_variables(type(module))
            return
        self.cells.append(Cell(module, read_scripted, write_scripted, path, is_namespace=True))
        for name, child in module._modules.items():
            self._visit(child, dotted(path, name), is_attribute=True)

    def _add_cells(self, value: Any, place: str) -> bool:
        """Returns whether they are all that there is to `value`."""
        if isinstance(value, dict):
            self.cells.append(Cell(value, read_dict, write_dict, place))
        elif isinstance(value, list | set | collections.deque):
            self.cells.append(Cell(value, list, write_collection, place))
        elif not is_python_object(value):
            return False
        elif slot_names(value):
            self.cells.append(Cell(value, read_slots, write_slots, place))
        elif not hasattr(value, "__dict__"):
            return False
        if hasattr(value, "__dict__") and type(value) is not collections.OrderedDict:
            self._visit(vars(value), place)
        return True

    def _add_variables(self, code: object) -> None:
        if not self._with_variables or id(code) in self._seen_code:
            return
        self._seen_code.add(id(code))
        for variable in variables_of(code):
            if (key := (id(variable.owner), variable.name)) not in self._seen_code:
                self._seen_code.add(key)
                self.cells.append(Cell(variable, Variable.read, Variable.write, VARIABLE + variable.name))

    @property
    def holders(self) -> Iterable[Cell]:
        """The cells that had tensors."""
        return self._holders.values()

    def is_current(self) -> bool:
        """Many times faster than a new snapshot, but only true if no object has been replaced."""
        are_same = same([get(name, MISSING) for get, name in self._lookups], self._found)
        doubtful = self._others if are_same else self._others + self._named
        return self._plain.are_unchanged() and all(
            same(cell.read(cell.target), old) for cell, old in doubtful
        )

    def changes(self, since: list[list[Any]]) -> dict[int, list[Any]]:
        """The present contents of each cell that differs, by its number."""
        now = (cell.read(cell.target) for cell in self.cells)
        return {number: new for number, new in enumerate(now) if differs(since[number], new)}

    def places(self, changes: dict[int, list[Any]]) -> set[str]:
        """The attributes that those changes concern. An object's field is one, and so is a single hook."""
        found = set()
        for number, contents in changes.items():
            cell = self.cells[number]
            if not (cell.is_namespace or id(cell.target) in self._records or holds_hooks(cell)):
                found.add(cell.place)
                continue
            old, new = as_dict(self.contents[number]), as_dict(contents)
            for name in old.keys() | new.keys():
                if differs([old.get(name, MISSING)], [new.get(name, MISSING)]):
                    found.add(dotted(cell.place, name))
        return found

    def write(self, changes: dict[int, list[Any]]) -> None:
        for number, contents in changes.items():
            self.cells[number].write(self.cells[number].target, contents)

    def restore(self) -> None:
        self.write({number: self.contents[number] for number in self.changes(self.contents)})

    def swap(self, replace: Callable[[Any], Any], kind: type = Tensor) -> None:
        """Replaces what the cells hold now. Tensors are only looked for in the cells that had some."""
        for cell in self.holders if kind is Tensor else self.cells:
            if cell.is_namespace and type(names := cell.target) is dict:  # Its keys stay.
                for name, item in names.items():
                    if type(item) not in ATOMS:
                        names[name] = substitute(item, replace, kind)
                continue
            old = cell.read(cell.target)
            new = [item if type(item) in ATOMS else substitute(item, replace, kind) for item in old]
            if not same(old, new):
                cell.write(cell.target, new)

    @contextlib.contextmanager
    def restored(self, replace: Callable[[Tensor], Tensor]) -> Iterator[list[list[Any]]]:
        """Brings this state back with other tensors, and yields its contents. Then undoes all changes."""
        present = [cell.read(cell.target) for cell in self.cells]
        wanted = [
            [item if type(item) in ATOMS else substitute(item, replace) for item in contents]
            for contents in self.contents
        ]
        try:
            self.write({number: new for number, new in enumerate(wanted) if differs(present[number], new)})
            yield wanted
        finally:
            self.write({number: present[number] for number in self.changes(present)})


def differs(old: list[Any], new: list[Any]) -> bool:
    if same(old, new):
        return False
    return len(old) != len(new) or not all(map(equal, old, new))


def equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (type(a) in ATOMS or type(a) is float) and a == b)
