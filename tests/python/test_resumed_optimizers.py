"""A checkpoint has the state of every optimizer, also where the runtime does not hold it."""

import copy
import fractions
import gc
import weakref

import numpy as np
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


class KeepsStateInItsGroups(optim.Optimizer):
    """Like DoG. Its entries by parameter are NumPy's scalars."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        squares = torch.stack([each.grad.square().sum().cpu() for each in group["params"]])
        group["sums"] = [group.get("sums", [1])[0] + squares]
        for parameter, total in zip(group["params"], group["sums"][0], strict=True):
            self.state[parameter]["root"] = np.sqrt(self.state[parameter].get("root", 100))
            parameter.sub_(parameter.grad / (total.item() * self.state[parameter]["root"]))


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
    "state in groups": lambda model: [KeepsStateInItsGroups(model.parameters())],
    "wrapped": lambda model: [Wrapper(rmsprop(model))],
    "Muon and AdamW": muon_and_adamw,
    "AdamW and SGD": lambda model: [adam(model), momentum(model)],
    "two AdamW": lambda model: [adam(model), adam(model)],
    "two apart": lambda model: [adam(model[:1]), adam(model[1:])],
    "two that overlap": lambda model: [adam(model[:2]), adam(model[1:])],
    "three of Adam's kind": lambda model: [adam(model), adamw(model), adam(model)],
    "two RMSprop": lambda model: [rmsprop(model), rmsprop(model)],
}
# The runtime has one set of moments for each parameter, and its update uses the gradients up.
FUSED_TWICE = "AdamW and SGD", "two AdamW", "two that overlap", "three of Adam's kind"
OTHERS = [kind for kind in OPTIMIZERS if kind not in FUSED_TWICE]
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
@pytest.mark.parametrize("saves_again", [False, True])
def test_one_optimizer_that_could_stand_for_either_of_two_is_refused(make, saves_again, tmp_path):
    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    steps(model, earlier := make(model))
    later = make(model)
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    first = make(other)
    if saves_again:
        other.save_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path)
    with pytest.raises(memopt.Error, match="make all of them again"):
        steps(other, first)
    other.zero_grad()
    second = make(other)
    assert [steps(other, first), steps(other, second)] == [steps(model, earlier), steps(model, later)]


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


@pytest.mark.parametrize("kind", OTHERS)
def test_optimizers_that_no_longer_exist_are_saved(kind, tmp_path):
    make = OPTIMIZERS[kind]
    model, other, straight = (optimize(mlp(), (X,)) for _ in range(3))
    run(straight, make(straight), range(8))
    run(model, make(model), range(4))
    gc.collect()
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    run(other, make(other), range(4, 8))
    assert_close(other.state_dict(), straight.state_dict(), tolerance=0)


def test_the_state_of_an_optimizer_that_is_gone_is_freed_at_the_next_ones_step():
    model = optimize(mlp(), (X,))
    steps(model, optimizer := rmsprop(model))
    state = weakref.ref(optimizer.state[model[0][0].weight]["square_avg"])
    del optimizer
    steps(model, adam(model))
    assert state() is None


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("together", [False, True])
def test_steps_after_one_backward_pass_are_one_update(kind, together, tmp_path):
    model = optimize(mlp(), (X,))
    optimizers = OPTIMIZERS[kind](model)
    for total in 3, 6:
        for turn in range(3):
            loss(model).backward()
            for optimizer in optimizers if together else [optimizers[turn % len(optimizers)]]:
                optimizer.step()
            model.zero_grad()
        model.save_checkpoint(tmp_path)
        run(model, optimizers, range(2))
        assert model.load_checkpoint(tmp_path) == total


@pytest.mark.parametrize("kind", ["RMSprop", "common state", "wrapped", "amsgrad", "two AdamW"])
@pytest.mark.parametrize("exists", [False, True])
def test_going_back_to_before_the_first_step_forgets_all_state(kind, exists, tmp_path):
    model, straight = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    optimizers = OPTIMIZERS[kind](model) if exists else None
    model.save_checkpoint(tmp_path)
    run(model, optimizers := optimizers or OPTIMIZERS[kind](model), range(3))
    model.load_checkpoint(tmp_path)
    run(model, optimizers, range(3))
    run(straight, OPTIMIZERS[kind](straight), range(3))
    assert_close(model.state_dict(), straight.state_dict(), tolerance=0)


def test_state_from_a_constructor_outlasts_a_checkpoint_that_has_none(tmp_path):
    model, eager = optimize(mlp(), (X,)), mlp()
    model.save_checkpoint(tmp_path)
    ours, theirs = (optim.Adagrad(each.parameters(), initial_accumulator_value=3) for each in (model, eager))
    model.load_checkpoint(tmp_path)
    assert steps(model, ours) == pytest.approx(steps(eager, theirs), rel=1e-5)


@pytest.mark.parametrize("saves_again", [False, True])
def test_an_optimizer_that_a_rollback_cannot_reset_is_refused(saves_again, tmp_path):
    model, eager = optimize(mlp(), (X,)), mlp()
    model.save_checkpoint(tmp_path)
    steps(model, outdated := optim.Adagrad(model.parameters(), eps=1e-3))
    model.load_checkpoint(tmp_path)
    if saves_again:
        model.save_checkpoint(tmp_path)
        model.load_checkpoint(tmp_path)
    with pytest.raises(memopt.Error, match="older than this Adagrad"):
        steps(model, outdated)
    model.zero_grad()
    ours, theirs = (optim.Adagrad(each.parameters(), eps=1e-3) for each in (model, eager))
    outdated.load_state_dict(ours.state_dict())
    assert steps(model, outdated) == pytest.approx(steps(eager, theirs), rel=1e-5)


@pytest.mark.parametrize("order", ["made before", "made after"])
@pytest.mark.parametrize("place", ["first", "among", "last"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_a_parameter_outside_the_model_keeps_its_state_and_settings(kind, place, order, device, tmp_path):
    def make(model, scale):
        own, outside = {"params": list(model.parameters())}, {"params": [scale]}
        groups = {
            "first": [outside, own],
            "among": [{"params": [*own["params"], scale]}],
            "last": [own, outside],
        }
        return kind(groups[place], lr=1e-2, eps=1e-3)

    def train(model, scale, optimizer):
        for _ in range(3):
            (loss(model) * scale.exp().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            for group in optimizer.param_groups:
                group["lr"] *= 0.5

    model, other, eager = optimize(mlp(), (X,), device), optimize(mlp(), (X,), device), mlp().to(device)
    scale, expected = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    train(eager, expected, theirs := make(eager, expected))
    train(model, scale, optimizer := make(model, scale))
    model.save_checkpoint(tmp_path)
    optimizer = make(other, scale) if order == "made before" else None
    other.load_checkpoint(tmp_path)
    train(other, scale, optimizer or make(other, scale))
    train(eager, expected, theirs)
    assert_close((other.state_dict(), scale), (eager.state_dict(), expected), tolerance=1e-4)


SWITCHES = {
    "to AdamW": (lambda own: optim.Adam(own, amsgrad=True), lambda own: optim.AdamW(own, amsgrad=True)),
    "to nesterov": (
        lambda own: optim.SGD(own, 0.1, 0.9),
        lambda own: optim.SGD(own, 0.1, 0.9, nesterov=True),
    ),
    "from nesterov": (
        lambda own: optim.SGD(own, 0.1, 0.9, nesterov=True),
        lambda own: optim.SGD(own, 0.1, 0.9),
    ),
    "to amsgrad": (
        lambda own: optim.AdamW(own, eps=1e-4),
        lambda own: optim.AdamW(own, eps=1e-4, amsgrad=True),
    ),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_other_options_of_one_kind_take_the_state(switch, device, tmp_path):
    first, second = SWITCHES[switch]
    model, other, eager = optimize(mlp(), (X,), device), optimize(mlp(), (X,), device), mlp().to(device)
    steps(model, _ours := first(model.parameters()))
    steps(eager, theirs := first(eager.parameters()))
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path, settings=False)
    (later := second(eager.parameters())).state.update(theirs.state)
    for state in later.state.values() if switch == "to amsgrad" else ():
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
    steps(other, second(other.parameters()))
    steps(eager, later)
    assert_close(other.state_dict(), eager.state_dict(), tolerance=1e-4)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("count", [0, 2])
def test_a_later_stage_of_one_kind_resumes_with_its_own_state(switch, count, tmp_path):
    first, second = SWITCHES[switch]
    for stays in [False] if switch == "to AdamW" and not count else [False, True]:  # That is ambiguous.
        model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
        steps(model, _earlier := first(model.parameters()))
        _earlier = _earlier if stays else None
        steps(model, later := second(model.parameters()), count)
        model.save_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path)
        assert steps(other, second(other.parameters())) == steps(model, later)


def test_moments_that_the_runtime_had_earlier_give_way_to_the_hosts(tmp_path):
    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    steps(model, momentum(model))
    steps(model, later := momentum(model, nesterov=True))
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path, settings=False)
    assert_close(momentum(other).state_dict()["state"], later.state_dict()["state"], tolerance=0)


@pytest.mark.parametrize("kind", OTHERS)
def test_a_loop_that_clears_its_gradients_first_saves_and_loads(kind, device, tmp_path):
    def train(model, optimizers):
        for _ in range(2):
            model.zero_grad()
            loss(model).backward()
            for optimizer in optimizers:
                optimizer.step()
        return copy.deepcopy(model.state_dict())

    model = optimize(mlp(), (X,), device)
    train(model, optimizers := OPTIMIZERS[kind](model))
    model.save_checkpoint(tmp_path)
    expected = train(model, optimizers)
    model.load_checkpoint(tmp_path)
    assert_close(train(model, optimizers), expected, tolerance=1e-6)


def test_a_save_keeps_the_gradients_of_a_step_on_the_host_but_refuses_newer_ones(device, tmp_path):
    model, eager = optimize(mlp(), (X,), device), mlp().to(device)
    for each in model, eager:
        loss(each).backward()
        rmsprop(each).step()
    model.save_checkpoint(tmp_path)
    for each in model, eager:
        loss(each).backward()
    assert_close(
        *([own.grad.clone() for own in each.parameters()] for each in (model, eager)), tolerance=1e-4
    )
    model.zero_grad()
    loss(model).backward()
    with pytest.raises(memopt.Error, match="finish the update first"):
        model.save_checkpoint(tmp_path)


def test_a_save_may_follow_a_step_that_a_grad_scaler_has_skipped(device, tmp_path):
    model, scaler = optimize(mlp(), (X,), device), torch.amp.GradScaler(device)
    before, optimizer = copy.deepcopy(model.state_dict()), adam(model)
    scaler.scale(loss(model) * 1e38).backward()
    scaler.step(optimizer)
    model.save_checkpoint(tmp_path)
    assert model.load_checkpoint(tmp_path) == 0
    assert_close(model.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("torchs", [optim.RMSprop, optim.Adam])
def test_a_class_with_the_name_of_one_of_torchs_is_another_kind(torchs, tmp_path):
    namesake = type(torchs.__name__, (KeepsStateInItsGroups,), {})
    model, other = optimize(mlp(), (X,)), optimize(mlp(), (X,))
    steps(model, _first := namesake(model.parameters()))
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert steps(other, torchs(other.parameters())) == steps(model, torchs(model.parameters()))


def test_a_learning_rate_that_is_a_tensor_stays_one(tmp_path):
    model = optimize(mlp(), (X,))
    steps(model, _first := optim.AdamW(model.parameters(), torch.tensor(0.5)))
    model.save_checkpoint(tmp_path)
    model.load_checkpoint(tmp_path)
    second = optim.AdamW([{"params": each.parameters()} for each in model], torch.tensor(0.25))
    second.param_groups[0]["lr"].mul_(2)
    assert [group["lr"].item() for group in second.param_groups[:2]] == [1, 0.5]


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
    model, other = (optimize(mlp(), (X,), notice=notices.append) for _ in range(2))
    steps(model, optimizer := rmsprop(model))
    optimizer.state[model[0][0].weight]["share"] = fractions.Fraction(1, 3)
    model.save_checkpoint(tmp_path)
    (second := rmsprop(other)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    other.load_checkpoint(tmp_path)
    assert steps(other, second) == steps(model, optimizer)
    assert "the state of RMSprop has objects that a checkpoint cannot hold" in notices[0]
    assert "the checkpoint could not hold the state of RMSprop" in notices[1]
    assert_close(other.state_dict(), model.state_dict(), tolerance=0)


@pytest.mark.parametrize("make", [adam, rmsprop])
@pytest.mark.parametrize("resumed", ["same optimizer", "new optimizer", "saved again"])
def test_a_step_is_refused_until_state_that_the_checkpoint_lacks_is_loaded(make, resumed, device, tmp_path):
    model, eager = optimize(mlp(), (X,), device), mlp().to(device)
    steps(eager, theirs := make(eager))
    steps(model, optimizer := make(model))
    optimizer.state[model[0][0].weight]["share"] = fractions.Fraction(1, 3)
    model.save_checkpoint(tmp_path)
    state = copy.deepcopy(optimizer.state_dict())
    steps(model, optimizer)
    if resumed != "same optimizer":
        model = optimize(mlp(), (X,), device)
    model.load_checkpoint(tmp_path)
    if resumed == "saved again":
        model.save_checkpoint(tmp_path)
        model.load_checkpoint(tmp_path)
    if resumed != "same optimizer":
        optimizer = make(model)
    with pytest.raises(memopt.Error, match="call its load_state_dict first"):
        steps(model, optimizer)
    optimizer.zero_grad()
    optimizer.load_state_dict(state)
    assert steps(model, optimizer) == pytest.approx(steps(eager, theirs), rel=1e-4)


@pytest.mark.parametrize("make", [adam, rmsprop])
def test_training_may_start_afresh_from_a_checkpoint_that_lacks_state(make, tmp_path):
    model, other, eager = optimize(mlp(), (X,)), optimize(mlp(), (X,)), mlp()
    steps(model, earlier := rmsprop(model))
    earlier.state[model[0][0].weight]["share"] = fractions.Fraction(1, 3)
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    eager.load_state_dict(model.state_dict())
    optimizer = make(other)
    if make is rmsprop:
        optimizer.load_state_dict(optimizer.state_dict())
    assert steps(other, optimizer) == pytest.approx(steps(eager, make(eager)), rel=1e-4)
    assert steps(other, rmsprop(other)) == pytest.approx(steps(eager, rmsprop(eager)), rel=1e-4)


def test_a_shape_in_the_state_stays_one(tmp_path):
    model = optimize(mlp(), (X,))
    steps(model, optimizer := rmsprop(model))
    optimizer.state[model[0][0].weight]["shape"] = X.shape
    model.save_checkpoint(tmp_path)
    model.load_checkpoint(tmp_path)
    assert optimizer.state[model[0][0].weight]["shape"].numel() == X.numel()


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
