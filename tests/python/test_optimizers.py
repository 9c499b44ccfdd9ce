"""torch's own optimizers and gradient tools, and other people's, on an optimized module."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from twins import MODES, assert_close, assert_same_state, batches, mean_square, mlp, optimize, train

import memopt

FUSED = {
    "AdamW": functools.partial(optim.AdamW, lr=1e-2, eps=1e-4, fused=True),
    "Adam": functools.partial(optim.Adam, lr=1e-2, eps=1e-4, weight_decay=0.1),
    "SGD": functools.partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "SGD with momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
}
ON_HOST = {
    "AMSGrad": functools.partial(optim.AdamW, lr=1e-2, eps=1e-4, amsgrad=True),
    "Nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "Adafactor": optim.Adafactor,
    "RMSprop": functools.partial(optim.RMSprop, eps=1e-3),
}
ALL = FUSED | ON_HOST


def both(device, **options):
    return optimize(mlp(), batches()[0], device, **options), mlp().to(device)


def step(model, optimizer, x, before_update=lambda: None):
    mean_square(model(x.to(next(model.parameters()).device))).backward()
    found = before_update()
    optimizer.step()
    optimizer.zero_grad()
    return found


@MODES
@pytest.mark.parametrize("name", ALL)
def test_it_trains_saves_and_resumes_as_it_does_eagerly(name, mode, device):
    pair = both(device, mode=mode)
    optimizers = [ALL[name](one.parameters()) for one in pair]
    assert_close(
        *(train(one, batches(), device, optimizer=each) for one, each in zip(pair, optimizers, strict=True))
    )
    assert_close(*(each.state_dict()["state"] for each in optimizers))
    kinds = {type(value) for state in optimizers[0].state.values() for value in state.values()}
    assert (torch.Tensor in kinds) == (name in ON_HOST)

    resumed = optimize(mlp(), None, device, mode=mode)
    resumed.load_state_dict(pair[0].state_dict())
    optimizer = ALL[name](resumed.parameters())
    optimizer.load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    values = [value for state in optimizer.state.values() for value in state.values()]
    assert all(value.is_cpu for value in values if type(value) is torch.Tensor)
    train(resumed, batches(), device, optimizer=optimizer)
    train(pair[1], batches(), device, optimizer=optimizers[1])
    assert_same_state(resumed, pair[1])


def test_a_closure_may_be_called_many_times():
    pair = both("cpu")
    for one in pair:
        optimizer = optim.LBFGS(one.parameters(), max_iter=4)

        def closure(one=one, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := mean_square(one(*batches()[0]))).backward()
            return loss

        optimizer.step(closure)
    assert_same_state(*pair)


def test_schedulers_hooks_and_other_parameters_work(device):
    def run(model):
        shift, calls = nn.Parameter(torch.zeros((), device=device)), []
        optimizer = FUSED["Adam"]([*model.parameters(), shift])
        optimizer.register_step_post_hook(lambda *_: calls.append(shift.item()))
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in batches():
            train(model, [batch], device, lambda y: mean_square(y + shift), optimizer)
            schedule.step()
        return calls, model.state_dict(), optimizer.state_dict()["state"]

    assert_close(*map(run, both(device)))


@pytest.mark.parametrize("second", ["Adam", "SGD with momentum", "RMSprop"])
@pytest.mark.parametrize("overlap", [0, 2])
def test_two_optimizers_share_a_model(second, overlap, device):
    pair = both(device)
    for one in pair:
        parameters = list(one.parameters())
        optimizers = FUSED["AdamW"](parameters[: 2 + overlap]), ALL[second](parameters[2:])
        for (x,) in batches(4):
            mean_square(one(x.to(device))).backward()
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()
    assert_same_state(*pair)


def clear_one(model):
    model[0][0].weight.grad = None


def replace_one(model):
    model[1][0].bias.grad = torch.ones_like(model[1][0].bias)


USES = {
    "clip the norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "clip a part": lambda model: nn.utils.clip_grad_norm_(model[1].parameters(), 0.01),
    "clip the largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.001, float("inf")),
    "clip values": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.001),
    "log": lambda model: [each.grad.norm().item() for each in model.parameters()],
    "clip, then log": lambda model: [USES["clip the norm"](model), USES["log"](model)],
    "negate": lambda model: [each.grad.data.div_(-2).sum() for each in model.parameters()],
    "mask": lambda model: model[0][0].weight.grad[:, 3:].zero_().sum(),
    "clear one": clear_one,
    "replace one": replace_one,
}


@MODES
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("name", USES)
def test_gradients_act_as_tensors(name, accumulates, mode, device):
    def run(model):
        optimizer, found = optim.SGD(model.parameters(), lr=1, momentum=0.5), []
        for (x,) in batches():
            if accumulates:
                mean_square(model(2 * x.to(device))).backward()
                found.append(USES[name](model))
            found.append(step(model, optimizer, x, lambda: USES[name](model)))
        return found, model.state_dict()

    assert_close(*map(run, both(device, mode=mode, budget="64KiB" if device == "cpu" else "8MiB")))


def test_clipping_copies_no_gradient(monkeypatch, device):
    model, _ = both(device)
    for name in ("gradient", "set_gradient", "tensor"):
        monkeypatch.delattr(memopt._C.Model, name)
    optimizer = FUSED["AdamW"](model.parameters())
    assert step(model, optimizer, batches()[0][0], lambda: USES["clip the norm"](model)) > 0.01


def test_gradients_that_are_zeroed_in_place_stay(device):
    pair = both(device)
    for one in pair:
        optimizer = FUSED["AdamW"](one.parameters())
        for (x,) in batches():
            mean_square(one(x.to(device))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert not one[0][0].bias.grad.any()
        optimizer.step()
    assert_same_state(*pair)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "RMSprop"])
def test_a_grad_scaler_unscales_and_skips(name, device):
    def run(model):
        optimizer, scales = ALL[name](model.parameters()), []
        scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=1024)
        for index, (x,) in enumerate(batches(4)):
            scaler.scale(mean_square(model(x.to(device))) * (float("inf") if index == 1 else 1)).backward()
            if index > 2:
                scaler.unscale_(optimizer)
                scales.append(USES["clip the norm"](model).item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    assert_close(*map(run, both(device)))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
def test_under_fp16_a_grad_scaler_takes_over_the_scaling(cleared_by, set_to_none, device):
    model, eager = both(device, amp="fp16")
    optimizer, scaler = FUSED["Adam"](model.parameters()), torch.amp.GradScaler(torch.device(device).type)
    for (x,) in batches(1) + batches():
        scaler.scale(mean_square(model(x))).backward()
        scaler.step(optimizer)
        scaler.update()
        (model if cleared_by == "model" else optimizer).zero_grad(set_to_none)
    assert scaler.get_scale() == 2**15
    train(eager, batches(), device, optimizer=FUSED["Adam"](eager.parameters()))
    assert_close(model.state_dict(), eager.state_dict(), tolerance=5e-3)


def test_gradients_that_are_gone_say_so():
    model, _ = both("cpu")
    optimizer = FUSED["AdamW"](model.parameters())
    model(*batches()[0]).sum().backward()
    gradient = model[0][0].bias.grad
    optimizer.step()
    for use in (gradient.sum, optimizer.step):
        with pytest.raises(memopt.Error, match="have not been cleared"):
            use()
    optimizer.zero_grad()
    assert model[0][0].bias.grad is None
    with pytest.raises(memopt.Error, match=r"keep a clone\(\)"):
        gradient.sum()


def test_an_optimizer_of_the_original_is_refused():
    module = mlp()
    optimizer = optim.AdamW(module.parameters())
    model = optimize(module, batches()[0])
    train(module, batches(1), optimizer=optimizer)
    with pytest.raises(memopt.Error, match="parameters of the original"):
        train(model, batches(1), optimizer=optimizer)
