"""Python code that runs in the backward pass: hooks and autograd functions."""

import random
import re

import pytest
import torch
from torch import nn
from twins import (
    MODES,
    WIDTH,
    Body,
    adamw,
    assert_close,
    assert_same_state,
    batches,
    mean_square,
    mlp,
    optimize,
    train,
    train_both,
)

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
@pytest.mark.parametrize(
    "behaviour",
    [hook_reads_what_forward_set, differentiates_again, hook_reads_a_buffer, calls_a_submodule_again],
)
@pytest.mark.parametrize("static", [False, True])
def test_it_gives_eagers_gradients(behaviour, mode, static, device):
    train_both(Net(behaviour), batches(4), device, expect=mode, mode=mode, static=static)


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
    loss = model(*batches(rows=2)[0]).sum()
    with pytest.raises(IndexError, match="out of bounds"):
        loss.backward()
    assert "in mem-opt" in repr(model.weights)
    assert_close(train(model, batches()), train(Net(fails_on_small_batches), batches()))


@MODES
@pytest.mark.parametrize("is_early", [True, False])
def test_a_hook_runs_once_in_each_backward_pass_and_keeps_real_gradients(mode, is_early, device):
    def watch(module):
        seen = []
        module[1].register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs[0], outputs[0])))
        return seen

    data = batches(2) + batches(2, rows=5)
    eager, module = mlp().to(device), mlp()
    expected, actual = watch(eager), watch(module) if is_early else None
    model = optimize(module, data[0], device, mode=mode)
    actual = actual if is_early else watch(model)
    model(*data[0])
    assert actual == []
    assert_close(train(model, data, device), train(eager, data, device))
    assert_close(actual, expected)
    assert model.report().mode == mode


class Reversed(torch.autograd.Function):
    strength = None

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -Reversed.strength * gradient


@pytest.mark.parametrize("kind", [float, lambda number: torch.full((WIDTH,), number)])
def test_it_sees_what_the_loop_has_set_since_forward(kind, monkeypatch):
    def run(model):
        optimizer = adamw(model)
        for step, (x,) in enumerate(batches(4)):
            loss = mean_square(model(x))
            Reversed.strength = kind(0.5 - step // 2)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    monkeypatch.setattr(Reversed, "strength", kind(1.0))
    module = Net(lambda self, hidden: self.second(Reversed.apply(hidden)))
    model = run(optimize(module, batches()[0]))
    assert_same_state(model, run(module))
    assert model.report().mode == "planned"


@MODES
def test_retain_grad_inside_the_model_gives_a_gradient(mode):
    def retains(self, hidden):
        self.mask = hidden
        hidden.retain_grad()
        return self.second(hidden)

    pair = optimize(Net(retains), batches()[0], mode=mode), Net(retains)
    for one in pair:
        (one(*batches()[0]).sum() + one.mask.square().sum()).backward()
    assert_close(*(one.mask.grad for one in pair))


def test_a_hook_that_starts_to_read_values_later_turns_the_model_to_paged_mode(device):
    def make():
        norms, gradients = [], []

        def logs(self, hidden):
            def log(gradient):
                gradients.append(gradient)
                if len(self.calls) > 2:
                    norms.append(gradient.norm().item())

            self.calls.append(random.random())
            hidden.register_hook(log)
            return self.second(hidden) * self.calls[-1]

        module = Net(logs)
        module.calls = []
        return module, [norms, gradients, module.calls]

    (module, actual), (eager, expected) = make(), make()
    model = optimize(module, batches()[0], device)
    assert_close(train(model, batches(4), device), train(eager.to(device), batches(4), device))
    assert_close(actual, expected)
    assert model.report().mode == "paged"


@pytest.mark.parametrize("rows", [[8] * 6, [16, 15, 14, 13, 12, 11, 10, 9]])
@pytest.mark.parametrize("hooked", [{0}, {1, 2, 3, 4}])
def test_a_hook_that_is_added_after_forward_acts_only_in_its_own_step(hooked, rows, device):
    def keeps(self, x):
        self.kept = self.layers(x)
        return mean_square(self.kept)

    def run(model):
        gradients = []
        for step, count in enumerate(rows):
            loss = model(batches(1, count)[0][0].to(device))
            if step in hooked:
                model.kept.register_hook(lambda gradient: gradient * 2)
            loss.backward()
            gradients.append(model.layers[0][0].weight.grad.clone())
            model.zero_grad()
        return gradients

    model = optimize(Body(keeps, layers=mlp()), None, device)
    assert_close(run(model), run(Body(keeps, layers=mlp()).to(device)), tolerance=1e-6)
    assert model.report().mode == "planned"


def test_what_a_function_puts_on_its_context_stays_within_the_budget():
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.parts = [x + 0], 2 * x
            context.factor = context.parts[1]
            context.parts = list(context.parts[0])
            return x * x

        @staticmethod
        def backward(context, gradient):
            return gradient * (context.factor / 2 + context.parts[0])

    model, _ = train_both(Net(lambda self, hidden: self.second(Squared.apply(hidden))), batches())
    assert len(set(re.findall(r"output\d+", model.ir()))) == 1


def test_a_saved_tensor_that_forward_overwrites_is_an_error():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimize(Net(lambda self, hidden: hidden.exp().add_(1)), batches()[0])


@MODES
def test_hooks_and_retain_grad_after_the_call_see_the_whole_gradient(mode, device):
    def keeps(self, hidden):
        self.mask = hidden
        return self.second(hidden)

    def run(model):
        optimizer, seen = adamw(model), []
        for (x,) in batches():
            loss = mean_square(model(x.to(device))) + model.mask.mean()
            model.mask.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(min=0))
            model.mask.retain_grad()
            loss.backward()
            seen.append(model.mask.grad)
            optimizer.step()
            optimizer.zero_grad()
        return seen, model.state_dict()

    assert_close(run(optimize(Net(keeps), batches()[0], device, mode=mode)), run(Net(keeps).to(device)))


@pytest.mark.parametrize("operator", [lambda x: x.cumprod(1), lambda x: x.prod(0)])
def test_a_formula_that_looks_for_zeros_in_an_input_looks_in_every_call(operator):
    module = Body(lambda self, x: self.layers(operator(x)), layers=mlp())
    inputs = [1 + x / 8 for (x,) in batches()]
    inputs[2][3, 5] = 0
    model = optimize(module, (inputs[0].clone().requires_grad_(),))
    for x in inputs:
        pair = [x.clone().requires_grad_() for _ in range(2)]
        for one, given in zip((model, module), pair, strict=True):
            mean_square(one(given)).backward()
        assert_close(pair[0].grad, pair[1].grad)


def test_unpacking_a_saved_tensor_runs_in_every_backward_pass():
    def make():
        passes = []

        def saves(self, hidden):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x * len(passes)):
                return self.second(hidden)

        return Net(saves), lambda result: passes.append(0) or mean_square(result)

    (module, ours), (eager, theirs) = make(), make()
    model = optimize(module, batches()[0])
    assert_close(train(model, batches(4), criterion=ours), train(eager, batches(4), criterion=theirs))


def test_a_hook_that_forward_puts_on_a_parameter_is_refused():
    def hooks(self, hidden):
        self.second[0].weight.register_hook(print)
        return self.second(hidden)

    with pytest.raises(memopt.Error, match=r"second\.0\.weight has a gradient hook"):
        optimize(Net(hooks), batches()[0])


def test_a_hook_after_the_call_outlives_its_tensor():
    def criterion(results):
        results[0].register_hook(lambda gradient: 3 * gradient)
        return mean_square(results[1])

    train_both(Net(lambda self, hidden: (hidden, self.second(hidden))), batches(), criterion=criterion)
