"""`sweep`: whether a step fits, for a model that need not be loaded and a GPU that need not be here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from memopt import _C
from memopt._errors import in_python_terms
from memopt._optimize import make_module
from memopt._options import Options, Settings, as_arguments, check_names
from memopt._signals import held_without_model


@dataclass(frozen=True)
class SweepRow:
    budget_bytes: int
    device_bytes: int  # What the plan takes of the budget, and the CUDA context.
    host_bytes: int  # Of the whole process, as `host_budget` counts it.
    from_disk_bytes: int  # The state that each step reads, since the host has no room for it.
    predicted_step_seconds: float
    lower_bound_seconds: float
    bound_by: str


@dataclass(frozen=True, repr=False)
class Sweep:
    """Prints as a table."""

    machine: str
    is_estimate: bool  # Kernel times follow from the GPU's specifications, and were not measured.
    amp: str
    parameter_count: int
    min_budget_bytes: int
    resident_bytes: int  # The peak with no budget.
    rows: list[SweepRow]  # By rising budget. Empty if the step does not fit.
    shortage: str  # If memory is short for all budgets or for smaller ones: the cause and a hint.
    table: str

    @property
    def fits(self) -> bool:
        return bool(self.rows)

    def __repr__(self) -> str:
        return self.table


@held_without_model
@torch.inference_mode(False)
def sweep(
    module: nn.Module | torch.export.ExportedProgram,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | Tensor,
    *,
    machine: str | os.PathLike[str] | None = None,
    accumulate: int = 1,
    points: int = 4,
    **options: Unpack[Options],
) -> Sweep:
    """Predicts the memory and the time of a step with AdamW, in up to `points` budgets from `budget` down.

    It reads no weights, so `module` may be on the meta device. `machine` is a card such as "rtx-4090" or a
    machine file; without it, kernels are timed on this machine. A step has `accumulate` batches.
    The other options are those of `optimize`.
    """
    check_names(options, "machine", "accumulate", "points")
    example = as_arguments(example_inputs)
    if example is None:
        raise TypeError("a sweep needs example_inputs\nhint: pass the arguments of your largest call")
    name = "" if machine is None else os.path.expanduser(machine)
    gpu_memory = None if machine is None else _C.gpu_memory_of(name)
    options["process_group"] = None
    if gpu_memory:
        options["device"] = "cpu"
    settings = Settings(options, module, gpu_memory)
    copy = make_module(module, settings, is_estimate=True)
    with settings.on_device():
        fields, rows = copy._source.start(
            lambda source, batch, native: _C.sweep(source, batch, native, name, accumulate, points),
            tree_map_only(Tensor, with_values, example),
        )
    fields |= {text: in_python_terms(fields[text]) for text in ("shortage", "table")}
    return Sweep(**fields, rows=[SweepRow(**row) for row in rows])


def with_values(tensor: Tensor) -> Tensor:
    """A model may read its inputs. Ones are valid as tokens, as labels and as a mask that hides nothing."""
    if not tensor.is_meta:
        return tensor
    return torch.ones_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
