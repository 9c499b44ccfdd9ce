"""With no example, the first call plans."""

import copy
import time

import pytest
import torch
from test_templates import language_model, padded
from torch import nn
from twins import (
    MODES,
    WIDTH,
    Body,
    adamw,
    assert_close,
    assert_same_state,
    batches,
    call,
    mlp,
    optimize,
    train,
)

import memopt


def out_of_order():
    """Its tensors are used in another order than they are declared in, and a table is read without a cast."""

    def forward(self, x):
        return self.last(self.norm(self.first(x)) + self.table.weight)

    layers = mlp(depth=2, dropout=0.1)
    return Body(
        forward, last=layers[0], table=nn.Embedding(1, WIDTH), norm=nn.BatchNorm1d(WIDTH), first=layers[1]
    )


def grouped(model):
    first, *rest = model.parameters()
    return adamw(model, [{"params": [first], "lr": 0.1}, {"params": rest[:-1]}])


@MODES
@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script])
def test_it_trains_from_the_weights_that_optimize_was_given(mode, convert, device):
    module = mlp(dropout=0.2)
    model = optimize(convert(module), None, device, mode=mode)
    assert_same_state(model, module)
    expected = train(module.to(device), batches(), device)
    assert_close(train(model, batches(), device), expected)
    assert_same_state(model, module)
    assert model.report().mode == mode


@pytest.mark.parametrize(
    ("dtype", "amp"),
    [(torch.float32, "off"), (torch.float32, "bf16"), (torch.float32, "fp16"), (torch.bfloat16, "bf16")],
)
@pytest.mark.parametrize("way", ["checkpoint", "state dicts"])
def test_what_is_loaded_before_the_first_call_is_kept_exactly(way, dtype, amp, tmp_path):
    data = [(x.to(dtype),) for (x,) in batches()]

    def start(example):
        model = optimize(out_of_order().to(dtype), example, amp=amp, loss_scale=8)
        return model, grouped(model)

    def resume(example):
        model, optimizer = start(example)
        if way == "checkpoint":
            assert model.load_checkpoint(tmp_path) == len(data)
        else:
            model.load_state_dict(first.state_dict())
            optimizer.load_state_dict(first_optimizer.state_dict())
        with pytest.raises(RuntimeError, match=r"shapes|size"):
            model(data[0][0][:, :3])
        return train(model, data, optimizer=optimizer), model.state_dict(), optimizer.state_dict()["state"]

    first, first_optimizer = start(data[0])
    train(first, data, optimizer=first_optimizer)
    first.save_checkpoint(tmp_path)
    assert_close(resume(None), resume(data[0]), tolerance=0)


def test_an_evaluation_may_come_first():
    module, (x,) = out_of_order(), batches()[0]
    model = optimize(copy.deepcopy(module), None)
    with torch.no_grad():
        assert_close(model.eval()(x), module.eval()(x))
    assert_close(train(model.train(), batches()), train(module.train(), batches()))


def test_a_budget_that_is_too_small_shows_at_the_first_call():
    model = optimize(mlp(), None, budget="64KiB")
    with pytest.raises(memopt.Error, match="no plan until its first call"):
        model.report()
    with pytest.raises(memopt.BudgetError):
        model(*batches(rows=4096)[0])
    assert_close(train(model, batches()), train(mlp(), batches()))


def test_a_long_preparation_shows_its_progress():
    def dawdles(self, x):
        time.sleep(3.1)
        return self.layers(x)

    lines = []
    optimize(Body(dawdles, layers=mlp()), batches()[0], progress=lines.append)
    assert "measuring aten.addmm in layers.0.0" in lines[0]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_first_larger_plan_allows_for_the_spread_of_the_batches(accumulate, device):
    eager = language_model().to(device)
    model, losses, searches = optimize(eager, None, device), [], []
    for each in (eager, model):
        optimizer = adamw(each)
        for index, length in enumerate([60, 28, 66, 50, 110, 40], 1):
            (loss := call(each, padded(length), device).loss).backward()
            losses.append(loss.item())
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            if each is model:
                searches.append(model.report().solver_runs)
    assert_close(losses[6:], losses[:6])
    assert searches[2] == searches[-1]
