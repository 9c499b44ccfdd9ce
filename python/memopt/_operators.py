"""Runs torch's operators on stored tensors, outside the model's calls."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from memopt._errors import Error
from memopt._store import keeping_precision
from memopt._stored import StoredGradient, StoredTensor, place_of

aten = torch.ops.aten
TAKE_ONLY_SHAPES = frozenset(
    getattr(aten, name)
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
)
SINGLE = {
    aten._foreach_copy_: aten.copy_.default,
    aten._foreach_zero_: aten.zero_.default,
    aten._foreach_mul_: aten.mul_.Tensor,
    aten._foreach_div_: aten.div_.Tensor,
}
OVERWRITE = frozenset({aten.zero_.default, aten.fill_.Scalar, aten.normal_.default, aten.uniform_.default})
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_
ON_HOST = contextvars.ContextVar("on_host", default=False)


@contextlib.contextmanager
def new_tensors_on_host() -> Iterator[None]:
    """Meanwhile `zeros_like` and its kin give a host tensor for a stored one."""
    token = ON_HOST.set(True)
    try:
        yield
    finally:
        ON_HOST.reset(token)


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if op.overloadpacket is UNSCALE:
        return unscale(*args)
    if op.__name__.startswith("_foreach_"):
        return one_by_one(op, args, kwargs)
    if isinstance(first, StoredTensor):
        if op.is_view:  # In inference mode, `to` and `reshape` come here too, and they may copy.
            made = op.decompose(*args, **kwargs)
            return make_views(op, first, args[1:], kwargs) if made is NotImplemented else made
        if op.overloadpacket in TAKE_ONLY_SHAPES:
            device = kwargs.get("device") or ("cpu" if ON_HOST.get() else first.device)
            return op(on_meta(first), *args[1:], **(kwargs | {"device": device}))
        if torch.Tag.inplace_view in op.tags:
            raise Error(f"{op} would change the layout of {first.key} inside mem-opt\nhint: use it on a copy")
        if first.is_whole and op in OVERWRITE and not isinstance(first, StoredGradient):
            blank = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="cpu")
            first.write_whole(op(blank, *args[1:], **kwargs))
            return first
        if first.is_whole and not kwargs and change_cheaply(op, first, *args[1:]):
            return first
    return run_on_copies(op, args, kwargs)


def on_meta(tensor: Tensor) -> Tensor:
    room = (
        tensor.storage_offset()
        + sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        + 1
    )
    return torch.empty(room, dtype=tensor.dtype, device="meta").as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def make_views(op: Any, tensor: StoredTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is aten.detach.default:
        return tensor.alias(tensor, Tensor.detach)
    made = op(on_meta(tensor), *args, **kwargs)
    if isinstance(made, Tensor):
        return tensor.alias(made, lambda whole: op(whole, *args, **kwargs))

    def part(index: int, whole: Tensor) -> Tensor:
        return op(whole, *args, **kwargs)[index]

    return [tensor.alias(each, functools.partial(part, index)) for index, each in enumerate(made)]


def change_cheaply(op: Any, tensor: StoredTensor, operand: Any = None, *_: Any) -> bool:
    """Does what needs no copy of the old values, and returns whether it did."""
    if op is aten.copy_.default:
        if not isinstance(operand, StoredTensor):
            tensor.write_whole(operand.expand(tensor.shape))
        elif not is_same_tensor(tensor, operand):
            tensor.write_whole(operand.view_in(operand.read_whole()).expand(tensor.shape))
        return True
    if not isinstance(tensor, StoredGradient):
        return False
    tensor.require_current()
    is_number = isinstance(operand, int | float) or (type(operand) is Tensor and operand.numel() == 1)
    if op is aten.zero_.default:
        tensor.store.gradients.zero(tensor.key)
    elif op.overloadpacket is aten.mul_ and is_number:
        tensor.store.gradients.scale(tensor.key, float(operand))
    elif op.overloadpacket is aten.div_ and is_number and float(operand) != 0:
        tensor.store.gradients.scale(tensor.key, 1 / float(operand))
    else:
        return False
    return True


def is_same_tensor(whole: StoredTensor, other: StoredTensor) -> bool:
    return other.is_whole and place_of(whole) == place_of(other)


def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """For `GradScaler`."""
    stored = [each for each in gradients if isinstance(each, StoredGradient)]
    for store in {each.store for each in stored}:
        store.gradients.note_grad_scaler()
        if not store.gradients.are_finite({each.key for each in stored if each.store is store}):
            found_inf.fill_(1)
    for gradient in stored:
        gradient.mul_(inverse_scale)
    if others := [each for each in gradients if not isinstance(each, StoredGradient)]:
        UNSCALE(others, found_inf, inverse_scale)


def one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """So that only one of the tensors is fetched at a time."""
    single = SINGLE.get(op.overloadpacket)
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = [[each[index]] if isinstance(each, list | tuple) else each for each in args]
        first, *rest = (each[0] if isinstance(each, list) else each for each in own)
        is_whole = isinstance(first, StoredTensor) and first.is_whole
        if not (single and is_whole and not kwargs and change_cheaply(single, first, *rest)):
            results += run_on_copies(op, own, kwargs) or []
    return results if op._schema.returns else None


def run_on_copies(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """On the host, unless another operand is elsewhere."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    stored = [each for each in tensors if isinstance(each, StoredTensor)]
    elsewhere = (each.device for each in tensors if not isinstance(each, StoredTensor) and not each.is_cpu)
    is_transfer = op in (aten.copy_.default, aten._to_copy.default)
    where = torch.device("cpu") if is_transfer else next(elsewhere, torch.device("cpu"))
    wholes = {place: each.read_whole().to(where) for place, each in {place_of(e): e for e in stored}.items()}
    copies = {id(each): each.view_in(wholes[place_of(each)]) for each in stored}
    own_args, own_kwargs = tree_map_only(StoredTensor, lambda each: copies[id(each)], (args, kwargs))
    result = op(*own_args, **own_kwargs)

    given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
    changed = [
        given.get(formal.name)
        for formal in op._schema.arguments
        if formal.alias_info and formal.alias_info.is_write
    ]
    if op.namespace == "c10d":  # These schemas do not tell what is written.
        changed = [args[0]]
        work: Any = tree_leaves(result)[-1]
        work.wait()
    elif "batch_norm" in op.__name__ and given.get("training"):
        changed = [given.get("running_mean"), given.get("running_var")]
    for each in tree_leaves(changed):
        if isinstance(each, StoredTensor):
            write_changes(each, wholes[place_of(each)].cpu())
    originals = {id(copies[id(each)]): each for each in stored} | {id(each): each for each in tensors}
    device = kwargs.get("device") or (stored[0].device if stored and where.type == "cpu" else where)
    return tree_map_only(
        Tensor, lambda each: originals[id(each)] if id(each) in originals else each.to(device), result
    )


def write_changes(tensor: StoredTensor, whole: Tensor) -> None:
    is_scaled = isinstance(tensor, StoredGradient) and tensor.is_in_store and tensor.store.skips_overflows
    if is_scaled and not tensor.store.gradients.are_finite({tensor.key}):
        return  # A clamp must not hide the overflow from the update.
    master = tensor.read_master()  # Elements that stay as they were keep its precision.
    tensor.write_whole(whole if master is None else keeping_precision(master, whole))
