"""What scripts do with `optimizer.state`, whose moments are inside the runtime."""

import copy
import io

import pytest
import torch
from test_recipes import Wrapper, X, loss, steps
from torch import nn, optim
from twins import adamw, assert_close, mlp, optimize

import memopt
from memopt._store import Store

KINDS = {
    "AdamW": lambda model: optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4),
    "memopt.AdamW": adamw,
    "SGD": lambda model: optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
}


def moments_in(state):
    return [name for name in state if name != "step"]


def zeroes_in_place(optimizer, state):
    for name in moments_in(state):
        state[name].zero_()


def prunes_through_a_view(optimizer, state):
    for name in moments_in(state):
        state[name].view(-1)[::2] = 0


def assigns_others(optimizer, state):
    state.update({name: torch.full_like(state[name], 0.01) for name in moments_in(state)})


def assigns_their_data(optimizer, state):
    for name in moments_in(state):
        state[name].data = state[name].data * 0.1


def restarts_the_count(optimizer, state):
    state["step"] = torch.tensor(0.0)


def clears_an_entry(optimizer, state):
    state.clear()


def clears_all(optimizer, state):
    optimizer.state.clear()


def moves_them_to_the_host_and_back(optimizer, state):
    for name in moments_in(state):
        state[name] = state[name].cpu().to(state[name].device)


def adds_its_own(optimizer, state):
    state["note"] = torch.ones(2)


EDITS = [
    zeroes_in_place,
    prunes_through_a_view,
    assigns_others,
    assigns_their_data,
    restarts_the_count,
    clears_an_entry,
    clears_all,
    moves_them_to_the_host_and_back,
    adds_its_own,
]


def assert_as_eager(script, device, make=mlp, **options):
    pair = optimize(make(), (X,), device, **options), make().to(device)
    assert_close(*((script(model) or 0, model.state_dict()) for model in pair))


def edit_some(model, optimizer, edit):
    for parameter in list(model.parameters())[1:4]:
        edit(optimizer, optimizer.state[parameter])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("edit", EDITS)
def test_edits_count(edit, kind, device):
    def script(model):
        optimizer = KINDS[kind](model)
        for _ in range(2):
            steps(model, optimizer)
            edit_some(model, optimizer, edit)
        return steps(model, optimizer), optimizer.state_dict()["state"]

    assert_as_eager(script, device)


@pytest.mark.parametrize("edit", [zeroes_in_place, assigns_others, clears_an_entry])
@pytest.mark.parametrize("when", ["before saving", "after loading"])
def test_edits_count_around_a_checkpoint(when, edit, device, tmp_path):
    eager, model = mlp().to(device), optimize(mlp(), (X,), device)
    optimizer, own = KINDS["AdamW"](eager), KINDS["AdamW"](model)
    steps(eager, optimizer)
    edit_some(eager, optimizer, edit)
    steps(model, own)
    if when == "before saving":
        edit_some(model, own, edit)
    model.save_checkpoint(tmp_path)
    model = optimize(mlp(), (X,), device)
    model.load_checkpoint(tmp_path)
    own = KINDS["AdamW"](model)
    if when == "after loading":
        edit_some(model, own, edit)
    assert_close(steps(model, own), steps(eager, optimizer))
    assert_close(model.state_dict(), eager.state_dict())


def resumed(model, folder):
    """Eagerly, the run just goes on."""
    if isinstance(model, memopt.OptimizedModule):
        model.save_checkpoint(folder)
        model.load_checkpoint(folder)


def test_a_checkpoint_holds_state_that_was_loaded_from_a_longer_run(device, tmp_path):
    eager = mlp().to(device)
    longer = KINDS["AdamW"](eager)
    steps(eager, longer, 5)

    def script(model):
        optimizer = KINDS["AdamW"](model)
        optimizer.load_state_dict(copy.deepcopy(longer.state_dict()))
        steps(model, optimizer, 1)
        resumed(model, tmp_path)
        return steps(model, optimizer)

    assert_as_eager(script, device)


@pytest.mark.parametrize("hands_over", [True, False])
def test_a_checkpoint_holds_the_state_of_an_optimizer_that_has_not_stepped(hands_over, device, tmp_path):
    def script(model):
        optimizer = KINDS["AdamW"](model)
        steps(model, optimizer)
        state, optimizer = optimizer.state, KINDS["AdamW"](model)
        if hands_over:
            optimizer.state = state
            edit_some(model, optimizer, zeroes_in_place)
        resumed(model, tmp_path)
        return steps(model, optimizer)

    assert_as_eager(script, device)


def test_a_checkpoint_holds_the_state_of_an_optimizer_inside_another(device, tmp_path):
    def script(model):
        inner = KINDS["AdamW"](model)
        steps(model, Wrapper(inner))
        resumed(model, tmp_path)
        return steps(model, inner)

    assert_as_eager(script, device)


def test_an_idle_optimizer_takes_no_moments_out_of_a_checkpoint(tmp_path):
    model = optimize(mlp(), (X,))
    idle = KINDS["AdamW"](model)
    steps(model, KINDS["AdamW"](model))
    resumed(model, tmp_path)
    assert [state["step"].item() for state in idle.state.values()] == [3] * 6


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("last", [0, 1], ids=["AdamW", "SGD"])
def test_a_checkpoints_moments_go_to_their_own_kind(last, momentum, device, tmp_path):
    def script(model):
        pair = KINDS["AdamW"](model), optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        steps(model, pair[last])
        resumed(model, tmp_path)
        sizes = [len(each.state) for each in pair]
        return sizes, steps(model, pair[not last]), steps(model, pair[last])

    assert_as_eager(script, device)


def test_buffers_outlast_a_time_without_momentum(device):
    def script(model):
        optimizer = KINDS["SGD"](model)
        for momentum in 0.9, 0, 0.9:
            optimizer.param_groups[0]["momentum"] = momentum
            steps(model, optimizer)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    assert_as_eager(script, device)


def share(old, new):
    new.state = old.state


def update(old, new):
    new.state.update(old.state)


def copy_deeply(old, new):
    for parameter, state in old.state.items():
        new.state[parameter] = copy.deepcopy(state)


def go_through_a_file(old, new):
    file = io.BytesIO()
    torch.save(list(old.state.values()), file)
    file.seek(0)
    new.state.update(zip(old.state, torch.load(file), strict=True))


def exchange_layers(old, new):
    states = list(old.state.values())
    new.state.update(zip(old.state, states[2:] + states[:2], strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hand_over", [share, update, copy_deeply, go_through_a_file, exchange_layers])
def test_another_optimizer_can_take_it(hand_over, kind, device):
    def script(model):
        old, new = KINDS[kind](model), KINDS[kind](model)
        steps(model, old)
        hand_over(old, new)
        return steps(model, new), steps(model, old)

    assert_as_eager(script, device)


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_a_moment_that_is_kept_stays_the_live_one(mode, device):
    def script(model):
        optimizer, seen = KINDS["AdamW"](model), []
        steps(model, optimizer)
        state = optimizer.state[model[0][0].weight]
        moment, row = state["exp_avg"], state["exp_avg_sq"][0]
        for _ in range(2):
            steps(model, optimizer)
            seen += [moment.clone(), row.clone(), state["step"].item()]
            moment.zero_()
        optimizer.state.clear()
        return seen, steps(model, optimizer), moment.clone(), row.clone()

    assert_as_eager(script, device, mode=mode)


def test_only_parameters_that_were_updated_have_state(device):
    def make():
        module = mlp()
        module[0].requires_grad_(False)
        module[1].unused = nn.Linear(2, 2)
        module[1].forward = module[1][0].forward
        return module

    def script(model):
        optimizer, plain = KINDS["AdamW"](model), optim.SGD(model.parameters(), lr=0.1)
        sizes = [len(optimizer.state)]
        for each in optimizer, plain, optimizer:
            steps(model, each)
            sizes.append([len(each.state.get(parameter, ())) for parameter in model.parameters()])
        return sizes

    assert_as_eager(script, device, make)


def test_moments_have_the_layout_of_their_parameter(device):
    def make():
        module = mlp()
        module[0][0].weight.data = module[0][0].weight.data.t()
        return module

    def script(model):
        optimizer = KINDS["AdamW"](model)
        steps(model, optimizer)
        moment = optimizer.state[model[0][0].weight]["exp_avg"]
        moment.t().view(-1)[:40] = 0
        return moment.stride(), moment.clone(), steps(model, optimizer)

    assert_as_eager(script, device, make)


def test_looking_at_it_and_moving_it_to_the_device_copy_nothing(device, monkeypatch):
    model = optimize(mlp(), (X,), device)
    optimizer = KINDS["AdamW"](model)
    steps(model, optimizer)
    monkeypatch.setattr(Store, "moments", lambda _: pytest.fail("the moments were copied"))
    for parameter, state in optimizer.state.items():
        assert sorted(state) == ["exp_avg", "exp_avg_sq", "step"]
        state.update({name: state[name].to(parameter.device) for name in moments_in(state)})
        assert state["exp_avg"].shape == parameter.shape
    steps(model, optimizer)


def test_lightning_leaves_it_where_it_is():
    movers = pytest.importorskip("lightning.fabric.utilities.optimizer")
    for model, stays in (optimize(mlp(), (X,)), True), (mlp(), False):
        optimizer = KINDS["AdamW"](model)
        steps(model, optimizer)
        movers._optimizers_to_device([optimizer], torch.device("meta"))
        assert {state["exp_avg"].is_cpu for state in optimizer.state.values()} == {stays}


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_a_parameter_that_is_frozen_at_a_resume_keeps_its_moments(optimizer_first, device, tmp_path):
    def resume(model):
        model.save_checkpoint(tmp_path)
        module = mlp()
        module[0].requires_grad_(False)
        model = optimize(module, (X,), device)
        optimizer = KINDS["AdamW"](model) if optimizer_first else None
        model.load_checkpoint(tmp_path)
        return model, optimizer or KINDS["AdamW"](model)

    results = []
    for model, resumes in (optimize(mlp(), (X,), device), True), (mlp().to(device), False):
        optimizer = KINDS["AdamW"](model)
        steps(model, optimizer)
        model[0].requires_grad_(False)
        if resumes:
            model, optimizer = resume(model)
        steps(model, optimizer)
        model[0].requires_grad_(True)
        results.append((steps(model, optimizer), model.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("use", ["infer", "all frozen", "left out"])
def test_frozen_parameters_that_cannot_need_them_take_no_moments(use, tmp_path):
    trained, module = optimize(mlp(), (X,)), mlp()
    steps(trained, KINDS["AdamW"](trained))
    trained.save_checkpoint(tmp_path)
    (module if use == "all frozen" else module[0]).requires_grad_(False)
    model = optimize(module, (X,), infer=use == "infer")
    optimizer = KINDS["AdamW"](model[1:]) if use == "left out" else None
    model.load_checkpoint(tmp_path)
    assert "0.0.weight" not in model._source.store.trainable
    assert optimizer is None or len(optimizer.state) == 4
    with torch.no_grad():
        assert_close(loss(model), loss(trained))


def test_a_checkpoint_that_is_refused_unfreezes_nothing(tmp_path):
    optimize(mlp(depth=2), (X,)).save_checkpoint(tmp_path)
    module = mlp()
    module[0].requires_grad_(False)
    model = optimize(module, (X,))
    with pytest.raises(memopt.Error, match="of another model"):
        model.load_checkpoint(tmp_path)
    assert "0.0.weight" not in model._source.store.trainable
