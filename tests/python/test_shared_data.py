"""After `weight.data = other`, the two share their values."""

import copy
import gc
import weakref

import pytest
import torch
from test_recipes import X, adam, loss, steps
from torch import nn, optim
from twins import WIDTH, Body, assert_close, mlp, optimize, seed

import memopt
from memopt._store import Store


def swaps_in_an_average_and_back(model):
    average = [each.data.clone() for each in model.parameters()]
    steps(model, adam(model))
    backup = [each.data for each in model.parameters()]
    losses = []
    for values in (average, backup):
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data = value
        losses.append(loss(model).item())
    return losses


def shares_data_with_a_frozen_parameter(model):
    first, second, third = (block[0].weight for block in model)
    second.requires_grad_(False).data = first.data.t()
    third.requires_grad_(False).data = first.data
    losses = [steps(model, adam(model)), steps(model, optim.RMSprop(model.parameters(), 1e-3, eps=1e-3))]
    third.data.mul_(0.5)
    losses.append(loss(model).item())
    model.load_state_dict({"0.0.weight": torch.eye(WIDTH).roll(1, 0)}, strict=False)
    losses.append(loss(model).item())
    model.load_state_dict({"0.0.weight": torch.eye(WIDTH), "2.0.weight": first.clone()}, strict=False)
    third.data = third.data * 0.5
    return losses, steps(model, adam(model))


def exchanges_the_data_of_two_parameters(model):
    first, second = model[0][0].weight, model[1][0].weight
    first.data, second.data = second.data, first.data
    return steps(model, adam(model))


def frozen_weights(model):
    first, second, third = (block[0].weight for block in model)
    return first, second.requires_grad_(False), third.requires_grad_(False)


def leaves_two_of_three_together(model):
    first, second, third = frozen_weights(model)
    second.data = first.data
    third.data = second.data.t()
    second.data = torch.ones_like(second)
    return steps(model, adam(model))


def swaps_shared_data_out_and_back(model):
    first, second, _ = frozen_weights(model)
    second.data = first.data
    backup, first.data = first.data, first.data * 2
    losses = [steps(model, adam(model))]
    first.data = backup
    return losses, steps(model, adam(model)), backup.clone()


def flattens_its_parameters(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    seen = [steps(model, adam(model)), flat.clone()]
    flat.data.mul_(0.5)
    seen += [steps(model, optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)), flat.clone()]
    flat[:WIDTH] = 1
    del flat
    return seen, loss(model).item()


def trains_the_columns_of_one_matrix(model):
    seed()
    fused = torch.randn(WIDTH, 2 * WIDTH).to(model[0][0].weight.device)
    model[0][0].weight.data, model[1][0].weight.data = fused.chunk(2, dim=1)
    return steps(model, adam(model)), fused


def writes_on_each_side_in_turn(model):
    weight, seen = model[0][0].weight, []
    weight.data = values = torch.eye(WIDTH, device=weight.device)
    for side in values, weight.data[3:], values, weight.data:
        side.add_(1)
        seen += [weight.detach().clone(), values.clone(), copy.deepcopy(model.state_dict())]
    model.load_state_dict(mlp().state_dict())
    return seen, values


def changes_an_average_while_it_is_swapped_in(model):
    weight = model[0][0].weight
    average, backup = torch.eye(WIDTH, device=weight.device), weight.data
    weight.data = average
    state = model.state_dict()
    average.mul_(2)
    seen = [loss(model).item()]
    weight.data = backup
    average.mul_(2)
    return seen, steps(model, adam(model)), average, copy.deepcopy(state["0.0.weight"])


def assigns_what_inference_mode_has_made(model):
    weight = frozen_weights(model)[1]
    with torch.inference_mode():
        weight.data = values = torch.eye(WIDTH, device=weight.device)
        weight.data.mul_(2)
        return loss(model).item(), values.clone()


def scales_the_gradient_of_a_weight_that_is_shared(model):
    weight = model[0][0].weight
    weight.data = values = torch.eye(WIDTH, device=weight.device)
    loss(model).backward()
    old, weight.grad.data = weight.grad.data, weight.grad.data * 2
    old = old.clone()
    optim.SGD(model.parameters(), lr=1).step()
    return values, old


def swaps_and_converts_in_inference_mode(model):
    first, second, third = frozen_weights(model)
    backup = first.data
    with torch.inference_mode():
        copies = [second.data.double(), second.data.t().contiguous(), second.data.t().reshape(-1)]
        on_host = third.data.cpu().clone()
        first.data = torch.eye(WIDTH, device=first.device)
        seen = loss(model).item()
        first.data, second.data = backup, third.data
        return copies, on_host, seen, loss(model).item()


class Rebinding(optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


def steps_with_an_optimizer_that_sets_data(model):
    weight = model[0][0].weight
    weight.data = values = torch.eye(WIDTH, device=weight.device)
    state = model.state_dict()
    return steps(model, Rebinding(model.parameters(), {})), values, state


def assigns_a_state_dict(model):
    weight = model[0][0].weight
    weight.data = values = torch.eye(WIDTH, device=weight.device)
    backup = model.state_dict()
    new = {name: torch.ones_like(each, device=weight.device) for name, each in backup.items()}
    model.load_state_dict(new, assign=True)
    seen = [loss(model).item(), values.clone()]
    model.load_state_dict(backup)
    return seen, loss(model).item()


def keeps_a_backup_of_data_in_another_layout(model):
    first, second, third = frozen_weights(model)
    values = torch.arange(WIDTH * WIDTH, device=first.device).view(WIDTH, WIDTH).sin()
    first.data = values.t()
    third.data = first.data.reshape(-1).view(WIDTH, WIDTH)
    backup, first.data = first.data, first.data * 2
    alias = second.data
    alias.data = values.t()
    return backup.flatten() * 1, alias.flatten() * 1, backup.flatten().cpu().numpy(), loss(model).item()


RECIPES = [
    swaps_in_an_average_and_back,
    shares_data_with_a_frozen_parameter,
    exchanges_the_data_of_two_parameters,
    leaves_two_of_three_together,
    swaps_shared_data_out_and_back,
    flattens_its_parameters,
    trains_the_columns_of_one_matrix,
    writes_on_each_side_in_turn,
    changes_an_average_while_it_is_swapped_in,
    assigns_what_inference_mode_has_made,
    scales_the_gradient_of_a_weight_that_is_shared,
    swaps_and_converts_in_inference_mode,
    steps_with_an_optimizer_that_sets_data,
    assigns_a_state_dict,
    keeps_a_backup_of_data_in_another_layout,
]


@pytest.mark.parametrize(
    ("example", "mode"),
    [((X,), "planned"), (None, "planned"), ((X,), "paged")],
    ids=["example", "none", "paged"],
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_gives_eagers_results_and_weights(recipe, example, mode, device):
    pair = optimize(mlp(), example, device, mode=mode), mlp().to(device)
    assert_close(*((recipe(model), model.state_dict()) for model in pair))


def test_data_can_be_shared_with_another_model(device):
    losses = []
    for prepare in (lambda module: optimize(module, (X,), device)), (lambda module: module.to(device)):
        online, target = prepare(mlp()), prepare(mlp().requires_grad_(False))
        for own, other in zip(target.parameters(), online.parameters(), strict=True):
            own.data = other.data
        losses.append([steps(online, adam(online)), loss(target).item()])
    assert_close(*losses)


def test_shared_data_follows_a_checkpoint_and_keeps_no_model_alive(tmp_path):
    online, target = optimize(mlp(), (X,)), optimize(mlp().requires_grad_(False), (X,))
    online.save_checkpoint(tmp_path)
    steps(online, adam(online))
    target[0][0].weight.data = online[0][0].weight.data
    online.load_checkpoint(tmp_path)
    store = weakref.ref(online._source.store)
    del online
    gc.collect()
    assert store() is None
    assert_close(target.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_training_two_parameters_that_share_their_data_is_refused(kind, is_plain):
    model = optimize(mlp(), (X,))
    data = torch.eye(WIDTH) if is_plain else model[0][0].weight.data
    model[0][0].weight.data = model[1][0].weight.data = data
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(memopt.Error, match=r"0\.0\.weight and 1\.0\.weight share their `data`"):
        steps(model, kind(model.parameters()))
    assert_close(model.state_dict(), before, tolerance=0)


def writes_in_place(self, x):
    self.norm.bias.data += 1
    return self.norm(x)


def takes_new_data(self, x):
    self.norm.bias.data = self.norm.bias.data + 1
    return self.norm(x)


def takes_other_data_for_a_while(self, x):
    old, self.norm.bias.data = self.norm.bias.data, self.norm.bias.data.sign()
    shift = self.norm.bias.data * 2
    self.norm.bias.data = old
    return self.norm(x) + shift


def takes_a_new_buffer(self, x):
    self.norm.running_mean = self.norm.running_mean + 1
    return self.norm(x)


@pytest.mark.parametrize(
    ("forward", "mode"),
    [
        (writes_in_place, "planned"),
        (writes_in_place, "paged"),
        (takes_new_data, "planned"),
        (takes_other_data_for_a_while, "planned"),
        (takes_a_new_buffer, "planned"),
    ],
)
def test_forward_writes_to_shared_data_unless_it_replaces_it(forward, mode, device):
    module, seen = Body(forward, norm=nn.BatchNorm1d(WIDTH)), []
    for model in optimize(module, (X,), device, mode=mode), module.to(device):
        model.norm.running_mean.data, model.norm.bias.data = values = torch.ones(2, WIDTH, device=device)
        with torch.no_grad():
            first = loss(model).item(), values.clone()
        seen.append([first, steps(model, adam(model)), values, model.state_dict()])
    assert_close(*seen)


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_a_write_in_forward_to_data_that_two_buffers_share_is_refused(mode):
    model = optimize(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)), (X,), mode=mode)
    model[1].running_mean.data = model[0].running_mean.data
    model.eval()(X)
    with pytest.raises(memopt.Error, match=r"running_mean share their `data`, and forward writes"):
        model.train()(X)


def test_a_write_to_the_other_tensor_shows_in_a_backup_that_has_a_master(device):
    model = optimize(mlp().bfloat16(), (X.bfloat16(),), device, amp="bf16")
    weight = model[0][0].weight
    weight.data = values = torch.eye(WIDTH, dtype=torch.bfloat16, device=device)
    backup, weight.data = weight.data, torch.zeros_like(values)
    values.add_(1)
    weight.data = backup
    assert_close(model.state_dict(dtype=torch.float32)["0.0.weight"], torch.eye(WIDTH) + 1, tolerance=0)


def test_a_numpy_view_and_shared_data_see_each_others_writes():
    seen = []
    for model in optimize(mlp(), (X,)), mlp():
        weight = model[0][0].weight
        weight.data = values = torch.eye(WIDTH)
        array = weight.detach().numpy()
        array[0] = 0.5
        result = loss(model)
        result.backward()
        values[1] = 0.25
        seen.append([result, steps(model, adam(model)), values, array])
    assert_close(*seen)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_mixed_precision_does_not_round_the_other_tensor(is_trained, amp, device):
    module = mlp()
    module[0].requires_grad_(is_trained)
    model, expected = optimize(module, (X,), device, amp=amp), torch.randn(WIDTH, WIDTH, device=device)
    model[0][0].weight.data = values = expected.clone()
    steps(model, adam(model[1:]), 1)
    assert_close(values, expected, tolerance=0)


def replaces_them_with_new_tensors(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.5


def loads_a_vector(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def keeps_the_backup_that_it_restores(model):
    backup = [each.data for each in model.parameters()]
    replaces_them_with_new_tensors(model)
    for parameter, value in zip(model.parameters(), backup, strict=True):
        parameter.data = value
    return backup


@pytest.mark.parametrize(
    "recipe", [replaces_them_with_new_tensors, loads_a_vector, keeps_the_backup_that_it_restores]
)
def test_steps_copy_nothing_once_no_other_tensor_has_the_data(recipe, device, monkeypatch):
    notices = []
    model = optimize(mlp(), (X,), device, notice=notices.append)
    _kept = recipe(model)
    monkeypatch.setattr(Store, "read", lambda *_: pytest.fail("a weight was copied"))
    steps(model, adam(model))
    assert not notices


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_calls_do_not_read_shared_weights_that_forward_leaves_alone(mode, device, monkeypatch):
    model, plain = optimize(mlp(), (X,), device, mode=mode), mlp().to(device)
    flat = nn.utils.parameters_to_vector(plain.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    monkeypatch.setattr(Store, "read", lambda *_: pytest.fail("a weight was copied"))
    for _ in range(2):
        assert_close(loss(model), loss(plain))


def test_new_data_for_each_weight_in_turn_is_not_all_held_at_once(device):
    model, storages = optimize(mlp(), (X,), device), []
    for parameter in model.parameters():
        values = parameter.data * 0.5
        parameter.data = values
        storages.append(weakref.ref(values.untyped_storage()))
    assert [each() for each in storages[:-1]] == [None] * 5


def test_data_that_stays_shared_gets_one_notice():
    notices = []
    model = optimize(mlp(), (X,), notice=notices.append)
    model[0][0].weight.data = _values = torch.eye(WIDTH)
    steps(model, adam(model))
    assert [each.split(",")[0] for each in notices] == ["0.0.weight shares its `data` with another tensor"]
