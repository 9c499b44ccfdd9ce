"""A backward pass that writes to a buffer, with other calls before it."""

import copy

import pytest
import torch
from torch import nn
from twins import WIDTH, adamw, assert_same_state, batches, optimize, seed, train_both


class Observe(torch.autograd.Function):
    @staticmethod
    def forward(context, x, level):
        context.level = level
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.level.mul_(0.5).add_(gradient.abs().max())
        return gradient, None


class Observed(nn.Linear):
    """Scales its result by the size of earlier gradients, and counts its calls."""

    def __init__(self):
        seed()
        super().__init__(WIDTH, WIDTH)
        self.level, self.calls = nn.Buffer(torch.ones(())), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return Observe.apply(super().forward(x) * (self.level + self.calls), self.level).square().mean()


def in_order(model, x):
    for loss in [model(x), model(2 * x), model(3 * x)]:
        loss.backward()


def in_reverse(model, x):
    for loss in reversed([model(x), model(2 * x), model(3 * x)]):
        loss.backward()


def around_an_evaluation(model, x):
    loss = model(x)
    with torch.no_grad():
        model(2 * x)
    loss.backward()


def around_a_look(model, x):
    loss = model(x)
    model.state_dict()
    loss.backward()


def trained_in(order, module, device):
    eager, model = copy.deepcopy(module).to(device), optimize(module, batches()[0], device)
    for one in (eager, model):
        optimizer = adamw(one)
        for (x,) in batches():
            order(one, x.to(device))
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, eager)
    return model.report().mode


def test_the_usual_loop_stays_planned(device):
    train_both(Observed(), batches(), device)


@pytest.mark.parametrize(
    ("order", "mode"),
    [(in_order, "paged"), (in_reverse, "paged"), (around_an_evaluation, "paged"), (around_a_look, "planned")],
)
def test_no_write_is_lost(order, mode, device):
    assert trained_in(order, Observed(), device) == mode


def test_writes_in_forward_alone_stay_planned(device):
    class Normed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).tanh().square().mean()

    seed()
    assert trained_in(in_order, Normed(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)), device) == "planned"


def test_a_model_that_must_stay_planned_refuses_and_keeps_its_buffers():
    [(x,)] = batches(1)
    eager, model = Observed(), optimize(Observed(), (x,), mode="planned")
    first, _ = model(x), model(2 * x)
    eager(x), eager(2 * x)
    with pytest.raises(RuntimeError, match="backward writes to the model's state"):
        first.backward()
    assert_same_state(model, eager)
