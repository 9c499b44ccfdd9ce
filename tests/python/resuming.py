"""Resumes a module whose forward changes its attributes, in each order that users do."""

import pytest
from twins import Body, adamw, batches, mlp, optimize, train


def counts(self, y):
    self.kept += 1
    return y / self.kept


def module_with(behaviour, kept):
    return Body(lambda self, x: behaviour(self, self.layers(x)), layers=mlp(), kept=kept)


def resumed(make, order, count, folder, device="cpu"):
    model = optimize(make(), batches()[0], device)
    train(model, batches(count), device, optimizer=(optimizer := adamw(model)))
    model.save_checkpoint(folder)
    if order == "rolled back":
        train(model, batches(2), device, optimizer=optimizer)
    else:
        model = optimize(make(), batches()[0], device)
    model.load_checkpoint(folder)
    if order == "saved again":
        model.save_checkpoint(folder)
        model.load_checkpoint(folder)
    return model


def later_losses(eager, count, device="cpu"):
    train(eager.to(device), batches(count), device, optimizer=(optimizer := adamw(eager)))
    return train(eager, batches(3), device, optimizer=optimizer)


ORDERS = pytest.mark.parametrize("order", ["new model", "saved again", "rolled back"])
