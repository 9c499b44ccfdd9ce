"""What `optimize` returns: a copy of the module, of a subclass of its class."""

import functools
import inspect
import itertools
import os
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from memopt import _checkpoints
from memopt._composite import is_wrapper, rewrapped
from memopt._errors import Error
from memopt._integrations import install_in_trainer_if_used
from memopt._report import Report, Snapshots, convert
from memopt._signals import held
from memopt._sources import _exported
from memopt._sources._source import Source
from memopt._stored import StoredTensor

WITHIN_DDP = (
    "DistributedDataParallel cannot reach an optimized module's gradients\n"
    "hint: leave it out, since optimize averages them over the process group itself"
)


class Device:
    """Unlike a property, this gives way to an attribute of the module's own."""

    def __get__(self, module: "OptimizedModule", kind: type | None = None) -> torch.device:
        return module._source.store.device if module is not None else self


class OptimizedModule(nn.Module):
    """Is an instance of the original's class too. The runtime holds its weights, and makes its calls."""

    _source: Source
    _whole: tuple[nn.Module, str] | None  # If it stands for a submodule: what `optimize` made, and the path.
    _plain_class: type[nn.Module]
    device = Device()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Whoever makes another module of this class, as slicing does, gets a plain one."""
        return cls._plain_class(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_in_budget("__call__", super().__call__, args, kwargs)

    def _run_in_budget(self, name: str, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._whole:
            name = f"{self._whole[1]}.{name}"
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._source.call)(self, name, method, args, kwargs)
        if (ddp := nn.parallel.DistributedDataParallel._get_active_ddp_module()) is not None:
            synchronized = set(map(id, ddp._module_parameters))
            if any(one.requires_grad and id(one) in synchronized for one in self.parameters()):
                raise Error(WITHIN_DDP)
        return self._source.call(self, name, method, args, kwargs)

    def _named_members(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        members = super()._named_members(*args, **kwargs)
        with self._source.store.turn:  # During another thread's call, the submodules hold stand-ins.
            first = list(itertools.islice(members, 1))  # It is all that `device` and `dtype` ask for.
        yield from first
        with self._source.store.turn:
            rest = list(members)
        yield from rest

    @held
    def train(self, mode: bool = True) -> Self:
        if self._source.is_exported:
            _exported.refuse_other_mode(self, mode)
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._source.store.gradients.clear_all(set_to_none=bool(set_to_none))

    @held
    def state_dict(  # type: ignore[override]
        self, *args: Any, only_rank0: bool = False, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Host tensors that follow training. With a `dtype`, or with several ranks, they are copies.

        With `only_rank0`, other ranks get meta tensors.
        """
        store = self._source.store
        with store.turn:
            if store.is_sharded or dtype or self._source.saves_from_copies:
                with self._source.holding(self._source.weights(only_rank0, dtype)):
                    return super().state_dict(*args, **kwargs)
            state = super().state_dict(*args, **kwargs)
        for name, value in state.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not value.is_cpu:
                state[name] = rewrapped(value, as_on_host) if is_wrapper(value) else as_on_host(value)
        return state

    @held
    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As for any module, but a state that is refused changes no weight. Even `assign` copies values."""
        install_in_trainer_if_used()
        given = inspect.signature(super().load_state_dict).bind(state_dict, *args, **kwargs)
        replaced: list[Tensor] = []
        for arguments in (given.arguments, given.arguments.get("kwargs", {})):
            if arguments.get("assign"):
                arguments["assign"], replaced = False, [*self.parameters(), *self.buffers()]

        def keep_old_values(keys: Collection[str]) -> None:
            for tensor in replaced:
                if isinstance(tensor, StoredTensor) and tensor.key in keys:
                    tensor.leave_views_behind()

        with self._source.store.turn, self._source.store.writing_at_once(before=keep_old_values):
            return super().load_state_dict(*given.args, **given.kwargs)

    @held
    def static_module(self, *, only_rank0: bool = False, dtype: torch.dtype | None = None) -> Any:
        """A plain module of the original's class on the host, with the present weights."""
        with self._source.store.turn:
            module = self._source.static_module(only_rank0, dtype)
        return module.get_submodule(self._whole[1]) if self._whole else module

    @held
    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Replaces the checkpoint in `folder`, whole or not at all. Only between updates."""
        self._source.require_first_parameters()
        self._source.store.ties.complete_written()
        _checkpoints.save(self._source.store, os.fspath(folder))

    @held
    def load_checkpoint(self, folder: str | os.PathLike[str], *, settings: bool = True) -> int:
        """Restores weights, optimizer state and torch's generators. Returns how many updates it had made.

        With `settings`, the groups of each optimizer get the learning rates and other values that they had.
        """
        self._source.require_first_parameters()
        store = self._source.store
        _checkpoints.load(store, os.fspath(folder), with_settings=settings)
        self._source.restore_attributes()
        return store.model.steps()

    def report(self) -> Report:
        return Report(**self._source.store.model.report())

    def planned_peaks(self) -> dict[tuple[str, str], Snapshots]:
        """What `MemoryTracker.module_peaks` gives for eager code, read from the plan for the example."""
        return {
            place: convert(snapshots) for place, snapshots in self._source.store.model.planned_peaks().items()
        }

    def html_report(self, title: str = "model") -> str:
        """One self-contained page that explains the plan. Solves it again at several budgets."""
        return self._source.store.model.html_report(title)

    def ir(self) -> str:
        """The plan for the example inputs, as `.mir` text."""
        return self._source.store.model.ir()

    def trace_next_step(self) -> None:
        """Times each call and copy of the next step, for `timeline`."""
        self._source.store.model.trace_next_step()

    def timeline(self) -> str:
        """The predicted step, and the measured one if there is one, as JSON that Perfetto opens."""
        return self._source.store.model.timeline()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move to the host does nothing, since trainers end with one."""
        device = self._source.store.device
        types = {each.dtype for each in self.parameters()} or {torch.float32}
        for probe in (torch.empty(0, dtype=dtype, device=device) for dtype in types):
            if (moved := fn(probe)).dtype != probe.dtype or (moved.device != device and not moved.is_cpu):
                raise Error(
                    "an optimized module cannot be moved or converted\n"
                    "hint: pass device= and amp= to optimize, or convert its static_module(); "
                    "with Trainer, turn bf16_full_eval and fp16_full_eval off"
                )
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise Error(
            "DataParallel cannot copy an optimized module\n"
            "hint: show the process one GPU with CUDA_VISIBLE_DEVICES, or start one for each with torchrun"
        )

    def _for_pickling(self) -> nn.Module:
        """Has this module's own parameters, which an optimizer in the same file has too."""
        module = OptimizedModule.static_module(self)
        own = dict(self.named_parameters(remove_duplicate=False)) if not self._source.store.is_sharded else {}
        for name, plain in list(module.named_parameters(remove_duplicate=False)):
            if name in own and type(plain) is nn.Parameter and not vars(plain):
                path, _, last = name.rpartition(".")
                module.get_submodule(path)._parameters[last] = own[name]
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = OptimizedModule.static_module(self)
        copies = dict(module.named_modules(remove_duplicate=False))
        for path, part in self.named_modules(remove_duplicate=False):
            copy = copies[path]
            memo.setdefault(id(part), copy)
            for name, parameter in part._parameters.items():
                if parameter is not None:  # An optimizer may be copied along with the module.
                    copy._parameters[name] = memo.setdefault(id(parameter), copy._parameters[name])
        return module

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._for_pickling()]),)


def as_on_host(tensor: Tensor) -> Tensor:
    return tensor.alias(tensor, device=torch.device("cpu")) if isinstance(tensor, StoredTensor) else tensor


ADDED = [name for name in vars(OptimizedModule) if not name.startswith("_") and not hasattr(nn.Module, name)]


class Hidden:
    """Lets `nn.Module.__getattr__` find a submodule or a tensor of this name."""

    def __get__(self, module: object, kind: type | None = None) -> NoReturn:
        raise AttributeError


def optimized_class(module: nn.Module) -> type[OptimizedModule]:
    parts = {*module._modules, *module._parameters, *module._buffers}
    kind: Any = type(module)
    if isinstance(module, torch.fx.GraphModule):  # Each has a class of its own, which holds its code.
        kind = type(kind.__new__(kind))
    unloads = frozenset(name for name in UNLOADS if callable(getattr(module, name, None)))
    return make_class(kind, frozenset(parts.intersection(ADDED)), unloads - parts)


@functools.lru_cache(maxsize=256)
def make_class(kind: Any, taken: frozenset[str], unloads: frozenset[str]) -> type[OptimizedModule]:
    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run_in_budget("forward", super(made, self).forward, args, kwargs)

    # Slots, because the source refers to the module's dictionary, and a cycle would keep the budget taken.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    names |= {"__slots__": ("_source", "_whole")} | {name: unloading(name) for name in unloads}
    names |= {"__doc__": kind.__doc__, "_plain_class": kind, "forward": forward}
    # What the module has itself comes before what mem-opt adds.
    names |= {name: inspect.getattr_static(kind, name) for name in ADDED if hasattr(kind, name)}
    names |= dict.fromkeys(taken, Hidden())
    names |= {name: wrap(getattr(kind, name)) for name, wrap in WRAPPERS.items() if hasattr(kind, name)}
    made: Any = types.new_class(
        kind.__name__, (OptimizedModule, kind), exec_body=lambda own: own.update(names)
    )
    return made


def without_select(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        with self._source.giving_whole_results():
            return method(self, *args, **kwargs)

    return call


def with_all_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        if self._source.store.is_sharded and not self._source.store.is_gathered:
            raise Error(
                f"{method.__name__} needs the weights of all ranks\n"
                "hint: call static_module() on every rank, and save its result on one"
            )
        return method(self, *args, **kwargs)

    return call


def unloading(name: str) -> Callable[..., Any]:
    """The method returns a submodule, which the caller keeps in place of the module."""

    def call(self: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        method: Any = getattr(super(OptimizedModule, self), name, None) or self.__getattr__(name)
        part = method(*args, **kwargs)
        source = self._source
        source.note_new_structure()
        path = next((path for path, each in source.root.named_modules() if each is part), "")
        if not path:
            return part
        # The root holds the submodule, so another object with the same attributes holds the root.
        made = object.__new__(optimized_class(part))
        made.__dict__ = vars(part)
        made._source, made._whole = source, (source.root, path)
        return made

    return call


# For methods of transformers and peft.
UNLOADS = "merge_and_unload", "unload"
WRAPPERS = {"generate": without_select, "save_pretrained": with_all_weights, "push_to_hub": with_all_weights}
