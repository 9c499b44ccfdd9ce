"""`optimize`, which chooses the source for a module."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from memopt import _C, _integrations
from memopt._errors import Error
from memopt._module import WITHIN_DDP, OptimizedModule, optimized_class
from memopt._options import Options, Settings, as_arguments, join_launched_ranks
from memopt._signals import held_without_model
from memopt._sources import _exported
from memopt._sources._decoding import DecodingSource
from memopt._sources._script import ScriptSource
from memopt._sources._static import StaticSource


def make_module(
    module: nn.Module | torch.export.ExportedProgram, settings: Settings, *, is_estimate: bool = False
) -> OptimizedModule:
    """The runtime does not know it yet."""
    if isinstance(module, torch.export.ExportedProgram):
        source = DecodingSource(settings) if settings.static is False else StaticSource(settings)
        source.is_exported = True
        return source.build(
            _exported.module_of(module, settings.device, is_estimate=is_estimate), optimized_class
        )
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"cannot optimize a {type(module).__name__}\nhint: pass an nn.Module or ExportedProgram"
        )
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
        raise Error(WITHIN_DDP)
    if isinstance(module, torch.jit.ScriptModule):
        return ScriptSource(settings).build(module, optimized_class)
    return (StaticSource if settings.static else DecodingSource)(settings).build(module, optimized_class)


@held_without_model
@torch.inference_mode(False)
def optimize(
    module: nn.Module | torch.export.ExportedProgram,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Plans `module` to run within `budget` bytes of device memory, such as "8GiB". It is left unchanged.

    The result is an `OptimizedModule` and an instance of the class of `module`.
    `example_inputs` are the arguments, or the keyword arguments, of the largest call that you will make.
    Raises `BudgetError` if the budget is too small for them. Without them, the first call plans.
    """
    example = as_arguments(example_inputs)
    if example is None:
        join_launched_ranks(options)
    settings = Settings(options, module)
    optimized = make_module(module, settings)
    source = optimized._source
    with settings.on_device():
        source.store.model = source.start(_C.optimize, example)
    source.release_weights()
    if settings.is_sharded:  # Otherwise accelerate would wrap it in DistributedDataParallel.
        vars(optimized)["_is_accelerate_prepared"] = True
    _integrations.install(module.parameters(), source.store)
    return optimized
