"""The reference: eager PyTorch, treating the weights as mem-opt documents."""

import itertools
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial

import torch
from make_cases import loss_of

DTYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Settings:
    """Each field is the `mem-opt train` flag of the same name. None leaves the flag out."""

    device: str
    amp: str = "off"
    steps: int = 4
    seed: int = 0
    optimizer: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 1.0  # Large enough to show in a few steps.
    momentum: float | None = None
    clip: float | None = None
    accumulate: int = 1
    loss_scale: float | None = None

    def flags(self):
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]


@dataclass(frozen=True)
class Training:
    losses: list[float]
    grad_norms: list[float]  # Not finite for a skipped step.
    skipped: int
    state: dict[str, torch.Tensor]


def working_copy(master, dtype):
    if dtype != torch.bfloat16:
        return master.to(dtype)
    ties_away_from_zero = (master.view(torch.int32) + 0x8000) & ~0xFFFF
    return ties_away_from_zero.view(torch.float32).to(dtype)


class Masters:
    """Holds each parameter's full-precision value while the module computes with its working copy."""

    def __init__(self, module, amp):
        self.dtype = DTYPES[amp]
        self.pairs = [(parameter, parameter.detach().clone()) for parameter in module.parameters()]
        self.tensors = [master for _, master in self.pairs]
        self.refresh_working_copies()

    def refresh_working_copies(self):
        for parameter, master in self.pairs:
            lowered = self.dtype and master.dtype == torch.float32 and master.dim() >= 2
            parameter.data = working_copy(master, self.dtype) if lowered else master.clone()

    def take_gradients(self, share):
        for parameter, master in self.pairs:
            if parameter.grad is not None:
                gradient = parameter.grad.to_dense().to(master.dtype) * share
                master.grad = gradient if master.grad is None else master.grad + gradient
                parameter.grad = None

    def restore(self):
        for parameter, master in self.pairs:
            parameter.data = master


def make_optimizer(tensors, settings):
    kinds = {
        "adamw": torch.optim.AdamW,
        "adam": torch.optim.Adam,
        "sgd": partial(torch.optim.SGD, momentum=settings.momentum or 0),
    }
    return kinds[settings.optimizer](tensors, lr=settings.lr, weight_decay=settings.weight_decay)


@contextmanager
def forward_mode(device, amp):
    autocast = torch.autocast(device, DTYPES[amp], enabled=amp != "off")
    with torch.jit.optimized_execution(False), autocast:  # The optimizing executor departs from eager.
        yield


def train(module, batches, settings, criterion=None):
    """With a `criterion`, the last tensor of each batch is its target."""
    masters = Masters(module, settings.amp)
    optimizer = make_optimizer(masters.tensors, settings)
    scaler = torch.amp.GradScaler(
        settings.device, settings.loss_scale or 65536, enabled=settings.amp == "fp16"
    )
    stream = itertools.cycle(batches)
    losses, norms, skipped = [], [], 0
    torch.manual_seed(settings.seed)
    for _ in range(settings.steps):
        total = 0.0
        for batch in itertools.islice(stream, settings.accumulate):
            with forward_mode(settings.device, settings.amp):
                loss = criterion(module(*batch[:-1]), batch[-1]) if criterion else loss_of(module(*batch))
            scaler.scale(loss).backward()
            masters.take_gradients(1 / settings.accumulate)
            total += loss.item()
        losses.append(total / settings.accumulate)

        scaler.unscale_(optimizer)
        norm = torch.nn.utils.get_total_norm([m.grad for m in masters.tensors if m.grad is not None])
        norms.append(norm.item())
        if settings.clip:
            torch.nn.utils.clip_grads_with_norm_(masters.tensors, settings.clip, norm)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
        optimizer.zero_grad()
        masters.refresh_working_copies()
    masters.restore()
    return Training(
        losses, norms, skipped, {name: value.cpu() for name, value in module.state_dict().items()}
    )


def infer(module, batches, device, amp):
    Masters(module.eval(), amp)
    with torch.no_grad(), forward_mode(device, amp):
        return [module(*batch).cpu() for batch in batches]
