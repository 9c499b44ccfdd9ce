"""The keyword arguments of `optimize`, and their way to the extension."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

import torch

from memopt import _C
from memopt._built import WITH_CUDA
from memopt._errors import in_python_terms
from memopt._host_memory import CopySpill
from memopt._quantize import never_quantized
from memopt._signals import InterruptCheck

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Options(TypedDict, total=False):
    budget: int | float | str | None
    host_budget: int | float | str | None
    device: str | torch.device
    amp: Literal["auto", "bf16", "fp16", "off"] | torch.dtype
    mode: Literal["auto", "planned", "paged"]
    solver: Literal["async", "sync"]
    recompute: Literal["auto", "always", "never"]
    quantize: Literal["nf4", "int8", "fp8"] | None
    unquantized: Iterable[str]
    optimizer_state: Literal["full", "8bit"]
    offload_dir: str | os.PathLike[str] | None
    infer: bool
    exact: bool
    static: bool | None
    select: Callable[[Any], Any] | None
    loss_scale: float
    loss_scale_growth_interval: int
    cuda_graphs: bool
    process_group: "torch.distributed.ProcessGroup | Literal['auto'] | None"
    reduce_in_fp32: bool
    shard_parameters: float | None
    offload_parameters: float | None
    offload_optimizer: float | None
    notice: Callable[[str], None]
    progress: Callable[[str], None] | None


def print_notice(text: str) -> None:
    print(f"mem-opt: {in_python_terms(text)}", file=sys.stderr)


DEFAULTS: Options = {
    "budget": None,
    "host_budget": None,
    "device": "auto",
    "amp": "auto",
    "mode": "auto",
    "solver": "async",
    "recompute": "auto",
    "quantize": None,
    "unquantized": (),
    "optimizer_state": "full",
    "offload_dir": None,
    "infer": False,
    "exact": False,
    "static": None,
    "select": None,
    "loss_scale": 65536.0,
    "loss_scale_growth_interval": 2000,
    "cuda_graphs": True,
    "process_group": "auto",
    "reduce_in_fp32": True,
    "shard_parameters": None,
    "offload_parameters": None,
    "offload_optimizer": None,
    "notice": print_notice,
    "progress": None,
}
AMP_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "off"}


def check_names(given: Options, *own: str) -> None:
    """`own` are the keyword arguments that the caller has beside the options."""
    if unknown := sorted(given.keys() - DEFAULTS.keys()):
        known = ", ".join([*own, *DEFAULTS])
        raise TypeError(f"there is no option {unknown[0]!r}\nhint: choose from {known}")


class Settings:
    """Options with their defaults, checked."""

    def __init__(self, given: Options, module: object, gpu_memory: int | None = None) -> None:
        """`gpu_memory` is what a percentage refers to, if the GPU is not this machine's."""
        check_names(given)
        options: dict[str, Any] = {**DEFAULTS, **given}
        self.select: Callable[[Any], Any] | None = options["select"]
        self.static: bool | None = options["static"]
        self.infer: bool = options["infer"]
        self.notice: Callable[[str], None] = options["notice"]
        self.device = find_device(options["device"])
        options["device"] = self.device.type
        options["amp"] = AMP_NAMES.get(options["amp"], options["amp"])
        self.amp: str = options["amp"]
        if self.amp == "auto" and self.device.type == "cuda":
            self.amp = "bf16" if torch.cuda.get_device_capability(self.device)[0] >= 8 else "fp16"
        self.has_masters = self.amp not in ("auto", "off")
        self.process_group: Any = find_group(options["process_group"])
        options["process_group"], self.is_sharded = self.process_group, self.process_group is not None
        for size in ("budget", "host_budget"):
            if options[size] is None:
                options[size] = "auto"
            elif isinstance(options[size], float) and options[size] >= 2**10:
                options[size] = int(options[size])  # A smaller one is more likely a share or GiB.
        options["offload_dir"] = os.path.expanduser(options["offload_dir"] or "")
        options["quantize"] = options["quantize"] or "none"
        patterns = options["unquantized"]
        options["unquantized"] = [patterns] if isinstance(patterns, str) else list(patterns)
        self.quantizes = options["quantize"] != "none"
        if self.quantizes:
            options["unquantized"] += never_quantized(module)
        with self.on_device():
            self.native = _C.Options(**options, gpu_memory=gpu_memory, check_interrupt=InterruptCheck())
        self.spill = CopySpill(self.native, options["offload_dir"])

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()


def join_launched_ranks(given: Options) -> None:
    """Under torchrun, a trainer would set the process group up, but only after `optimize`."""
    distributed = torch.distributed
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ
    if not is_launched or given.get("process_group", "auto") != "auto" or distributed.is_initialized():
        return
    device = given.get("device", "auto")
    on_gpu = find_device(device).type == "cuda"
    if on_gpu and ":" not in str(device):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")


def find_device(given: str | torch.device) -> torch.device:
    has_gpu = WITH_CUDA and torch.cuda.is_available()
    kind, _, index = str(given).partition(":")
    if kind == "cpu" or (kind == "auto" and not has_gpu):
        return torch.device("cpu")
    if kind not in ("auto", "cuda") or (index and not index.isdigit()):
        raise ValueError(f"device cannot be '{given}'\nhint: choose one of auto, cuda, cuda:N, cpu")
    if not has_gpu or int(index or 0) >= torch.cuda.device_count():
        cause = "there is no such GPU" if WITH_CUDA else "memopt was built without CUDA"
        raise ValueError(f"device cannot be '{given}': {cause}\nhint: use device='cpu'")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def find_group(given: object) -> object:
    distributed = torch.distributed
    if given is None or (distributed.is_available() and isinstance(given, distributed.ProcessGroup)):
        return given
    if given != "auto":
        raise TypeError(
            f"process_group cannot be {given!r}\nhint: pass a group that this rank is in, or None"
        )
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return distributed.group.WORLD
    return None


def as_arguments(example: object) -> Arguments | None:
    if example is None:
        return None
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    if isinstance(example, torch.Tensor):
        return (example,), {}
    raise TypeError(
        f"example_inputs cannot be a {type(example).__name__}\n"
        "hint: pass a tuple of arguments, or a dict of keyword arguments"
    )
