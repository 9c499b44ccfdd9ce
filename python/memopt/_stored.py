"""What an optimized module has in place of its parameters and buffers, whose values the runtime holds."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from memopt import _C
from memopt._errors import Error


class Store:
    """The runtime's model, as the module, its tensors and its optimizer share it."""

    model: _C.Model

    def __init__(self) -> None:
        self.optimizer: object = None  # Identifies the one whose moments the model holds.
        self.before_call: weakref.WeakMethod[Callable[[], None]] | None = None
        self._writes: dict[str, Tensor] | None = None
        self._updated: list[str] | None = None

    def call(self, batch: _C.Batch) -> Any:
        if self.before_call and (prepare := self.before_call()):
            prepare()
        return self.model.call(batch)

    def update_only(self, names: list[str]) -> None:
        if names != self._updated:
            self.model.update_only(names)
            self._updated = names

    def write(self, name: str, value: Tensor) -> None:
        if self._writes is None:
            self.model.load_state([(name, value.detach())])
        else:
            self._writes[name] = value.detach()

    @contextlib.contextmanager
    def writing_at_once(self) -> Iterator[None]:
        """The writes inside happen at the end, and only if nothing fails."""
        self._writes = {}
        try:
            yield
            self.model.load_state(list(self._writes.items()))
        finally:
            self._writes = None


class StoredTensor(Tensor):
    """Has a shape, a type and a device but no data. `copy_` sets the stored values."""

    store: Store
    key: str
    trained: bool

    @staticmethod
    def like(tensor: Tensor, key: str, store: Store, device: torch.device) -> "StoredTensor":
        kind = StoredParameter if isinstance(tensor, nn.Parameter) else StoredTensor
        made = Tensor._make_wrapper_subclass(
            kind, tensor.shape, dtype=tensor.dtype, device=device, requires_grad=tensor.requires_grad
        )
        vars(made).update(vars(tensor), store=store, key=key, trained=tensor.requires_grad)
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        lists = (value if isinstance(value, list | tuple) else [value] for value in args)
        candidates = itertools.chain(*lists, (kwargs or {}).values())
        stored = next(value for value in candidates if isinstance(value, StoredTensor))
        if op is torch.ops.aten.detach.default:
            alias = Tensor._make_wrapper_subclass(
                StoredTensor, stored.shape, dtype=stored.dtype, device=stored.device
            )
            vars(alias).update(store=stored.store, key=stored.key, trained=False)
            return alias
        if op is torch.ops.aten.copy_.default and not isinstance(args[1], StoredTensor):
            stored.store.write(stored.key, args[1].expand(stored.shape))
            return stored
        stored._refuse_use()

    def _refuse_use(self, *_: object, **__: object) -> NoReturn:
        raise Error(
            f"the values of {self.key} are inside mem-opt, where only the whole model can use them\n"
            "hint: read them with the model's state_dict() or static_module(), and set them with copy_()"
        )

    def _refuse_gradient(self, *_: object) -> NoReturn:
        raise Error(
            f"the gradient of {self.key} is inside mem-opt, out of reach of torch's optimizers and of "
            "clip_grad_norm_\nhint: use memopt.AdamW(model.parameters(), clip=...), and read its grad_norm"
        )

    grad = property(_refuse_gradient, _refuse_gradient)
    data = property(Tensor.detach, _refuse_use)
    register_hook = register_post_accumulate_grad_hook = _refuse_gradient
    __deepcopy__ = __reduce_ex__ = tolist = numpy = _refuse_use

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.key} in mem-opt: {list(self.shape)}, {self.dtype}>"


class StoredParameter(StoredTensor, nn.Parameter):
    pass
