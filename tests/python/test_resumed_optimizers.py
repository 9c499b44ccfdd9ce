"""A checkpoint has the state of every optimizer, also where the runtime does not hold it."""

import copy
import fractions

import pytest
import torch
from test_recipes import Wrapper, X, adam, loss, steps
from torch import optim
from twins import adamw, assert_close, mlp, optimize

import memopt


class CountsItsSteps(optim.Optimizer):
    """Like MADGRAD, it keeps an entry that is for no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad / self.state["count"])


def momentum(model, **settings):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **settings)


def rmsprop(model):
    return optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)


def muon_and_adamw(model):
    matrices, others = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    return optim.Muon(matrices), optim.AdamW(others, lr=1e-2, eps=1e-4)


OPTIMIZERS = {
    "RMSprop": lambda model: [rmsprop(model)],
    "Adagrad": lambda model: [optim.Adagrad(model.parameters(), eps=1e-3)],
    "Adafactor": lambda model: [optim.Adafactor(model.parameters())],
    "amsgrad": lambda model: [optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, amsgrad=True)],
    "nesterov": lambda model: [momentum(model, nesterov=True)],
    "common state": lambda model: [CountsItsSteps(model.parameters())],
    "wrapped": lambda model: [Wrapper(rmsprop(model))],
    "Muon and AdamW": muon_and_adamw,
    "AdamW and SGD": lambda model: [adam(model), momentum(model)],
    "two AdamW": lambda model: [adam(model), adam(model)],
    "two that overlap": lambda model: [adam(model[:2]), adam(model[1:])],
    "three of Adam's kind": lambda model: [adam(model), adamw(model), adam(model)],
    "two RMSprop": lambda model: [rmsprop(model), rmsprop(model)],
}
ORDERS = pytest.mark.parametrize("order", ["made before", "made after", "saved again", "rolled back"])


def run(model, optimizers, turns):
    for turn in turns:
        loss(model).backward()
        optimizers[turn % len(optimizers)].step()
        model.zero_grad()


def resumed(make, order, before, after, device, folder):
    """The weights of a run that was interrupted between those turns, and of one that was not."""
    model, straight = (optimize(mlp(), (X,), device) for _ in range(2))
    run(straight, make(straight), [*before, *after])
    run(model, optimizers := make(model), before)
    model.save_checkpoint(folder)
    if order == "rolled back":
        run(model, optimizers, range(3))
    else:
        model = optimize(mlp(), (X,), device)
        optimizers = make(model) if order == "made before" else None
    model.load_checkpoint(folder)
    if order == "saved again":
        model.save_checkpoint(folder)
        model.load_checkpoint(folder)
    run(model, optimizers or make(model), after)
    return model.state_dict(), straight.state_dict()


@ORDERS
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_is_the_uninterrupted_one(kind, order, device, tmp_path):
    make, eager = OPTIMIZERS[kind], mlp().to(device)
    state, straight = resumed(make, order, range(5), range(5, 10), device, tmp_path)
    run(eager, make(eager), range(10))
    assert_close(state, straight, tolerance=1e-6)
    assert_close(
        state, eager.state_dict(), tolerance=1e-2 if "Muon" in kind else 1e-4
    )  # Muon computes in bf16.


@ORDERS
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("kind", ["two AdamW", "two RMSprop"])
def test_an_optimizer_that_had_not_stepped_starts_afresh(kind, first, order, tmp_path):
    turns = [1 - first] * 2 + [first] * 2
    assert_close(*resumed(OPTIMIZERS[kind], order, [first] * 3, turns, "cpu", tmp_path), tolerance=0)


@pytest.mark.parametrize("make", [adam, rmsprop])
def test_the_optimizer_of_an_earlier_stage_need_not_be_made_again(make, tmp_path):
    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    steps(model, _earlier := make(model))
    steps(model, later := make(model))
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert steps(other, make(other)) == steps(model, later)


@pytest.mark.parametrize("make", [adam, adamw, rmsprop])
def test_state_that_the_caller_loads_replaces_only_that_optimizers(make, tmp_path):
    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    steps(model, second := make(model))
    own = copy.deepcopy(second.state_dict())
    del second
    steps(model, first := make(model))
    model.save_checkpoint(tmp_path)
    results = []
    for each in model, other:
        if each is other:
            first = make(other)
            other.load_checkpoint(tmp_path)
        (second := make(each)).load_state_dict(copy.deepcopy(own))
        results.append([steps(each, first), steps(each, second)])
    assert results[0] == results[1]


def test_a_line_search_resumes(tmp_path):
    def step(model, optimizer):
        optimizer.step(lambda: (optimizer.zero_grad(), result := loss(model), result.backward())[1])
        optimizer.zero_grad()
        return model.state_dict()

    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    first, second = (optim.LBFGS(each.parameters(), max_iter=3) for each in (model, other))
    step(model, first)
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert_close(step(other, second), step(model, first), tolerance=0)


def test_state_takes_the_type_of_a_run_with_another_amp(tmp_path):
    model, other = (optimize(mlp().bfloat16(), (X.bfloat16(),), amp=amp) for amp in ("bf16", "off"))
    first, second = rmsprop(model), rmsprop(other)
    model(X.bfloat16()).sum().backward()
    first.step()
    first.zero_grad()
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    saved, loaded = (each.state_dict()["state"][0] for each in (first, second))
    assert_close(loaded, {"step": saved["step"], "square_avg": saved["square_avg"].bfloat16()}, tolerance=0)


def test_state_that_is_not_plain_gets_a_notice_and_the_rest_is_saved(tmp_path):
    notices = []
    model, other = optimize(mlp(), (X,), notice=notices.append), optimize(mlp(), (X,))
    steps(model, optimizer := rmsprop(model))
    optimizer.state[model[0][0].weight]["share"] = fractions.Fraction(1, 3)
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert "the state of RMSprop has objects that a checkpoint cannot hold" in notices[0]
    assert_close(other.state_dict(), model.state_dict(), tolerance=0)


def test_one_adamw_needs_no_attachment(tmp_path):
    model = optimize(mlp(), (X,))
    steps(model, _optimizer := adam(model))
    model.save_checkpoint(tmp_path)
    assert memopt._C.checkpoint_attachment(str(tmp_path)) == b""


def test_damaged_state_is_refused_and_changes_nothing(tmp_path):
    model = optimize(mlp(), (X,))
    steps(model, optimizer := rmsprop(model))
    model.save_checkpoint(tmp_path)
    steps(model, optimizer)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    (file,) = tmp_path.glob("training-*")
    file.write_bytes(file.read_bytes().replace(b"square_avg", b"square_AVG"))
    with pytest.raises(memopt.Error, match="is damaged"):
        model.load_checkpoint(tmp_path)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, tolerance=0)
