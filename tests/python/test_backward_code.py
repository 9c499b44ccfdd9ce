"""Python code that runs in the backward pass: hooks and autograd functions."""

import pytest
import torch
from torch import nn
from twins import WIDTH, batches, mlp, optimize, train_both

import memopt


class Net(nn.Module):
    def __init__(self, behaviour):
        super().__init__()
        self.first, self.second = mlp(depth=2)
        self.behaviour, self.mask = behaviour, None
        self.weights = nn.Buffer(torch.linspace(0, 1, WIDTH))

    def forward(self, x):
        return self.behaviour(self, self.first(x))


def hook_reads_what_forward_set(self, hidden):
    self.mask = hidden > 0
    hidden.register_hook(lambda gradient: gradient if self.mask is None else gradient * self.mask)
    return self.second(hidden)


def hook_reads_a_buffer(self, hidden):
    hidden.register_hook(lambda gradient: gradient * self.weights)
    return self.second(hidden)


class Again(torch.autograd.Function):
    """Calls `layer` again in backward. Without `weights`, a backward() of its own trains the layer."""

    @staticmethod
    def forward(context, layer, x, *weights):
        context.layer, context.weights = layer, weights
        context.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = context.layer(x)
        if context.weights:
            return None, *torch.autograd.grad(y, (x, *context.weights), gradient)
        y.backward(gradient)
        return None, x.grad


def differentiates_again(self, hidden):
    weight = self.second[0].weight
    return Again.apply(lambda x: (x @ weight).tanh(), hidden, weight) + self.second(hidden)


def calls_a_submodule_again(self, hidden):
    return Again.apply(self.second, hidden, *self.second.parameters())


def hook_reads_a_value(self, hidden):
    hidden.register_hook(lambda gradient: gradient / gradient.abs().max().item())
    return self.second(hidden)


def checkpoints_by_hand(self, hidden):
    weight = self.second[0].weight
    return Again.apply(lambda x: x @ weight, hidden)


@pytest.mark.parametrize("mode", ["planned", "paged"])
@pytest.mark.parametrize("behaviour", [hook_reads_what_forward_set, differentiates_again])
def test_it_gives_eagers_gradients(behaviour, mode, device):
    train_both(Net(behaviour), batches(4), device, expect=mode, mode=mode)


@pytest.mark.parametrize("behaviour", [hook_reads_a_buffer, calls_a_submodule_again])
def test_it_reaches_the_modules_tensors_in_a_plan_and_is_told_why_not_in_paged_mode(behaviour, device):
    train_both(Net(behaviour), batches(), device)
    with pytest.raises(memopt.Error, match="fetch it in forward"):
        optimize(Net(behaviour), batches()[0], device, mode="paged")


def test_reading_a_value_in_it_leads_to_paged_mode(device):
    train_both(Net(hook_reads_a_value), batches(), device, expect="paged")


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_a_backward_call_of_its_own_is_refused(mode, device):
    with pytest.raises(memopt.Error, match=r"calls backward\(\) again"):
        optimize(Net(checkpoints_by_hand), batches()[0], device, mode=mode)


def test_a_failure_in_it_leaves_the_module_as_it_was():
    def fails_on_small_batches(self, hidden):
        self.mask = hidden > 0
        hidden.register_hook(lambda gradient: gradient * gradient[4])
        return self.second(hidden)

    model = optimize(Net(fails_on_small_batches), batches()[0])
    with pytest.raises(memopt.Error, match="out of bounds"):
        model(*batches(rows=2)[0])
    assert model.mask is None
    assert "in mem-opt" in repr(model.weights)
