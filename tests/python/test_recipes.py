"""What training scripts do to parameters, gradients and optimizers, beside the plain loop."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from twins import WIDTH, assert_close, batches, mean_square, mlp, optimize

import memopt

X = batches()[0][0]


def loss(model):
    return mean_square(model(X.to(next(model.parameters()).device)))


def adam(model):
    return optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def steps(model, optimizer, count=3):
    for _ in range(count):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss(model).item()


def keeps_a_gradient_that_it_replaces(model):
    loss(model).backward()
    weight = next(model.parameters())
    old, weight._grad = weight.grad, torch.ones_like(weight)
    return old.clone(), weight.grad.clone()


def gives_a_view_other_data(model):
    view = next(model.parameters()).detach()
    view.data = torch.ones_like(view)
    return view.sum().item()


def penalizes_weights_before_any_call(model):
    sum(each.square().sum() for each in model.parameters()).backward()
    return steps(model, adam(model))


def freezes_between_forward_and_backward(model):
    optimizer, result = adam(model), loss(model)
    model[0].requires_grad_(False)
    result.backward()
    optimizer.step()


def reads_and_resets_the_state(model):
    optimizer = adam(model)
    steps(model, optimizer)
    moment = optimizer.state[next(model.parameters())]["exp_avg"].mul_(2).clone()
    steps(model, optimizer)
    optimizer.state.clear()
    return moment, steps(model, optimizer)


def asks_distributed_checkpoint_for_the_state(model):
    optimizer = adam(model)
    steps(model, optimizer)
    return copy.deepcopy(get_state_dict(model, optimizer)[1]["state"]), steps(model, optimizer)


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self):
        self.inner.step()


def wraps_an_optimizer_that_has_stepped(model):
    inner = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return steps(model, inner), steps(model, Wrapper(inner)), steps(model, inner)


class KnowsItsParameters(optim.Optimizer):
    def __init__(self, parameters):
        self.rates = dict.fromkeys(parameters, 0.1)
        super().__init__(list(self.rates), {})

    @torch.no_grad()
    def step(self):
        for parameter, rate in self.rates.items():
            parameter.sub_(parameter.grad, alpha=rate * getattr(parameter, "lr_scale", 1))
        self.zero_grad()


def steps_by_identity_and_attributes(model):
    next(model.parameters()).lr_scale = 3
    optimizer = KnowsItsParameters(model.parameters())
    for _ in range(3):
        loss(model).backward()
        optimizer.step()


class SharpnessAware(optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        shifts = {each: 0.5 * each.grad for each in self.param_groups[0]["params"]}
        for parameter, shift in shifts.items():
            parameter.add_(shift)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for parameter, shift in shifts.items():
            parameter.sub_(shift)
        super().step()


def moves_the_weights_before_its_closure(model):
    optimizer = SharpnessAware(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        loss(model).backward()
        optimizer.step(lambda: loss(model).backward())
        optimizer.zero_grad()


def copies_the_model_with_its_optimizer(model):
    optimizer, file = adam(model), io.BytesIO()
    steps(model, optimizer)
    torch.save((model, optimizer), file)
    file.seek(0)
    return steps(*copy.deepcopy((model, optimizer))), steps(*torch.load(file, weights_only=False))


def scales_for_two_optimizers(model):
    scaler = torch.amp.GradScaler(next(model.parameters()).device.type)
    scaler.scale(loss(model)).backward()
    next(model[0].parameters()).grad.fill_(torch.inf)
    for optimizer in (adam(model[0]), adam(model[1:])):
        scaler.step(optimizer)


RECIPES = [
    keeps_a_gradient_that_it_replaces,
    gives_a_view_other_data,
    penalizes_weights_before_any_call,
    freezes_between_forward_and_backward,
    reads_and_resets_the_state,
    asks_distributed_checkpoint_for_the_state,
    wraps_an_optimizer_that_has_stepped,
    steps_by_identity_and_attributes,
    moves_the_weights_before_its_closure,
    copies_the_model_with_its_optimizer,
    scales_for_two_optimizers,
]


@pytest.mark.parametrize("example", [(X,), None], ids=["example", "no example"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_gives_eagers_results_and_weights(recipe, example, device):
    pair = optimize(mlp(), example, device), mlp().to(device)
    assert_close(*((recipe(model) or 0, model.state_dict()) for model in pair))


def test_a_run_that_has_unfrozen_parameters_resumes(device):
    def unfrozen():
        module = mlp()
        module[0].requires_grad_(False)
        model = optimize(module, (X,), device).requires_grad_()
        return model, adam(model)

    first, second = unfrozen(), unfrozen()
    steps(*first)
    for target, source in zip(second, first, strict=True):
        target.load_state_dict(source.state_dict())
    assert_close(steps(*second), steps(*first))


def test_writes_that_change_nothing_keep_the_masters(device):
    model = optimize(mlp().bfloat16(), (X.bfloat16(),), device, amp="bf16")
    mean_square(model(X.bfloat16().to(device))).backward()
    optim.SGD(model.parameters(), lr=1e-3).step()
    before = model.state_dict(dtype=torch.float32)
    assert any((value != value.bfloat16()).any() for value in before.values())
    for parameter in model.parameters():
        backup, parameter.data = parameter.data.clamp_(-9, 9), torch.zeros_like(parameter)
        parameter.data = backup
    assert_close(model.state_dict(dtype=torch.float32), before, tolerance=0)


def test_a_step_whose_closure_overflows_in_fp16_is_skipped(device):
    model = optimize(mlp(), (X,), device, amp="fp16")
    optimizer, before = optim.RMSprop(model.parameters(), lr=1e-3), loss(model).item()

    def closure(factor):
        optimizer.zero_grad()
        (factor * loss(model)).backward()

    for _ in range(2):
        optimizer.step(lambda: closure(1e9))
    assert loss(model).item() == before
    optimizer.step(lambda: closure(1e-2))
    assert loss(model).item() < before


def test_clipping_by_value_does_not_hide_an_overflow_in_fp16(device):
    model = optimize(nn.Linear(WIDTH, WIDTH), (X,), device, amp="fp16")
    before = copy.deepcopy(model.state_dict())
    (1e9 * model(X.abs().to(device)).sum()).backward()
    nn.utils.clip_grad_value_(model.parameters(), 1)
    adam(model).step()
    assert_close(model.state_dict(), before, tolerance=0)


def test_batch_norm_outside_the_model_updates_its_statistics(device):
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    pair = optimize(module, None, device), copy.deepcopy(module).to(device)
    for model in pair:
        with torch.no_grad():
            model[1].forward(X.reshape(-1, WIDTH).to(device) + 3)
    assert_close(*(model.state_dict() for model in pair))


def test_another_tensor_that_takes_a_weights_data_fails_with_a_message():
    model, plain = optimize(mlp(), None), mlp()
    next(plain.parameters()).data = next(model.parameters()).data
    with pytest.raises(RuntimeError, match=r"assign a clone\(\)"):
        plain(X)
    assert_close(torch.from_dlpack(next(model.parameters()).detach()), next(mlp().parameters()))


def test_large_results_are_right_after_numpy_has_refilled_the_input():
    class WithLoss(nn.Linear):
        def forward(self, x):
            return (result := super().forward(x)).square().mean(), result

    module, array = WithLoss(1024, 256), np.ones((512, 1024), np.float32)
    with torch.no_grad():
        results = [one(torch.from_numpy(array))[1] for one in (memopt.optimize(module, device="cpu"), module)]
    array[:] = 0
    assert_close(*results)


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_forward_sees_the_seed_that_the_caller_has_set(mode, device):
    class Seeded(nn.Linear):
        def forward(self, x):
            self.seeds = initial_seed(), torch.cuda.initial_seed() if x.is_cuda else torch.initial_seed()
            return nn.functional.dropout(super().forward(x)) + self.seeds[1]

    initial_seed, module = torch.initial_seed, Seeded(WIDTH, WIDTH)
    model = optimize(module, None, device, mode=mode)
    for seed in (3, 4):
        results = []
        for one in (model, copy.deepcopy(module).to(device)):
            torch.manual_seed(seed)
            results.append([one(X.to(device)), one.seeds])
        assert_close(*results)
    assert model.report().mode == mode


def test_methods_that_a_module_holds_are_bound_to_the_copy(device):
    class Bound(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH, bias=False)
            self.first, self.second = self.product, functools.partial(Bound.product, self)
            self.register_forward_hook(self.after)

        def product(self, x):
            return x @ self.weight

        def after(self, module, arguments, result):
            return self.product(result)

        def forward(self, x):
            return self.second(self.first(x))

    eager = Bound()
    model = optimize(eager, None, device)
    assert_close(*(steps(one, adam(one)) for one in (model, eager)))
    plain = model.static_module()
    assert plain.first.__self__ is plain
    assert_close(plain(X), eager(X))
