"""The tensors of an eager module that the runtime stores: its parameters, its buffers and their parts.

Each has two forms. The optimized module holds a `StoredTensor`. During a pass, a *leaf* takes its place: a
tensor of the original's class, to which the runtime gives a stand-in's data.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._composite import TRAINED_WRAPPER, is_wrapper, parts_of
from memopt._errors import Error
from memopt._sources import _bitsandbytes
from memopt._sources._patches import ON_NEW_DATA
from memopt._store import Store
from memopt._stored import OWN_ATTRIBUTES, StoredComposite, StoredTensor

HAS_HOOK = "has a gradient hook, which mem-opt would not call\nhint: remove the hook"


class ModelTensors:
    def __init__(self, module: nn.Module, store: Store) -> None:
        self._store = store
        self.leaves: dict[str, Tensor] = {}  # By their keys.
        self.stored: dict[int, StoredTensor] = {}  # By their leaves' ids.
        self.parameters: list[tuple[str, Tensor]] = []  # The leaves under each of their names.
        self.buffers: list[tuple[str, Tensor]] = []
        self._replacements: dict[int, Tensor] = {}
        self._composites: list[tuple[Tensor, StoredComposite]] = []
        self._quantized: set[str] = set()  # The keys of the parts, and of the tensors that have some.
        for named, own in (module.named_parameters, self.parameters), (module.named_buffers, self.buffers):
            for name, tensor in named(remove_duplicate=False):
                if is_wrapper(tensor) and tensor.requires_grad:
                    raise Error(f"{name}, a {type(tensor).__name__}, {TRAINED_WRAPPER}")
                if not is_wrapper(tensor):
                    own.append((name, self._add(name, tensor)))
        self._add_parts(module)

    def _add(self, name: str, tensor: Tensor) -> Tensor:
        """Returns the leaf."""
        if id(tensor) not in self._replacements:
            leaf = self.leaves[name] = make_leaf(name, tensor)
            stored = self.stored[id(leaf)] = StoredTensor.like(tensor, name, self._store)
            self._replacements[id(tensor)] = stored
            ON_NEW_DATA[leaf] = functools.partial(self._store.ties.note_assignment_in_pass, name)
            if isinstance(stored, StoredComposite):
                self._composites.append((leaf, stored))
                vars(leaf).clear()
        return self.leaves[self._replacements[id(tensor)].key]  # type: ignore[attr-defined]

    def _add_parts(self, module: nn.Module) -> None:
        named = [*module.named_parameters(), *module.named_buffers()]
        parts = []
        for name, tensor in named:
            if own := list(parts_of(name, tensor)):
                self._quantized.add(name)
                parts += own
        parts += _bitsandbytes.scales_in_layers(module)
        known = {place_of(tensor): tensor for _, tensor in named if parts and not is_wrapper(tensor)}
        for name, part in parts:
            if id(part) in self._replacements:
                continue
            if (first := known.setdefault(place_of(part), part)) is not part:
                self._replacements[id(part)] = self._replacements[id(first)].detach()
                continue
            # The runtime may keep an fp32 matrix among the parameters as a rounded copy, but never a buffer.
            may_be_rounded = part.dtype == torch.float32 and part.dim() >= 2
            (self.buffers if may_be_rounded else self.parameters).append((name, self._add(name, part)))
            self._quantized.add(name)

    def take_replacements(self) -> dict[int, Tensor]:
        """The stored tensors by the ids of the originals, which only mean something while those exist."""
        replacements, self._replacements = self._replacements, {}
        return replacements

    @contextlib.contextmanager
    def sharing_attributes(self) -> Iterator[None]:
        """For a pass. The runtime holds the leaves, so a lasting link to the module would keep that alive."""
        try:
            for leaf, stored in self._composites:
                leaf.__dict__ = vars(stored)
            yield
        finally:
            for leaf, _ in self._composites:
                leaf.__dict__ = {}

    def on_host(self, only_rank0: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Copies of the originals' classes, by their keys. What is quantized keeps its type."""
        values = self._read_all(only_rank0, dtype)
        for stored in self.stored.values():
            key, value = stored.key, values[stored.key].detach()
            if key in self._quantized and only_rank0 and stored.numel() == 1:
                value = self._store.read(key)  # bitsandbytes' `state_dict` reads it on every rank.
            elif key in self._quantized and value.dtype != stored.dtype:
                value = self._store.read(key).to(value.device)
            is_trained = isinstance(stored, nn.Parameter) and stored.requires_grad
            values[key] = like(self.leaves[key], value, requires_grad=is_trained)
        return values

    def _read_all(self, only_rank0: bool, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """The runtime reads them faster all at once, but may meanwhile hold each in two forms."""
        store = self._store
        size = sum(
            each.numel() * max(each.itemsize, (dtype or each.dtype).itemsize) for each in self.stored.values()
        )
        if store.is_sharded or store.spill.has_room_for(2 * size):
            return store.weights(only_rank0, dtype)
        return {key: store.spill.keep(store.model.tensor(key, dtype)) for key in self.leaves}

    def give_attributes(self, values: dict[str, Tensor]) -> None:
        """Gives those copies the attributes that the stored tensors have now."""
        for _, stored in self._composites:
            attributes = {name: value for name, value in vars(stored).items() if name not in OWN_ATTRIBUTES}
            vars(values[stored.key]).update(attributes)


def place_of(tensor: Tensor) -> Hashable:
    """Is the same for tensors that view one memory in one way."""
    return (
        tensor.untyped_storage()._cdata,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def like(tensor: Tensor, data: Tensor, *, requires_grad: bool) -> Tensor:
    """Keeps the class and the attributes, since a subclass may decode its data in `__torch_function__`."""
    made = Tensor._make_subclass(type(tensor), data, requires_grad)
    vars(made).update(vars(tensor))
    return made


def make_leaf(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, StoredTensor):
        raise Error("this module is already optimized\nhint: optimize its static_module()")
    if nn.parameter.is_lazy(tensor):
        raise Error(f"{name} has no shape yet\nhint: call the module once before you optimize it")
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        raise Error(f"{name} {HAS_HOOK}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Error(
            f"{name} is a {type(tensor).__name__}, which does not name the tensors that hold its data\n"
            "hint: give its class __tensor_flatten__ and __tensor_unflatten__, or use plain tensors"
        )
    data = tensor.detach().clone() if tensor.is_inference() else tensor.data
    if data.is_meta:
        data = _C.placeholder(data)
    return like(tensor, data, requires_grad=isinstance(tensor, nn.Parameter) and tensor.requires_grad)
