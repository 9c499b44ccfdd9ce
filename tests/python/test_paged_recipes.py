"""A paged result that is dropped comes back with the values that it had."""

import random

import pytest
from torch import nn
from twins import Body, assert_close, batches, optimize, seed

WIDTHS = [32, 64, 128, 256]


def program_with_writes(number):
    """Products, cheap calls and calls without a recipe, whose operands are later changed in place."""
    seed(number)
    layers, steps, widths = nn.ModuleList(), [], [32]
    for _ in range(70):
        source = random.choice([random.randrange(len(widths)), len(widths) - 1])
        kind = random.choice(["product", "cheap", "roll", "write"])
        steps.append((kind, source, len(layers)))
        if kind == "product":
            layers.append(nn.Linear(widths[source], random.choice(WIDTHS)).requires_grad_(False))
        if kind != "write":
            widths.append(layers[-1].out_features if kind == "product" else widths[source])

    def forward(module, x):
        values = [module.first(x)]
        for kind, source, layer in steps:
            value = values[source]
            if kind == "write":
                value.add_(1)
            elif kind == "product":
                values.append(module.layers[layer](value))
            else:
                values.append(value * 0.9 if kind == "cheap" else value.roll(1, 0))
        return sum(value.mean(1) for value in values)

    return Body(forward, first=nn.Linear(32, 32), layers=layers)


def two_steps(model, x):
    seen = []
    for _ in range(2):  # The second has an order to evict by.
        leaf = x.clone().requires_grad_()
        result = model(leaf)
        result.square().mean().backward()
        seen += [result.detach(), leaf.grad * len(x)]
    return seen


@pytest.mark.parametrize("recompute", ["auto", "always"])
@pytest.mark.parametrize("number", range(8))
def test_operands_may_be_written_after_their_results_are_made(number, recompute, device):
    module, x = program_with_writes(number), batches(rows=512)[0][0].to(device)
    model = optimize(module, (x,), device, mode="paged", recompute=recompute, budget="3500KiB")
    assert_close(two_steps(model, x), two_steps(module.to(device), x))
    assert model.report().recomputed_bytes > 0


@pytest.mark.parametrize("kib", range(3000, 4900, 300))
@pytest.mark.parametrize("made_by", ["product", "cheap call"])
def test_fetching_an_operand_to_write_it_does_not_drop_its_result(made_by, kib):
    def forward(module, x):
        operand = module.first(x).cumsum(1)
        result = module.wider(operand) if made_by == "product" else operand * 2
        crowd = [result.cumsum(1), result.cumsum(0)]  # These push the operand off the device.
        total = sum(each.mean(1) for each in (*crowd, result))
        operand.add_(1)
        return sum(each.mean(1) for each in (*crowd, operand, result)) - total

    seed()
    module = Body(forward, first=nn.Linear(32, 128), wider=nn.Linear(128, 144).requires_grad_(False))
    x = batches(rows=2048)[0][0]
    model = optimize(module, (x,), mode="paged", recompute="always", budget=f"{kib}KiB")
    assert_close(model(x), module(x))
