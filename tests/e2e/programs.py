"""Small models for torch.export, each with one group of features that an archive can hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.GELU("tanh"))))
        self.drop = nn.Dropout(0.2)
        self.layers[2].weight = self.layers[0].weight
        self.layers[4].bias.requires_grad_(False)

    def forward(self, x, y):
        return F.mse_loss(self.drop(self.layers(x)), y)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, padding="same", bias=False),
            nn.BatchNorm2d(8),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Linear(8, 5)

    def forward(self, image, label):
        return F.cross_entropy(self.head(self.body(image)), label)


class Arguments(nn.Module):
    """Each kind of argument and result that an operator can have."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.table = torch.randn(8)
        self.register_buffer("scale", torch.rand(8), persistent=False)
        self.register_buffer("nothing", torch.empty(0, 8))

    def forward(self, x):
        half = torch.tensor([0.5] * 8, device=x.device)
        h = self.linear(torch.cat([x, self.nothing])) * self.scale + self.table + half
        rows = torch.arange(4, device=x.device)
        keep = torch.full((4, 8), True, device=x.device).tril() & True
        left, right = h.split([3, 5], dim=1)
        top, where = h.max(dim=1)
        image = F.interpolate(h[None, None], scale_factor=2.0, mode="nearest")
        parts = [
            h.masked_fill(~keep, float("-inf")).softmax(-1).square(),
            torch.div(h, 2, rounding_mode="floor") + (1 - h) / 3 + 2**h,
            h[:, rows] + h[rows, where][:, None] + top,
            torch.einsum("ij,ik->jk", left, right),
            image.contiguous(memory_format=torch.channels_last).to(torch.float64).float(),
            F.pad(h, (1, 2), value=0.5).clamp(min=-1)[1:, ::2],
            torch.where(keep * True, h, 0.0) + torch.zeros_like(h, dtype=torch.bfloat16),
            h.detach().view(torch.int32).bitwise_and(1 << 30).float() / 2**30,
            torch.linalg.vector_norm(h, ord=float("inf")) + torch.stack(h.unbind(0)).var(),
        ]
        h = h.clone()
        h[0] = 1.5
        h[rows[1:], 2] = 0
        return sum(part.mean() for part in parts) + h.mean(), keep


class NumberFirst(nn.Linear):
    """A Python number must not widen the result, even beside an integer tensor or one with no dimensions."""

    def forward(self, x):
        h = super().forward(x)
        signs, mean = (x > 0).int(), h.mean()
        return 1.0 - mean, torch.mul(2.5, mean), 1.0 - signs, torch.sub(1.5, signs), 3 - signs.max()


class Mutations(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("average", torch.ones(8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        x.mul_(2)
        self.calls += 1
        h = self.linear(x) * self.average
        self.average = self.average * 0.9 + h.detach().mean(0) * 0.1
        return (h * self.calls).square().mean()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, rows, extras, *, power, bias, unused=None):
        h = self.linear(rows[0] + rows[1]) * extras["gain"] + extras["shifts"][0] - extras["shifts"][1] + bias
        return {"loss": (h**power).mean(), "parts": [h[0], h[1]], "pair": (h + 1, h), "none": None, "n": 3}


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.teacher, self.low, self.high = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        h = self.first(x)
        with torch.no_grad():
            target = self.teacher(h)
        with torch.autocast(x.device.type, torch.bfloat16):
            low = self.low(h)
            with torch.autocast(x.device.type, enabled=False):
                high = self.high(h)
        return (low.float() + high - target).square().mean(), low


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, longer):
        batch, length, _ = x.shape
        h = self.linear(x + longer[:, 1:]).reshape(batch * length, 8)
        h = h + torch.arange(batch * length, device=x.device)[:, None] / length
        h = h * (length**2 % 5 + torch.sym_max(batch, 3) - length // 2) * length**-0.5
        return h.square().mean(), h.view(batch, -1)


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        h = (torch.complex(self.linear(x), x) * (1 + 2j)).abs()
        h = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (h,))
        return h[x > 0].square().mean() * (x > 0).sum().item()


def language_model(family):
    import transformers

    if family == "gpt2":
        config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=16)
    else:
        config = transformers.LlamaConfig(
            num_hidden_layers=2,
            hidden_size=32,
            intermediate_size=48,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    config.update({"vocab_size": 96, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0})
    return transformers.AutoModelForCausalLM.from_config(config).train()


def tokens(_):
    ids = torch.randint(96, (2, 16))
    return {"input_ids": ids, "labels": ids.clone()}


def nested(_):
    extras = {"gain": torch.randn(8), "shifts": (torch.randn(8), torch.randn(4, 8))}
    rows = [torch.randn(4, 8), torch.randn(4, 8)]
    return {"rows": rows, "extras": extras, "bias": torch.randn(8), "power": 2, "unused": None}


def dynamic(step):
    batch, length = [(4, 6), (2, 9), (5, 3)][step]
    return torch.randn(batch, length, 8), torch.randn(batch, length + 1, 8)


def rows(step):
    return (torch.randn(4, 8) + (-1) ** step / 2,)


@dataclass(frozen=True)
class Program:
    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]  # A tuple of arguments or a dict of keywords, for a step.
    options: dict[str, Any] = field(default_factory=dict)  # For torch.export.export.
    mode: str = "planned"


BATCH, LENGTH = Dim("batch", max=16), Dim("length", min=3, max=32)
PROGRAMS = {
    "mlp": Program(Mlp, lambda _: (torch.randn(16, 32), torch.randn(16, 32))),
    "conv_net": Program(ConvNet, lambda _: (torch.randn(4, 3, 8, 8), torch.randint(5, (4,)))),
    "arguments": Program(Arguments, rows),
    "number_first": Program(lambda: NumberFirst(8, 8), rows),
    "mutations": Program(Mutations, rows),
    "nested": Program(Nested, nested),
    "regions": Program(Regions, rows),
    "dynamic": Program(
        Dynamic, dynamic, {"dynamic_shapes": ({0: BATCH, 1: LENGTH}, {0: BATCH, 1: LENGTH + 1})}
    ),
    "branch": Program(Branch, rows, mode="paged"),
    "gpt2": Program(lambda: language_model("gpt2"), tokens),
    "llama": Program(lambda: language_model("llama"), tokens),
}


def split(batch):
    return ((), batch) if isinstance(batch, dict) else (batch, {})
