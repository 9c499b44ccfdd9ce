"""Prints where memopt was found, and the losses of an ordinary loop beside eager's."""

import copy
import json

import torch

import memopt


def losses_of(model, optimizer):
    losses = []
    for _ in range(5):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
batch = torch.randn(16, 128)
eager = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8)))
model = memopt.optimize(copy.deepcopy(eager), (batch,), budget="1MiB", device="cpu")
result = {
    "file": memopt.__file__,
    "losses": losses_of(model, memopt.AdamW(model.parameters())),
    "eager": losses_of(eager, torch.optim.AdamW(eager.parameters())),
}
print(json.dumps(result))
