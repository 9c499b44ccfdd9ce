"""What the code in a `with` block holds, by category, module and phase."""

import contextlib
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from memopt import _C
from memopt._composite import with_parts
from memopt._errors import Error
from memopt._module import OptimizedModule
from memopt._report import Snapshots, convert
from memopt._signals import held
from memopt._stored import StoredTensor


class MemoryTracker:
    """Sees what torch allocates for this thread and its backward passes. The figures outlive the block.

    Give it the modules, optimizers and batches that exist already, so that it counts and names them.
    """

    def __init__(self, *tracked: object) -> None:
        self._tracked = tracked
        self._tracker: _C.Tracker | None = None
        self._cleanup = contextlib.ExitStack()
        self._last: dict[str, Any] = {}

    def __enter__(self) -> Self:
        cleanup = contextlib.ExitStack()
        try:
            self._start(cleanup)
        except BaseException:
            cleanup.close()
            raise
        return self

    @held
    def _start(self, cleanup: contextlib.ExitStack) -> None:
        tracker = _C.Tracker()
        cleanup.callback(setattr, self, "_tracker", None)
        cleanup.callback(tracker.close)
        self._tracker, self._cleanup = tracker, cleanup
        self.track(*self._tracked)

    @held
    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._last = {name: self._read(name) for name in ("current", "peak", "module_peaks")}

    @property
    def _running(self) -> _C.Tracker:
        if self._tracker is None:
            raise Error("the tracker is not running\nhint: use it in a `with` block")
        return self._tracker

    @held
    def track(self, *tracked: object) -> None:
        """Counts modules, optimizers and inputs, which may be in any containers."""
        tracker = self._running
        for value in tree_leaves(tracked):
            if isinstance(value, OptimizedModule):
                with value._source.store.running() as model:
                    tracker.track_model(model)
            elif isinstance(value, nn.Module):
                self._track_module(value)
            elif isinstance(value, torch.optim.Optimizer):
                state = tree_leaves(list(value.state.values()))
                own = [item for item in state if not isinstance(item, StoredTensor)]
                tracker.track_optimizer_state([item for item in own if isinstance(item, Tensor)])
                self._cleanup.enter_context(value.register_step_pre_hook(lambda *_: tracker.enter_update()))
                self._cleanup.enter_context(value.register_step_post_hook(lambda *_: tracker.leave()))
            elif isinstance(value, Tensor):
                tracker.track_input(value)

    def _track_module(self, root: nn.Module) -> None:
        tracker = self._running
        tracker.track(with_parts(root.named_parameters()), with_parts(root.named_buffers()))
        for name, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                enter = partial(lambda name, *_: tracker.enter_module(name), name)
                self._cleanup.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                self._cleanup.enter_context(
                    module.register_forward_hook(lambda *_: tracker.leave(), always_call=True)
                )

    def _read(self, name: str) -> Any:
        return self._last[name] if self._last and self._tracker is None else getattr(self._running, name)()

    def current(self) -> Snapshots:
        return convert(self._read("current"))

    def peak(self) -> Snapshots:
        return convert(self._read("peak"))

    def module_peaks(self) -> dict[tuple[str, str], Snapshots]:
        """The peak during each module and phase: "forward", "backward", "recompute" or "update"."""
        return {place: convert(snapshots) for place, snapshots in self._read("module_peaks").items()}

    def reset_peaks(self) -> None:
        self._running.reset_peaks()
