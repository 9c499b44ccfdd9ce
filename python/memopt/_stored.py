"""An optimized module's parameters, buffers and gradients, whose values the runtime holds.

They act as tensors. An operator on one fetches the values, and stores them again if it writes. A view stays
a view of the stored values.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from memopt._composite import is_frozen_subclass
from memopt._errors import Error
from memopt._gradients import gradient_place
from memopt._mirrors import Original
from memopt._store import NARROW_TYPES, Store, keeping_precision
from memopt._ties import can_be_tied

View = Callable[[Tensor], Tensor]


NO_MEMORY = (
    "this tensor's data is that of an optimized module, and has no address\nhint: assign a clone() of it"
)


class Data:
    """What a tensor and its views share. If the tensor gets other data, they go on with the old values."""

    values: Tensor | None = None
    master: Tensor | None = None  # More precise ones, for the elements that have not changed since.
    strides: tuple[int, ...] | None = None  # Those that the views were made for, if `values` has others.


class StoredTensor(Tensor):
    store: Store
    key: str
    shared: Data
    views: tuple[View, ...] = ()  # They lead from the stored tensor to this one.

    @classmethod
    def shaped(cls, model: Tensor, device: torch.device, **attributes: Any) -> Self:
        with torch.inference_mode(False):  # Autograd links a view to its base in that mode too.
            layout = model.shape, model.stride(), model.storage_offset()
            made = Tensor._make_wrapper_subclass(cls, *layout, dtype=model.dtype, device=device)
        torch._C._set_storage_access_error_msg(made, NO_MEMORY)
        vars(made).update({"shared": Data()} | attributes)
        return made

    @staticmethod
    def like(tensor: Tensor, key: str, store: Store) -> "StoredTensor":
        kind = StoredParameter if isinstance(tensor, nn.Parameter) else StoredTensor
        if is_frozen_subclass(tensor):
            kind = composite_class(type(tensor))
        dense = torch.empty_like(tensor.data.as_subclass(Tensor), device="meta")
        made = kind.shaped(dense, store.device, **(vars(tensor) | {"store": store, "key": key}))
        if issubclass(kind, StoredParameter) and (made.is_floating_point() or made.is_complex()):
            # The caller's own code may use the parameter too, as a penalty on weights does.
            Tensor.register_post_accumulate_grad_hook(made.requires_grad_(), take_gradient)
        made.requires_grad_(tensor.requires_grad)
        return made

    def alias(
        self, model: Tensor, view: View | None = None, device: torch.device | None = None
    ) -> "StoredTensor":
        views = (*self.views, view) if view else self.views
        attributes = {"store": self.store, "key": self.key, "shared": self.shared, "views": views}
        return StoredTensor.shaped(model, device or self.device, **attributes)

    def view_in(self, whole: Tensor) -> Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    @property
    def is_in_store(self) -> bool:
        return self.shared.values is None

    def read_whole(self) -> Tensor:
        if (values := self.shared.values) is None:
            return self._read()
        if (strides := self.shared.strides) is None:
            return values.to("cpu", copy=True)
        return torch.empty_strided(values.shape, strides, dtype=values.dtype, device="cpu").copy_(values)

    def write_whole(self, value: Tensor) -> None:
        if self.shared.values is None:
            self._write(value)
        else:
            self.shared.values.copy_(value)
            self.shared.master = None

    def read_master(self) -> Tensor | None:
        """The whole in fp32, if it is kept more precisely than its type says."""
        if self.is_in_store:
            return self.store.read_master(self.key, self.dtype)
        return (
            None if (master := self.shared.master) is None else keeping_precision(master, self.read_whole())
        )

    def _read(self) -> Tensor:
        return self.store.read(self.key)

    def _write(self, value: Tensor) -> None:
        self.store.write(self.key, value)

    def mirror(self) -> Tensor:
        """A host tensor that stands for this one's memory: writes to either reach the other."""
        with self.store.turn, torch.inference_mode(False):
            if (values := self.shared.values) is None:
                return self.view_in(self._whole_mirror())
            if not values.is_cpu or (self.shared.strides and not self._shows_all):
                values = self.shared.values = self.read_whole()
                self.shared.strides = None
            return self.view_in(values)

    def _whole_mirror(self) -> Tensor:
        store, key = weakref.proxy(self.store), self.key  # A cycle would keep the budget taken.
        store.ties.pull([key])
        original = Original(
            key, lambda: store.model.tensor(key, None), lambda values: store.write_changes(key, values)
        )
        return store.mirrors.get(key, original)

    @property
    def is_whole(self) -> bool:
        return self.is_in_store and self._shows_all

    @property
    def _shows_all(self) -> bool:
        return all(view is Tensor.detach for view in self.views)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from memopt._operators import dispatch  # It needs this file's classes.

        return dispatch(op, args, kwargs or {})

    def _set_data(self, value: Tensor) -> None:
        # TRL narrows a quantized model's adapters this way. The type holds such values exactly.
        if value.shape == self.shape and self.dtype == torch.float32 and value.dtype in NARROW_TYPES:
            self.store.note_narrowing(self.key, value.dtype)
            value = value.detach().to(self.dtype)
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise Error(
                f"{self.key} cannot change its shape or type inside mem-opt\n"
                "hint: change the module before you optimize it, or its static_module()"
            )
        if (
            isinstance(value, StoredTensor)
            and value.shared is self.shared
            and value.is_whole
            and self.is_whole
        ):
            return
        if self.views or not self.is_in_store:  # Only this one gets other data.
            copy = torch.empty_like(self, device="cpu").copy_(value.detach())
            self.shared, self.views = Data(), ()
            self.shared.values = copy
            return
        with self.store.turn:
            self.leave_views_behind()
            master = value.read_master() if isinstance(value, StoredTensor) else None
            precise = (
                value.view_in(master) if isinstance(value, StoredTensor) and master is not None else value
            )
            self._write(precise.detach().to("cpu", copy=True))
            if not self.store.is_writing_at_once:
                self._share_with(value)

    def _share_with(self, value: Tensor) -> None:
        """This tensor has just got its values."""
        if isinstance(value, StoredTensor):
            memory = value._memory()
            if value._is_left_behind_by(self):  # It views the stored values again, which costs nothing.
                self.shared = value.shared
                self.shared.values = self.shared.master = self.shared.strides = None
        else:  # Eagerly, one on another device would have taken the tensor there.
            memory = value if value.device == self.device else None
        if memory is not None and can_be_tied(memory):
            self.store.ties.add(self.key, memory)
        del memory  # It must not count as a user.
        self.store.ties.note_assignment(self.key)

    def _memory(self) -> Tensor | None:
        """A plain tensor with which this one shares its values from now on."""
        with self.store.turn:
            values = self.store.ties.memory_of(self.key) if self.is_in_store else self.shared.values
            assert values is not None
            try:
                return self.view_in(values)
            except RuntimeError:  # Its strides allow no such view, so eager code has made a copy.
                return None

    def _is_left_behind_by(self, tensor: "StoredTensor") -> bool:
        is_same = type(self) is StoredTensor and (self.store, self.key) == (tensor.store, tensor.key)
        return is_same and not self.is_in_store and self._shows_all

    def leave_views_behind(self) -> None:
        """Comes before it gets other data. What shares its present values then keeps them."""
        with self.store.turn:
            memory = self._release_memory()
            old, self.shared = weakref.ref(self.shared), Data()
            if (data := old()) is not None:
                data.values, data.master = self._read() if memory is None else memory, self.read_master()
                data.strides = None if data.values.stride() == self.stride() else self.stride()

    def _release_memory(self) -> Tensor | None:
        """The plain tensor that has shared this one's values, if any."""
        self.store.mirrors.write_back(self.key)
        tied, mirror = self.store.ties.release(self.key), self.store.mirrors.release(self.key)
        return mirror if tied is None else tied

    data = property(Tensor.detach, _set_data)

    # Code that saves tensors, or looks for ties, goes by addresses.
    def data_ptr(self) -> int:
        return self.mirror().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.mirror().untyped_storage()

    def __dlpack__(self, **kwargs: Any) -> Any:
        """The host can share a mirror's memory. A GPU could only have a copy, which a write would miss."""
        if self.is_cpu:
            return self.mirror().__dlpack__(**kwargs)
        if not kwargs.get("copy"):
            raise Error(
                f"DLPack cannot share the memory of {self.key}, which mem-opt moves\n"
                "hint: export a clone() of it, and write with copy_()"
            )
        return self.detach().clone().__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return self.view_in(self.read_whole()).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.mirror().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain(self.mirror()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if (place := (place_of(self), self.key)) not in memo:
            memo[place] = self.read_whole()
        return self._plain(self.view_in(memo[place]))

    def _plain(self, value: Tensor) -> Tensor:
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.key} in mem-opt: {list(self.shape)}, {self.dtype}>"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)


class StoredParameter(StoredTensor, nn.Parameter):
    def _get_gradient(self) -> "StoredGradient | None":
        gradients = self.store.gradients
        if self.key not in gradients.names:
            return None
        generation = gradients.generation(self.key)
        if (known := vars(self).get("_gradient")) is None or known.generation != generation:
            known = vars(self)["_gradient"] = StoredGradient.shaped(
                self,
                self.device,
                store=self.store,
                key=self.key,
                generation=generation,
                whole_type=self.dtype,
            )
        return known

    def _set_gradient(self, value: Tensor | None) -> None:
        if value is None:
            self.store.gradients.clear(self.key)
        elif value is not self.grad:
            copy = value.to("cpu", copy=True)
            if self.grad is not None:
                old = weakref.ref(vars(self).pop("_gradient").shared)
                mirror = self.store.mirrors.release(gradient_place(self.key))
                if (data := old()) is not None:
                    data.values = self.grad.read_whole() if mirror is None else mirror
            self.store.gradients.write(self.key, copy)

    grad = _grad = property(_get_gradient, _set_gradient, lambda self: self._set_gradient(None))

    def _refuse_hook(self, *_: object) -> NoReturn:
        raise Error(
            f"a gradient hook on {self.key} would not be called\n"
            "hint: read or change its grad after backward, or put the hook on a module or an activation"
        )

    register_hook = register_post_accumulate_grad_hook = _refuse_hook


class StoredComposite(StoredParameter):
    """A frozen subclass of `nn.Parameter`. Its attributes are module state, and hold its parts."""

    __copy__ = None


OWN_ATTRIBUTES = "store", "key", "shared", "views", "_gradient"


@functools.cache
def composite_class(kind: type) -> Any:
    """Libraries tell a quantized weight by its class. What that class changes in a tensor is left out."""
    added = {name for base in kind.__mro__ if base not in nn.Parameter.__mro__ for name in vars(base)}
    own = {name for base in (StoredComposite, StoredParameter, StoredTensor) for name in vars(base)}
    names = {
        name: inspect.getattr_static(nn.Parameter, name) for name in added - own if hasattr(Tensor, name)
    }
    names = {name: value for name, value in names.items() if callable(value) or isinstance(value, property)}
    return types.new_class(kind.__name__, (StoredComposite, kind), exec_body=lambda body: body.update(names))


def take_gradient(parameter: Any) -> None:
    own = vars(torch._C.TensorBase)["grad"]
    parameter.store.gradients.add(parameter.key, own.__get__(parameter))
    own.__set__(parameter, None)


class StoredGradient(StoredTensor):
    generation: int
    whole_type: torch.dtype

    def alias(
        self, model: Tensor, view: View | None = None, device: torch.device | None = None
    ) -> StoredTensor:
        views = (*self.views, view) if view else self.views
        return StoredGradient.shaped(model, device or self.device, **(vars(self) | {"views": views}))

    def require_current(self) -> None:
        if self.is_in_store and self.generation != self.store.gradients.generation(self.key):
            raise Error(f"this gradient of {self.key} has been cleared\nhint: keep a clone() of it")

    def read_master(self) -> None:
        return None

    def _read(self) -> Tensor:
        self.require_current()
        return self.store.gradients.read(self.key).to(self.whole_type)

    def _write(self, value: Tensor) -> None:
        self.require_current()
        self.store.gradients.write(self.key, value)

    def _share_with(self, value: Tensor) -> None:
        """The update uses a gradient up, so it shares no memory."""

    def _memory(self) -> None:
        return None

    def _release_memory(self) -> Tensor | None:
        return self.store.mirrors.release(gradient_place(self.key))

    def _whole_mirror(self) -> Tensor:
        self.require_current()
        gradients, key, dtype = weakref.proxy(self.store.gradients), self.key, self.whole_type
        original = Original(
            f"{key}.grad",
            lambda: gradients.read(key).to(dtype) if key in gradients.names else None,
            lambda values: gradients.write(key, values),
        )
        return self.store.mirrors.get(gradient_place(key), original)


def place_of(tensor: StoredTensor) -> int:
    """Is the same for tensors that view the same values."""
    return id(tensor.shared)
