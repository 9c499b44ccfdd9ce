"""A checkpoint's part for attributes that forward has changed, and buffers that the caller has replaced."""

import contextlib
import io
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from memopt._errors import Error
from memopt._plain import NotPlainError, Packed, is_plain, pack, unpack
from memopt._sources._snapshot import ITEM, VARIABLE, Snapshot, dotted, is_record
from memopt._sources._variables import MISSING
from memopt._stored import StoredTensor

VERSION = 1


class NotInCheckpoint:
    """Stands for an attribute's value. Forward may replace it, but not use it."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise Error(
            f"forward changes {self._place}, and the checkpoint could not hold its value\n"
            "hint: save it yourself, and assign it after load_checkpoint"
        )

    __bool__ = __call__ = __contains__ = __getitem__ = __setitem__ = __iter__ = __len__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and torch probe for these.
            raise AttributeError(name)
        self._refuse()


def parent(place: str) -> str:
    return place.rpartition(".")[0]


def has_members(owner: object) -> bool:
    return isinstance(owner, nn.Module | dict) or is_record(owner)


def entry_of(owner: object, name: str) -> tuple[dict[Any, Any], object]:
    """Hooks lie in a dict, by their numbers."""
    return (owner, int(name) if name.isdigit() else name) if isinstance(owner, dict) else (vars(owner), name)


def member(owner: object, name: str) -> Any:
    if isinstance(owner, nn.Module):
        return getattr(owner, name, MISSING)
    if not has_members(owner):
        return MISSING
    names, key = entry_of(owner, name)
    return names.get(key, MISSING)


def is_unset(value: object) -> bool:
    return value is MISSING or value is None or value is False


def packed_or_none(value: object) -> Packed | None:
    try:
        return pack(value)
    except NotPlainError:
        return None


def can_unpack(packed: Packed | None, present: object) -> bool:
    with contextlib.suppress(NotPlainError):
        if packed:
            unpack(packed, present, in_place=False)
            return True
    return False


def derived_places(root: nn.Module) -> set[str]:
    """An RNN lists its weights anew when they are replaced."""
    paths = [path for path, part in root.named_modules() if isinstance(part, nn.RNNBase)]
    return {dotted(path, name) for path in paths for name in ("_flat_weights", "_flat_weight_refs")}


class ChangedAttributes:
    def __init__(self, root: nn.Module, notice: Callable[[str], None]) -> None:
        self._root, self._notice = weakref.ref(root), notice
        self._first: dict[str, Any] = {}  # Copies, where a checkpoint could hold the value.
        self._originals: dict[str, object] = {}  # The objects among those, which the caller may hold too.
        self._groups: set[frozenset[str]] = set()  # Changed together, so resumed together or not at all.
        self._changed: set[str] = set()
        self._recurring: set[str] = set()  # Changed by several calls, so not set up by a first call alone.
        self._latest: dict[
            bool, set[str]
        ] = {}  # Changed by the last call in training mode, and in the other.
        self._loaded: dict[str, Any] = {}
        self._buffers = dict(root.named_buffers(remove_duplicate=False))

    def _get(self, place: str) -> Any:
        if not place:
            return self._root()
        path, _, name = place.rpartition(".")
        if (value := member(self._get(path), name)) is MISSING and name.endswith("]"):
            container, _, number = place[:-1].rpartition("[")
            modules = Snapshot(self._root()).unregistered.get(container, [])
            return {str(index): each for index, each in enumerate(modules)}.get(number, MISSING)
        return value

    def _is_hook(self, place: str) -> bool:
        return isinstance(self._get(parent(place)), dict)

    def _module_of(self, place: str) -> str:
        path = parent(place)
        return path if not path or isinstance(self._get(path), nn.Module) else self._module_of(path)

    def note_call(self, places: set[str]) -> bool:
        """A call has changed these. Returns whether there are some, and no call has changed just these."""
        self._latest[self._get("").training] = places
        self._recurring |= self._changed & places
        self._changed |= places
        return bool(places) and frozenset(places) not in self._groups

    def will_change(self, places: set[str]) -> None:
        self._groups.add(frozenset(places))
        for place in places - self._first.keys():
            value = self._get(place)
            packed = packed_or_none(value)
            self._first[place] = unpack(packed, value, in_place=False) if packed else value
            if packed and not is_plain(value) and value is not MISSING:
                self._originals[place] = value

    def _note_replaced_buffers(self) -> None:
        for place, stored in self._buffers.items():
            if self._get(place) is not stored and place not in self._changed:
                self._first.setdefault(place, stored)
                self._groups.add(frozenset([place]))

    def save(self) -> bytes:
        self._note_replaced_buffers()
        plain, groups = {}, []
        lost: set[str] = set()
        for group in self._groups:
            lost.update(place for place in group if place.startswith((VARIABLE, ITEM)))
            for values in self._split_by_flag(self._values(group)):
                if is_plain(values):
                    plain.update(values)
                else:
                    groups.append(self._entries(values))
                    lost.update(place for place, entry in groups[-1].items() if entry["packed"] is None)
        if lost := {place for place in lost if not self._is_hook(place)}:
            self._notice(f"forward changes {min(lost)}, which a checkpoint cannot hold")
        if not plain and not groups:
            return b""
        torch.save({"version": VERSION, "attributes": plain, "groups": groups}, file := io.BytesIO())
        return file.getvalue()

    def _values(self, places: frozenset[str]) -> dict[str, object]:
        """Those that are gone are left out, unless forward has deleted them from a module or an object."""
        values = {}
        for place in places:
            value = self._get(place)
            if value is MISSING and (self._is_hook(place) or not has_members(self._get(parent(place)))):
                continue
            if not isinstance(value, StoredTensor) and not (value is MISSING is self._first[place]):
                values[place] = value
        return values

    def _flags(self, values: dict[str, object]) -> set[str]:
        """What a call sets to tell later ones that its set-up is done."""
        once = (place for place in values.keys() - self._recurring if not self._is_hook(place))
        return {place for place in once if values[place] is True}

    def _split_by_flag(self, values: dict[str, object]) -> list[dict[str, object]]:
        """One call may run several set-ups. A place belongs to the nearest module above it with a flag."""
        flagged = {"", *map(self._module_of, self._flags(values))}
        parts: dict[str, dict[str, object]] = {}
        for place, value in values.items():
            path = parent(place)
            while path not in flagged:
                path = parent(path)
            parts.setdefault(path, {})[place] = value
        return list(parts.values())

    def _entries(self, values: dict[str, object]) -> dict[str, dict[str, Any]]:
        """`recurs` marks what the next call cannot be trusted to set up again."""
        once, flags = values.keys() - self._recurring, self._flags(values)
        replaced = {place for place in once - flags if not is_unset(self._first[place])}
        packed = {place: packed_or_none(value) for place, value in values.items()}
        if not any(once & places for places in self._latest.values()):  # A later call has left them alone.
            may_be_periodic = once != values.keys() and not flags
            once -= replaced if may_be_periodic else set()
        elif any(map(self._is_hook, once)) or (flags and any(callable(values[place]) for place in once)):
            once -= replaced
            if any(packed[place] for place in replaced):  # A counter, or what the set-up would change again?
                once -= flags
                packed |= dict.fromkeys(flags)
        else:
            once = set()
        return {
            place: {
                "packed": packed[place],
                "in_place": place in self._originals and value is self._originals[place],
                "recurs": place not in once,
            }
            for place, value in values.items()
        }

    def read(self, saved: bytes) -> None:
        """Changes nothing yet, since the rest of the checkpoint may still be refused."""
        loaded = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True) if saved else None
        if loaded is not None and (not isinstance(loaded, dict) or loaded.get("version") != VERSION):
            raise ValueError("the checkpoint's attributes are from another kind of model, or a newer mem-opt")
        self._loaded = loaded or {}

    def restore(self) -> None:
        loaded, self._loaded = self._loaded, {}
        plain, groups = loaded.get("attributes", {}), loaded.get("groups", [])
        self._note_replaced_buffers()
        later = {place: self._get(place) for group in groups for place in group}
        for place, value in reversed(self._first.items()):  # An object may have been replaced after a field.
            self._set(place, self._as_at_first(place, value))
        self._groups, self._changed, self._recurring, self._latest = set(), set(), set(), {}
        for group in groups:
            self._restore_group(group, later)
        for place, value in plain.items():
            self.will_change({place})
            self._load(place, value)

    def _as_at_first(self, place: str, first: object) -> object:
        if (packed := packed_or_none(first)) is None:
            return first
        original = self._originals.get(place, MISSING)
        in_place = original is not MISSING and can_unpack(packed, original)
        return unpack(packed, original if in_place else first, in_place=in_place)

    def _restore_group(self, group: dict[str, dict[str, Any]], later: dict[str, Any]) -> None:
        """What only one call sets up and cannot be rebuilt, such as a function, is left to the next call."""
        examples = {  # Values that have its classes: the first one, or else the one before the load.
            place: [each for each in (self._get(place), later[place]) if can_unpack(entry["packed"], each)]
            for place, entry in group.items()
        }
        if lacking := [place for place, entry in group.items() if not (examples[place] or entry["recurs"])]:
            if saved := [place for place in lacking if group[place]["packed"]]:  # The save told of the rest.
                self._notice(f"forward changes {min(saved)}, which this module cannot take from a checkpoint")
            group = {place: entry for place, entry in group.items() if entry["recurs"]}
        self.will_change(set(group))
        for place, entry in group.items():
            if entry["recurs"]:
                self._recurring.add(place)
            if examples[place]:
                self._load(place, unpack(entry["packed"], examples[place][0], in_place=entry["in_place"]))
            else:
                self._load(place, NotInCheckpoint(place))

    def _load(self, place: str, value: object) -> None:
        """A field is of no use without the object that had it."""
        if has_members(self._get(path := parent(place))):
            self._set(place, value)
        else:
            self.will_change({path})
            self._recurring.add(path)
            self._load(path, NotInCheckpoint(path))

    def _set(self, place: str, value: object) -> None:
        path, _, name = place.rpartition(".")
        owner = self._get(path)
        if isinstance(owner, nn.Module):
            if value is not MISSING:
                setattr(owner, name, value)
            elif hasattr(owner, name):
                delattr(owner, name)
        elif has_members(owner):
            names, key = entry_of(owner, name)
            names[key] = value
            if value is MISSING:
                del names[key]
