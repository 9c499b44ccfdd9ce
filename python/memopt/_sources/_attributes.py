"""A checkpoint's part for attributes that forward has changed, and buffers that the caller has replaced."""

import contextlib
import io
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from memopt._errors import Error
from memopt._plain import NotPlainError, Packed, is_plain, pack, unpack
from memopt._sources._kept import KeptTensors
from memopt._sources._places import assign, has_members, is_hook, parent, value_at
from memopt._sources._set_up import Entries, SetUp, is_unset
from memopt._sources._snapshot import ITEM, VARIABLE, Snapshot, dotted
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


def number_or_none(value: Any) -> float | None:
    return value if type(value) in (int, float) else None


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
    def __init__(self, root: nn.Module, notice: Callable[[str], None], written: set[str]) -> None:
        self._root, self._notice = weakref.ref(root), notice
        self._first: dict[str, Any] = {}  # Copies, where a checkpoint could hold the value.
        self._originals: dict[str, object] = {}  # The objects among those, which the caller may hold too.
        # The places that calls have changed together, each with its number before the first such call.
        self._groups: dict[frozenset[str], dict[str, float | None]] = {}
        self._changed: set[str] = set()
        self._recurring: set[str] = set()  # Changed by several calls, so not set up by a first call alone.
        self.set_ups: list[SetUp] = []  # Those that have not run since the load.
        self.kept = KeptTensors(root)
        self._written = written  # A trial run after a load must undo its writes to these stored tensors.
        self._loaded: dict[str, Any] = {}
        self._buffers = dict(root.named_buffers(remove_duplicate=False))

    def _get(self, place: str) -> Any:
        return value_at(self._root(), place)

    def _set(self, place: str, value: object) -> None:
        assign(self._root(), place, value)

    def note_call(self, places: set[str]) -> bool:
        """A call has changed these. Returns whether no call has changed just these before."""
        self._recurring |= self._changed & places
        self._changed |= places
        return frozenset(places) not in self._groups

    def will_change(self, places: set[str]) -> None:
        self._add_group({place: number_or_none(self._get(place)) for place in places})

    def _add_group(self, before: dict[str, float | None]) -> None:
        self._groups[frozenset(before)] = before
        for place in before.keys() - self._first.keys():
            value = self._get(place)
            packed = packed_or_none(value)
            self._first[place] = unpack(packed, value, in_place=False) if packed else value
            if packed and not is_plain(value) and value is not MISSING:
                self._originals[place] = value

    def _note_replaced_buffers(self) -> None:
        for place, stored in self._buffers.items():
            if self._get(place) is not stored and place not in self._changed:
                self._first.setdefault(place, stored)
                self._groups[frozenset([place])] = {place: None}

    def save(self) -> bytes:
        self._note_replaced_buffers()
        plain, groups = {}, []
        for set_up in self._waiting_set_ups():
            groups.append(set_up.entries | self._entries(self._values(set_up.restored), set_up.restored))
        lost: set[str] = set()
        for group, before in self._groups.items():
            lost.update(place for place in group if place.startswith((VARIABLE, ITEM)))
            if is_plain(values := self._values(group)):
                plain.update(values)
            else:
                groups.append(self._entries(values, before))
                lost.update(place for place, entry in groups[-1].items() if entry["packed"] is None)
        if lost := {place for place in lost if not is_hook(self._root(), place)}:
            self._notice(f"forward changes {min(lost)}, which a checkpoint cannot hold")
        if not plain and not groups:
            return b""
        contents = {"version": VERSION, "attributes": plain, "groups": groups, "written": self._written}
        torch.save(contents, file := io.BytesIO())
        return file.getvalue()

    def _values(self, places: Iterable[str]) -> dict[str, object]:
        """One that is gone counts only if forward has deleted it from a module or an object."""
        values = {}
        for place in places:
            if (value := self._get(place)) is MISSING:
                has_owner = has_members(self._get(parent(place))) and not is_hook(self._root(), place)
                if not has_owner or self._first[place] is MISSING:
                    continue
            if not isinstance(value, StoredTensor):
                values[place] = value
        return values

    def _entries(self, values: dict[str, object], before: dict[str, float | None]) -> Entries:
        return {place: self._entry(place, value, before[place]) for place, value in values.items()}

    def _entry(self, place: str, value: object, before: float | None) -> dict[str, Any]:
        is_first = place in self._originals and value is self._originals[place]
        packed, recurs = packed_or_none(value), place in self._recurring
        inside = [] if packed or recurs else self.kept.inside(value)
        tensors = [each.detach().to("cpu", copy=True) for each in inside]
        return {
            "packed": packed,
            "in_place": is_first,
            "recurs": recurs,
            "tensors": tensors,
            "before": before,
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
        self._reset(set(self._first))
        self._groups, self._changed, self._recurring, self.set_ups = {}, set(), set(), []
        self._written.update(loaded.get("written", ()))
        for group in groups:
            self._restore_group(group, later)
        for place, value in plain.items():
            self.will_change({place})
            self._load(place, value)
        for set_up in self.set_ups:
            set_up.note_values(self._get(""))

    def _reset(self, places: set[str]) -> None:
        for place, value in reversed(self._first.items()):  # An object may have been replaced after a field.
            if place in places:
                self._set(place, self._as_at_first(place, value))

    def _as_at_first(self, place: str, first: object) -> object:
        if (packed := packed_or_none(first)) is None:
            return first
        original = self._originals.get(place, MISSING)
        in_place = original is not MISSING and can_unpack(packed, original)
        return unpack(packed, original if in_place else first, in_place=in_place)

    def _restore_group(self, group: Entries, later: dict[str, Any]) -> None:
        examples = {  # Values that have its classes: the first one, or else the one before the load.
            place: [each for each in (self._get(place), later[place]) if can_unpack(entry["packed"], each)]
            for place, entry in group.items()
        }
        if lacking := {place for place, entry in group.items() if not (examples[place] or entry["recurs"])}:
            self.set_ups.append(set_up := SetUp(self._get(""), group, lacking))
            group = {place: group[place] for place in set_up.restored}
        self._add_group({place: entry["before"] for place, entry in group.items()})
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

    def _waiting_set_ups(self) -> list[SetUp]:
        for set_up in self.set_ups:
            set_up.forget_assigned(self._get(""))
        self.set_ups = [set_up for set_up in self.set_ups if set_up.entries]
        return [set_up for set_up in self.set_ups if set_up.needs_trial]

    def set_up_again(self, kind: Hashable, try_out: Callable[[], dict[str, object]]) -> None:
        """Before the first call of each kind. `try_out` runs it, and returns what it would have changed."""
        for set_up in [each for each in self.set_ups if each.needs_trial and kind not in each.tried]:
            if set_up not in self._waiting_set_ups():
                continue
            present = Snapshot(self._root())
            try:
                self._go_back_to(set_up)
                made = try_out()
            finally:
                present.restore()
            set_up.tried.add(kind)
            for each in dict.fromkeys([set_up, *self.set_ups]):  # The run may have made others' too.
                self._take(each, made)
            self._mark_unmade(set_up)

    def _go_back_to(self, set_up: SetUp) -> None:
        """Leaves out `requires_grad`, which no snapshot restores."""
        places = set(set_up.restored).union(*(each.left for each in self.set_ups))
        places = {place for place in places if not place.endswith(".requires_grad")}
        self._reset(places)
        for place, before in set_up.restored.items():
            if before is not None:
                self._set(place, before)

    def _take(self, set_up: SetUp, made: dict[str, object]) -> None:
        """What the trial run has made gives the classes for the saved values, or stands in for them."""
        taken = set_up.take(made)
        for place in taken.keys() & self._recurring:  # Later calls changed its fields, which would be lost.
            if not taken[place]["packed"]:
                del taken[place]
        if taken:
            self._add_group({place: number_or_none(self._get(place)) for place in taken} | set_up.restored)
            self._changed |= taken.keys()
            self._recurring -= taken.keys()
        for place, entry in taken.items():
            value = entry.get("made", self._get(place))
            if can_unpack(entry["packed"], value):
                value = unpack(entry["packed"], value, in_place=False)
            self.kept.fill(value, entry["tensors"])
            self._set(place, value)
        set_up.note_values(self._get(""))

    def _mark_unmade(self, set_up: SetUp) -> None:
        unmade = (set_up.lacking - set_up.hooks) & set_up.entries.keys()
        if set_up.restored and not set_up.guards & set_up.entries.keys():  # A counter may guard these.
            for place in unmade:
                if set_up.hooks and is_unset(self._get(place)):  # A handle may be what guards them.
                    continue
                self._first.setdefault(place, self._get(place))
                self._set(place, NotInCheckpoint(place))
        # The save has told of the others.
        if saved := [place for place in unmade if set_up.entries[place]["packed"]]:
            self._notice(f"forward changes {min(saved)}, which this module cannot take from a checkpoint")
        set_up.note_values(self._get(""))
