"""Trains a module eagerly and through memopt, with one loop."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import memopt

WIDTH = 32
AMPLE = "256MiB"
MODES = pytest.mark.parametrize("mode", ["planned", "paged"])


class Body(nn.Module):
    """A module with these parts, whose forward is `forward(module, *inputs)`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def far():
    """The module of the `elsewhere` fixture."""
    return sys.modules["elsewhere"]


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def mlp(depth=3, width=WIDTH, dropout=0.0):
    seed()
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(depth)]
    return nn.Sequential(*blocks)


def batches(count=3, rows=8, width=WIDTH):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(rows, width, generator=generator),) for _ in range(count)]


def optimize(module, example, device="cpu", **options):
    return memopt.optimize(module, example, **{"budget": AMPLE, "device": device, "amp": "off"} | options)


def call(model, batch, device="cpu"):
    if isinstance(batch, dict):
        return model(**{name: value.to(device) for name, value in batch.items()})
    return model(*(value.to(device) for value in batch))


def mean_square(result):
    return result.loss if hasattr(result, "loss") else (result - 0.5).square().mean()


def adamw(model, parameters=None, **settings):
    kind = memopt.AdamW if isinstance(model, memopt.OptimizedModule) else torch.optim.AdamW
    # A large epsilon keeps rounding noise in a gradient of zero from becoming a whole step.
    return kind(parameters or model.parameters(), **{"lr": 1e-2, "eps": 1e-4} | settings)


def train(model, data, device="cpu", criterion=mean_square, optimizer=None, **settings):
    optimizer = optimizer or adamw(model, **settings)
    seed()
    losses = []
    for batch in data:
        loss = criterion(call(model, batch, device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_same_state(model, eager):
    assert list(model.state_dict()) == list(eager.state_dict())
    assert_close(model.state_dict(), eager.state_dict())


def draw_from_all(device):
    return torch.rand(1).item(), torch.rand(1, device=device).item(), random.random(), np.random.rand()


def train_both(module, data, device="cpu", *, expect="planned", criterion=mean_square, **options):
    """Requires eager's losses, weights and generator states, and returns both trained modules."""
    eager = copy.deepcopy(module).to(device)
    model = optimize(module, data[0], device, **options)
    expected, draws = train(eager, data, device, criterion), draw_from_all(device)
    assert_close(train(model, data, device, criterion), expected)
    assert draw_from_all(device) == draws
    assert_same_state(model, eager)
    report = model.report()
    assert report.mode == expect, report.paged_because
    assert 0 < report.peak_bytes <= report.budget_bytes
    return model, eager
