"""What torch and transformers do differently while mem-opt runs a model.

The changes last for that call and act on its thread alone. Each replaces something that callers look up at
the time of the call, so it does not matter how they imported it.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memopt import _C
from memopt._composite import is_wrapper, rewrapped
from memopt._sources import _bitsandbytes, _triton
from memopt._sources._generators import Seed, guarding_generator
from memopt._sources._hook_closures import HookClosures
from memopt._sources._patching import Patches
from memopt._sources._pointers import Pointers

DATA = vars(torch._C.TensorBase)["data"]
GRAD = vars(torch._C.TensorBase)["grad"]
ON_NEW_DATA = WeakIdKeyDictionary()  # What to call when a pass sets the `data` of one of these tensors.
LOCK = threading.RLock()
# The thread that holds it during a fork may not exist in the child.
os.register_at_fork(after_in_child=lambda: globals().update(LOCK=threading.RLock()))


@contextlib.contextmanager
def patched_in_both_passes(pointers: Pointers, seed: Seed) -> Iterator[None]:
    ours = torch._C.DispatchKeySet.from_raw_repr(_C.dispatch_keys())
    with LOCK, Patches() as patches:
        for conversion in ("__index__", "__int__", "__float__", "__complex__", "__bool__"):
            patches.replace(Tensor, conversion, pointers.number)
        patches.replace(Tensor, "tolist", pointers.tolist)
        patches.replace(Tensor, "numpy", pointers.numpy)
        patches.replace(Tensor, "data_ptr", pointers.data_ptr)
        patches.replace(torch.UntypedStorage, "data_ptr", pointers.data_ptr)
        patches.put(Tensor, "data", property(tracked_data, set_tracked_data))
        _triton.patch(patches)
        # What is dispatched in Python, as an autograd.Function is under vmap, knows only torch's keys.
        patches.replace(torch._ops, "_compute_keyset", lambda old, *args: old(*args) - ours)
        patches.enter_context(guarding_generator(seed))
        yield


@contextlib.contextmanager
def patched_in_direct_call(pointers: Pointers) -> Iterator[None]:
    """Only working copies and quantized or compressed weights lack memory there, and it draws for real."""
    with LOCK, Patches() as patches:
        patches.replace(Tensor, "data_ptr", pointers.data_ptr)
        patches.replace(torch.UntypedStorage, "data_ptr", pointers.data_ptr)
        patches.replace(Tensor, "tolist", pointers.tolist)
        patches.replace(Tensor, "numpy", pointers.numpy)
        patches.put(Tensor, "data", property(tracked_data, set_tracked_data))
        _triton.patch(patches)
        yield


@contextlib.contextmanager
def guarding_gradients(check: Callable[[Tensor, bool], None]) -> Iterator[None]:
    """`check` gets each tensor whose `grad` is used on this thread, and whether it is given one."""
    thread = threading.get_ident()

    def get(tensor: Tensor) -> Any:
        if threading.get_ident() == thread:
            check(tensor, False)
        return GRAD.__get__(tensor)

    def put(tensor: Tensor, gradient: Tensor | None = None) -> None:
        if threading.get_ident() == thread:
            check(tensor, gradient is not None)
        GRAD.__set__(tensor, gradient)

    # It remembers the getter that it finds first, and a model's `torch.compiler.disable` may be what asks.
    torch.overrides.get_default_nowrap_functions()
    with LOCK, Patches() as patches:
        patches.put(Tensor, "grad", property(get, put, put))
        yield


def tracked_data(tensor: Tensor) -> Tensor:
    """No operator makes `data`, or sets it."""
    _C.track(data := DATA.__get__(tensor))
    return data


def set_tracked_data(tensor: Tensor, data: Tensor) -> None:
    if note := ON_NEW_DATA.get(tensor):
        note(tensor, data)
    DATA.__set__(tensor, data)
    _C.track(tensor)


def pack(tensor: Tensor) -> tuple[Tensor, int]:
    if type(tensor) is Tensor or not is_wrapper(tensor):
        return _C.pack(tensor)
    saved = rewrapped(tensor, lambda inner: _C.untracked(inner, False))
    return saved, saved._version


@contextlib.contextmanager
def finding_kept_tensors(old_data: list[tuple[Tensor, Tensor]]) -> Iterator[list[object]]:
    """Keeps what autograd saves from counting as kept. Notes outside tensors' `data` when it is set.

    Yields a list that gets the model's own hooks for saved tensors.
    """
    thread = threading.get_ident()

    own_hooks: list[object] = []

    def push_hooks(old: Callable[..., None], *hooks: object) -> None:
        own_hooks.append(hooks)
        old(*hooks)

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if threading.get_ident() == thread and _C.is_from_outside(tensor) and not _C.lacks_memory(tensor):
            old_data.append((tensor, DATA.__get__(tensor)))
        set_tracked_data(tensor, data)

    with LOCK, Patches() as patches, torch.autograd.graph.saved_tensors_hooks(pack, _C.unpack):
        patches.put(Tensor, "data", property(tracked_data, set_data))
        # torch.func would refuse the hooks.
        patches.replace(torch._C._autograd, "_saved_tensors_hooks_disable", lambda *_: None)
        patches.replace(torch._C._autograd, "_push_saved_tensors_default_hooks", push_hooks)
        yield own_hooks


@contextlib.contextmanager
def hiding_hook_closures() -> Iterator[None]:
    closures = HookClosures()
    with LOCK, Patches() as patches:
        patches.replace(Tensor, "register_hook", closures.register_hook)
        yield
    closures.hide()


@contextlib.contextmanager
def patched(paths: dict[int, str] | None) -> Iterator[None]:
    """For the forward pass. `paths` names the modules by their ids, unless the call is a direct one."""
    with LOCK, Patches() as patches:
        if paths is None:  # Its memory is for one stream. A plan has only one too.
            patches.replace(torch._C, "_cuda_setStream", lambda old, *args, **kwargs: None)
        else:
            name_modules(patches, paths)
        call_checkpoints_plainly(patches)
        _bitsandbytes.patch(patches)
        if _C.is_captured():
            avoid_value_checks(patches)
        # It would move the weights, which cuDNN packs in each call instead.
        patches.replace(nn.RNNBase, "flatten_parameters", lambda old, module: None)
        # The fast path makes nested tensors.
        patches.replace(torch.backends.mha, "get_fastpath_enabled", lambda old: False)
        patches.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def name_modules(patches: Patches, paths: dict[int, str]) -> None:
    """Each call of a submodule passes here, so it does without the layers of `Patches.replace`."""
    old, thread, stack = nn.Module._call_impl, threading.get_ident(), [""]

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return old(module, *args, **kwargs)
        stack.append(path := paths.get(id(module), stack[-1]))
        _C.enter_module(path)
        try:
            result = old(module, *args, **kwargs)
        finally:
            stack.pop()
        _C.enter_module(stack[-1])  # After a failure, the message names the module that failed.
        return result

    patches.put(nn.Module, "_call_impl", call)


def call_checkpoints_plainly(patches: Patches) -> None:
    """The solver chooses what to recompute. A checkpoint would rewind the generator behind its back."""

    def reentrant(old: object, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        # Such a checkpoint gives its parameters no gradients either, unless an argument needs one.
        needed = any(isinstance(value, Tensor) and value.requires_grad for value in args)
        with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
            return function(*args)

    def plain(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    checkpoint = torch.utils.checkpoint
    patches.replace(checkpoint.CheckpointFunction, "apply", reentrant)
    # Later releases of torch call the second.
    for name in ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"):
        patches.replace(checkpoint, name, plain)


def avoid_value_checks(patches: Patches) -> None:
    def check(old: Callable[..., None], error: type, condition: Tensor, message: object = None) -> None:
        if _C.is_known(condition):
            return old(error, condition, message)
        return torch._assert_async(condition.all(), "a check in the model failed")

    patches.replace(torch, "_check_tensor_all_with", check)
    # transformers reads no values of a fake tensor. Where they are known it may, so that it picks
    # the same attention kernel as it does eagerly.
    patches.replace(
        sys.modules.get("transformers.utils.import_utils"),
        "is_fake_tensor",
        lambda old, value: old(value) or (isinstance(value, Tensor) and not _C.is_known(value)),
    )
    # This keeps it from caching tensors for later calls.
    patches.replace(
        sys.modules.get("transformers.pytorch_utils"), "is_torchdynamo_compiling", lambda old: True
    )
