"""A module's Python runs in every call, so nothing that steers it can be missed."""

import copy
import functools
import gc
import re
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from twins import (
    AMPLE,
    MODES,
    WIDTH,
    Body,
    adamw,
    assert_close,
    assert_same_state,
    batches,
    far,
    mean_square,
    mlp,
    optimize,
    seed,
    train,
    train_both,
)

import memopt


def after_layers(behaviour, dropout=0.2):
    return Body(lambda self, x, *rest: behaviour(self.layers(x), *rest), layers=mlp(dropout=dropout))


STEERED = {
    "number": (lambda step, device: 1.0 + step, lambda y: y / far().value),
    "branch": (lambda step, device: step % 2, lambda y: y.sin() if far().value else y),
    "detach": (lambda step, device: step % 2, lambda y: y + (y.detach() if far().value else y)),
    "tensor": (
        lambda step, device: torch.full((WIDTH, WIDTH), 0.1 * step, device=device),
        lambda y: y @ far().value.t(),
    ),
    "array": (
        lambda step, device: np.full(WIDTH, step, np.float32),
        lambda y: y + torch.from_numpy(far().value).to(y.device),
    ),
    "generator": (lambda step, device: np.random.default_rng(step), lambda y: y * far().value.random()),
}


@pytest.mark.parametrize("name", STEERED)
def test_it_follows_whatever_the_loop_changes(name, elsewhere, device):
    value_at, behaviour = STEERED[name]

    def run(model):
        seed()
        optimizer, losses = adamw(model), []
        for step, (x,) in enumerate(batches(5)):
            elsewhere.value = value_at(step, device)
            losses.append(loss := mean_square(model(x.to(device))))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    elsewhere.value = value_at(0, device)
    model, eager = optimize(after_layers(behaviour), batches()[0], device), after_layers(behaviour).to(device)
    assert_close(run(model), run(eager))
    assert_same_state(model, eager)
    assert model.report().mode == "planned" and model.report().solver_runs <= 2


def test_it_runs_once_in_each_call_whatever_backward_needs(elsewhere):
    def two_results(y):
        far().runs += 1
        return y.sum(), y.square().sum()

    elsewhere.runs = 0
    model, (x,) = optimize(after_layers(two_results), batches()[0]), batches()[0]
    elsewhere.runs = 0
    first, second = model(x), model(x[:5])
    with torch.no_grad():
        model(x)
    (first[1] + second[0] + second[1]).backward()
    assert elsewhere.runs == 3


def test_an_array_that_changes_between_two_reads_gives_both_values():
    def accumulates(y):
        array = np.zeros(WIDTH, np.float32)
        shared = torch.from_numpy(array)
        for value in (1, 2):
            array[:] = value
            y = y + shared
        return y

    train_both(after_layers(accumulates), batches())


@MODES
@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_a_cached_table_becomes_an_ordinary_tensor(mode, amp, device):
    @functools.lru_cache
    def table(rows, where):
        return torch.arange(rows * WIDTH, device=where).view(rows, WIDTH).cos()

    module = after_layers(lambda y: y * table(len(y), y.device), dropout=0)
    model = optimize(module, batches()[0], device, mode=mode, amp=amp)
    for (x,) in batches(2) + batches(2, rows=3):
        assert_close(model(x), module(x), tolerance=1e-4 if amp == "off" else 2e-2)
    where = model.device
    del model
    assert_close(table(3, where), torch.arange(3 * WIDTH).view(3, WIDTH).cos())


def test_a_tensor_that_only_a_trial_run_made_says_so(elsewhere):
    elsewhere.seen = []
    optimize(after_layers(lambda y: far().seen.append(y.detach()) or y), batches()[0])
    with pytest.raises(RuntimeError, match="trial run"):
        elsewhere.seen[0].sum()


KEPT = {
    "itself": lambda y: y,
    "data": lambda y: y.data,
    "bits": lambda y: y.view(torch.int32).view(torch.float32),
    "a slice": lambda y: y[2:, ::2],
    "a literal": lambda y: torch.tensor([1.0, 2.0], device=y.device).mul_(y[0, :2]),
}


@MODES
@pytest.mark.parametrize("name", KEPT)
def test_what_it_keeps_anywhere_has_values_and_gradients(name, mode, elsewhere, device):
    def keeps(y):
        far().kept = KEPT[name](y)
        return y.cos()

    def criterion(result):
        return mean_square(result) + elsewhere.kept.square().mean()

    train_both(after_layers(keeps), batches(), device, criterion=criterion, mode=mode, expect=mode)


def test_only_what_is_kept_leaves_the_plan():
    def makes_garbage(y):
        cycle = [y.exp()]
        cycle.append(cycle)
        return y.exp().view(-1)

    model = optimize(after_layers(makes_garbage), batches()[0], amp="bf16")
    assert len(set(re.findall(r"output\d+", model.ir()))) == 1


def test_a_call_leaves_nothing_alive():
    model = optimize(mlp(), batches()[0])
    gc.disable()
    try:
        for runs_backward in (True, False):
            result = model(*batches()[0])
            if runs_backward:
                result.sum().backward()
            reference = weakref.ref(result)
            del result
            assert reference() is None
    finally:
        gc.enable()


def test_a_failed_call_leaves_no_stand_in_behind():
    def fails(self, x):
        self.last = self.layers(x)
        self.seen.append(self.last.detach())
        return self.last[4]

    model = optimize(Body(fails, layers=mlp(), last=None, seen=[]), batches()[0])
    with pytest.raises(IndexError):
        model(*batches(rows=2)[0])
    assert (model.last, model.seen) == (None, [])


READS = {
    "a number": lambda y, lengths: y[:, : lengths.max()],
    "a list": lambda y, lengths: torch.cat([part.mean(0) for part in y[:6].split(lengths.tolist())]),
    "a mask": lambda y, lengths: y[torch.arange(8, device=y.device) < lengths[0]],
    "a branch": lambda y, lengths: y.sin() if (lengths == 3).all() else y,
    "a message": lambda y, lengths: y * len(f"{10 ** lengths[0]}"),
    "repeats": lambda y, lengths: y[:2].repeat_interleave(lengths, dim=0),
}


@pytest.mark.parametrize("name", READS)
def test_what_follows_from_the_inputs_is_computed_for_real(name, device):
    data = [
        (x, torch.tensor([first, 6 - first])) for (x,), first in zip(batches(4), (5, 3, 2, 5), strict=True)
    ]
    train_both(after_layers(READS[name]), data, device)


def test_a_config_is_shared_with_the_original_and_its_weights_are_not():
    def scales(self, x):
        return self.listed[0](x) * self.config["scale"] + self.teacher[0](x)

    teacher, layers, (x,) = nn.Linear(WIDTH, WIDTH).requires_grad_(False), mlp(), batches()[0]
    module = Body(scales, layers=layers, listed=[layers], config={"scale": 1.0}, teacher=[teacher])
    model = optimize(module, (x,))
    module.config["scale"] = 3.0
    teacher.weight.mul_(2)
    before = module(x)
    assert_close(model(x), before)
    train(model, batches())
    assert torch.equal(module(x), before) and not torch.allclose(model(x), before)
    assert model.static_module().config is not module.config


def test_a_gradient_that_cannot_reach_its_tensor_is_refused(elsewhere):
    elsewhere.shift = torch.zeros(WIDTH, requires_grad=True)
    with pytest.raises(memopt.Error, match="pass it as an argument"):
        optimize(after_layers(lambda y: y + far().shift), batches()[0])


def test_a_function_transform_works_inside():
    train_both(after_layers(torch.func.grad(lambda y: y.sin().sum())), batches())


def test_a_wrong_guess_of_the_plan_leaves_no_trace(elsewhere, monkeypatch, device):
    """A shape's usual plan starts before the model has run, on the CPU backend only under stress."""
    monkeypatch.setenv("MEMOPT_STRESS", "1")

    def behaviour(y):
        if far().step == 12:
            raise ValueError("a bad batch")
        return (y.sin() if far().step in (4, 16) else y) * far().scales[far().step // 8]

    def run(model):
        seed()
        optimizer, losses = adamw(model), []
        for elsewhere.step in range(20):
            try:
                losses.append(loss := mean_square(model(x)))
            except ValueError:
                seed(1)  # Eager code has drawn for the layers before the failure.
                continue
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    x, elsewhere.step, elsewhere.scales = batches()[0][0].to(device), 0, torch.rand(3, WIDTH, device=device)
    model, eager = optimize(after_layers(behaviour), (x,), device), after_layers(behaviour).to(device)
    assert_close(run(model), run(eager))
    assert_same_state(model, eager)


def scales_its_loss_anew(step, loss, optimizer):
    (loss * (3 if step in (6, 11) else 0.5)).backward()
    optimizer.step()
    optimizer.zero_grad()


def skips_backward(step, loss, optimizer):
    if step not in (5, 6, 10):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def accumulates_at_times(step, loss, optimizer):
    loss.backward()
    if step not in (5, 9, 10):
        optimizer.step()
        optimizer.zero_grad()


def clears_gradients_late(step, loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.param_groups[0]["lr"] *= 0.9
    optimizer.step()


@pytest.mark.parametrize("budget", [AMPLE, "40KiB"])
@pytest.mark.parametrize(
    "finish", [scales_its_loss_anew, skips_backward, accumulates_at_times, clears_gradients_late]
)
def test_a_backward_pass_that_starts_during_a_slow_recording(finish, budget, monkeypatch, device):
    monkeypatch.setenv("MEMOPT_STRESS", "1")

    def forward(self, x):
        time.sleep(0.03)
        return mean_square(self.layers(x))

    def run(model):
        optimizer, losses = adamw(model), []
        for step, (x,) in enumerate(batches(14)):
            losses.append(model(x.to(device)))
            finish(step, losses[-1], optimizer)
        return losses

    module = Body(forward, layers=mlp(6))
    model = optimize(module, batches()[0], device, budget=budget if device == "cpu" else AMPLE)
    eager = copy.deepcopy(module).to(device)
    assert_close(run(model), run(eager))
    assert_same_state(model, eager)


def test_a_wrong_guess_for_an_evaluation_leaves_no_trace(elsewhere, monkeypatch, device):
    monkeypatch.setenv("MEMOPT_STRESS", "1")

    def behaviour(y):
        if far().step == 12:
            raise ValueError("a bad batch")
        return (y.sin() if far().step in (4, 16) else y) * far().scales[far().step // 8] + torch.rand_like(y)

    def run(model):
        seed()
        results = []
        for elsewhere.step in range(20):
            try:
                with torch.no_grad():
                    results.append(model(x * (1 + far().step)))
            except ValueError:
                seed(1)
        return results, torch.rand(3, device=device)

    x, elsewhere.step, elsewhere.scales = batches()[0][0].to(device), 0, torch.rand(3, WIDTH, device=device)
    model, eager = optimize(after_layers(behaviour), (x,), device), after_layers(behaviour).to(device)
    assert_close(run(model), run(eager))


@pytest.mark.parametrize("use", ["index", "probability"])
def test_no_plan_is_guessed_that_a_new_value_would_abort(use, elsewhere, monkeypatch, device):
    """On a GPU, the plan of the first calls would end the process on the last one's input."""
    monkeypatch.setenv("MEMOPT_STRESS", "1")

    def forward(self, x):
        if far().is_large:
            return self.layers(x)
        return self.layers(x)[x[:, 0].long()] if use == "index" else self.layers(x) * torch.bernoulli(x)

    module, x = Body(forward, layers=mlp()), torch.ones(8, WIDTH, device=device)
    elsewhere.is_large = False
    model, eager = optimize(module, (x,), device), copy.deepcopy(module).to(device)
    with torch.no_grad():
        for elsewhere.is_large in (False, False, False, False, True):
            given = x * 100 if far().is_large else x
            assert_close(model(given), eager(given))


def test_static_skips_the_python_for_a_known_shape_and_mode(elsewhere, device):
    def counts(y):
        far().runs += 1
        return {"hidden": y, "rows": len(y)}

    elsewhere.runs = 0
    module, (x,) = after_layers(counts), batches()[0]
    model, eager = train_both(
        module, batches(), device, static=True, criterion=lambda result: mean_square(result["hidden"])
    )
    expected = eager.eval()(x.to(device))
    elsewhere.runs = 0
    for _ in range(3):
        assert_close(model.eval()(x), expected)
    assert elsewhere.runs == 1


def replaces_data(self, x):
    self.average.data = 0.5 * self.average + x.mean(0)
    bias = self.layers[0][0].bias
    bias.data = bias.data.clamp(-0.1, 0.1)
    return self.layers(x) * self.average


def keeps_views(self, x):
    if self.kept is None:
        self.kept = self.average[:4], self.layers[0][0].weight.detach().t()
    self.kept[0].add_(x[0, :4])
    return self.layers(x @ self.kept[1]) + self.average


def has_views(self, x):
    self.part.add_(x[0, :4])
    self.half.mul_(0.5)
    return self.layers(x) + self.average + self.plain


def sees_freezing(self, x):
    return self.layers(x) * (2 if self.layers[0][0].bias.requires_grad else 1)


def with_state(forward, device="cpu"):
    module = Body(forward, layers=mlp(), average=nn.Buffer(torch.ones(WIDTH)), kept=None).to(device)
    module.plain = torch.ones(WIDTH, device=device)
    module.part = module.average[:4]
    vars(module)["half"] = module.plain[8:]
    return module


@pytest.mark.parametrize("forward", [replaces_data, keeps_views, has_views, sees_freezing])
def test_tensors_that_share_memory_go_on_doing_so(forward, device):
    model, eager = optimize(with_state(forward), batches()[0], device), with_state(forward, device)
    for _ in range(2):
        assert_close(train(model, batches(), device), train(eager, batches(), device))
        for one in (model, eager):
            one.layers[0][0].bias.requires_grad_(False)
    assert_same_state(model, eager)
    assert model.report().mode == "planned"


def test_results_that_the_module_keeps_do_not_keep_earlier_calls():
    def keeps(self, x):
        self.kept = self.layers(x)
        return self.kept.sum()

    model = optimize(Body(keeps, layers=mlp(), kept=None), batches()[0])
    references = []
    for _ in range(4):
        model(*batches()[0])
        references.append(weakref.ref(model.kept.untyped_storage()))
    assert [reference() is None for reference in references] == [True, True, False, False]
    store = weakref.ref(model._source.store)
    del model
    gc.collect()
    assert store() is None


def test_a_repeated_forward_pass_has_the_inputs_that_the_call_had():
    def counts(self, x):
        self.count += 1
        return self.layers(x) * self.count

    def run(model):
        x = batches()[0][0]
        first = model(x)
        x.numpy()[:] *= 2
        (first.sum() + model(x.clone()).square().sum()).backward()
        return model.layers[1][0].weight.grad.clone()

    pair = [Body(counts, layers=mlp(), count=torch.zeros(())) for _ in range(2)]
    pair[1].register_forward_pre_hook(lambda module, inputs: setattr(module, "count", module.count.clone()))
    assert_close(run(optimize(pair[0], batches()[0])), run(pair[1]))


def test_an_argument_keeps_its_attributes_and_gets_the_history_of_a_write():
    def shifts(self, x):
        x += self.layers[0][0].bias * x.factor
        return self.layers(x)

    def run(model):
        x = batches()[0][0]
        x.factor = 3
        (model(x).sum() + x.square().sum()).backward()
        return model.layers[0][0].bias.grad.clone()

    assert_close(run(optimize(Body(shifts, layers=mlp()), None)), run(Body(shifts, layers=mlp())))


def test_a_guessed_plan_that_fails_is_no_failure(elsewhere, monkeypatch):
    monkeypatch.setenv("MEMOPT_STRESS", "1")
    module = Body(
        lambda self, x: self.layers(x) + (torch.linalg.cholesky(x[:4, :4]).sum() if far().is_on else 0),
        layers=mlp(),
    )
    elsewhere.is_on, x = True, torch.eye(8, WIDTH)
    model = optimize(module, (x,))
    for elsewhere.is_on in (True, True, True, False):
        given = x if elsewhere.is_on else 1 - x
        assert_close(model(given), module(given))
