"""The few changes to torch and transformers that outlast a call. Each does nothing for other models."""

import contextlib
import functools
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from memopt import _C
from memopt._adamw import AdamW
from memopt._errors import Error
from memopt._kinds import is_fused
from memopt._operators import new_tensors_on_host
from memopt._optimizers import Adopted, adopt
from memopt._sources._call import CACHES
from memopt._sources._patching import Patches
from memopt._sources._pointers import REFUSAL
from memopt._sources._source import Source
from memopt._store import Store
from memopt._stored import StoredGradient, StoredParameter, StoredTensor

ORIGINALS = WeakIdKeyDictionary()  # For each parameter that has been copied, a reference to the store.
CACHE_OWNERS = WeakIdKeyDictionary()  # For each key-value cache, a reference to the source that filled it.
TORCHAO_QUANTIZER = "transformers.quantizers.quantizer_torchao"
LIGHTNING_MOVERS = "lightning.fabric.utilities.optimizer", "lightning_fabric.utilities.optimizer"


def wrap(owner: Any, name: str, new: Callable[..., Any]) -> None:
    """`new` gets the old function before the arguments."""
    old = getattr(owner, name)
    setattr(owner, name, functools.wraps(old)(lambda *args, **kwargs: new(old, *args, **kwargs)))


def install(original: Iterable[nn.Parameter], store: Store) -> None:
    for parameter in original:
        ORIGINALS[parameter] = weakref.ref(store)
    install_in_torch()
    if TORCHAO_QUANTIZER in sys.modules and "torchao" in sys.modules:
        install_in_torchao_quantizer()
    if store.is_sharded and "transformers" in sys.modules and importlib.util.find_spec("accelerate"):
        install_in_trainer()


@functools.cache
def install_in_torch() -> None:
    # An optimizer has no other hook that comes before its `load_state_dict`.
    wrap(Optimizer, "add_param_group", add_param_group)
    wrap(torch.optim.Adagrad, "__init__", make_state_on_host)
    register_optimizer_step_pre_hook(refuse_original)
    wrap(torch.nn.utils.clip_grad, "_get_total_norm", get_total_norm)
    wrap(torch.nn.utils, "get_total_norm", get_total_norm)
    _C.hook_exports()
    describe = vars(Tensor)["__cuda_array_interface__"].fget
    setattr(Tensor, "__cuda_array_interface__", property(functools.partial(export, describe)))  # noqa: B010


def export(describe: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """CuPy and Numba keep the address that they are told."""
    if tensor.is_cuda and _C.fix_address(tensor) is not tensor:  # Nothing would keep that copy alive.
        raise Error(REFUSAL)
    return describe(tensor)


def add_param_group(old: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    old(optimizer, *args, **kwargs)
    has_stored = any(isinstance(each, StoredParameter) for each in optimizer.param_groups[-1]["params"])
    if has_stored:
        install_in_trainer_if_used()
        for name in filter(sys.modules.__contains__, LIGHTNING_MOVERS):
            install_in_lightning(name)
    if isinstance(optimizer, Adopted) or (has_stored and not isinstance(optimizer, AdamW)):
        adopt(optimizer)


def make_state_on_host(old: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Adagrad makes its state along with itself, and would put that on the device, outside the budget."""
    with new_tensors_on_host():
        old(*args, **kwargs)


def refuse_original(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if any(args[1:]) or kwargs.get("closure"):  # Its gradients are still to come.
        return
    copied = [each for group in optimizer.param_groups for each in group["params"] if each in ORIGINALS]
    stores = filter(None, {ORIGINALS[each]() for each in copied})
    if all(each.grad is None for each in copied) and any(store.gradients.names for store in stores):
        raise Error(
            "this optimizer has the parameters of the original module, which get no gradients\n"
            "hint: make it after memopt.optimize, from the parameters of what that returns"
        )


def get_total_norm(
    old: Callable[..., Tensor], tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """The runtime knows the norm of all of a model's gradients, so that takes their place."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    whole = [each for each in tensors if isinstance(each, StoredGradient) and each.is_whole]
    for store in dict.fromkeys(each.store for each in whole) if float(norm_type) == 2 else ():
        own = {id(each): each.key for each in whole if each.store is store}
        if sorted(own.values()) == sorted(store.gradients.names):
            tensors = [each for each in tensors if id(each) not in own]
            tensors.insert(0, torch.tensor(store.model.gradient_norm(), device=store.device))
    return old(tensors, norm_type, *args, **kwargs)


def claim_caches(caches: list[Any], source: Source) -> None:
    """Beam search copies a key-value cache between the model's calls, which must be within the budget too."""
    for cache in caches:
        CACHE_OWNERS[cache] = weakref.ref(source)
        install_in_caches()


@functools.cache
def install_in_caches() -> None:
    def reorder(old: Callable[..., None], cache: object, *args: Any, **kwargs: Any) -> Any:
        source = CACHE_OWNERS.get(cache, lambda: None)()
        if source is None or torch.is_grad_enabled():
            return old(cache, *args, **kwargs)
        with source.giving_whole_results():
            return source.call(source.root, "reorder_cache", old, (cache, *args), kwargs)

    wrap(sys.modules[CACHES].Cache, "reorder_cache", reorder)


@functools.cache
def install_in_torchao_quantizer() -> None:
    """In `save_pretrained`, torchao takes nothing but its own tensors and those of the class `Tensor`."""

    def plain(value: Tensor) -> Tensor:
        return value.mirror() if isinstance(value, StoredTensor) else value

    def flatten(old: Callable[..., Any], state: dict[str, Tensor]) -> Any:
        return old({name: plain(value) for name, value in state.items()})

    if hasattr(quantizer := sys.modules[TORCHAO_QUANTIZER], "flatten_tensor_state_dict"):
        wrap(quantizer, "flatten_tensor_state_dict", flatten)


@functools.cache
def install_in_lightning(module: str) -> None:
    """After `fit` it would copy all moments to the host, which may have no room for them twice."""

    def move(old: Callable[..., None], optimizer: Optimizer, device: torch.device) -> None:
        if not isinstance(optimizer, Adopted | AdamW):
            old(optimizer, device)

    wrap(sys.modules[module], "_optimizer_to_device", move)


def install_in_trainer_if_used() -> None:
    """Importing it takes seconds. Before it resumes, it makes an optimizer or loads the weights."""
    if hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
        install_in_trainer()


@functools.cache
def install_in_trainer() -> None:
    """It saves on one rank, but all must gather the shards. And it would load all moments into memory."""

    def around(method: str, context: Callable[[Any, Store], contextlib.AbstractContextManager[Any]]) -> None:
        def call(old: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            store = next(
                (each.store for each in trainer.model.parameters() if isinstance(each, StoredTensor)), None
            )
            with context(trainer, store) if store else contextlib.nullcontext():
                return old(trainer, *args, **kwargs)

        wrap(sys.modules["transformers"].Trainer, method, call)

    def gathered(store: Store, what: str) -> contextlib.AbstractContextManager[Any]:
        return store.gathered(what) if store.is_sharded else contextlib.nullcontext()

    around("save_model", lambda _, store: gathered(store, "weights"))
    around("_save_optimizer_and_scheduler", lambda _, store: gathered(store, "moments"))
    around("_load_optimizer_and_scheduler", lambda trainer, _: loading_to_host(trainer.optimizer))


@contextlib.contextmanager
def loading_to_host(optimizer: Any) -> Iterator[None]:
    """Moments that the runtime takes stay in their file until then. Any others live on the host anyway."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it.

    def load(old: Callable[..., Any], file: Any, **options: Any) -> Any:
        maps = is_fused(optimizer) and os.path.basename(file).startswith("optimizer")
        loaded = old(file, **options | {"map_location": "cpu", "mmap": maps})
        if maps:  # The runtime then drops each one's pages once it has read them.
            _C.WeightLoader("").adopt([each for each in tree_leaves(loaded) if isinstance(each, Tensor)])
        return loaded

    with Patches() as patches:
        patches.replace(torch, "load", load)
        yield
    for state in (
        optimizer.state.values() if is_fused(optimizer) else ()
    ):  # Trainer may write that file again.
        state.update({name: value.clone() for name, value in state.items() if type(value) is Tensor})
