"""After a load, forward's hooks and functions are made again, and the state that came with them is kept."""

import functools
import types

import pytest
import torch
import transformers as hf
from resuming import ORDERS, counts, later_losses, module_with, resumed
from torch import nn
from twins import MODES, WIDTH, Body, adamw, assert_close, batches, mlp, optimize, seed, train

import memopt


def doubles(_module, _args, *rest):
    return 2 * rest[-1]


def makes_a_function(self, y):
    if not self.kept:
        self.kept, self.scale = True, lambda x: 2 * x
    return self.scale(y)


def makes_a_module(self, y):
    self.kept = self.kept or nn.Tanh()
    return self.kept(y)


def closes_over_a_table(self, y):
    if self.kept is None:
        self.kept = table = torch.linspace(0, 1, WIDTH, device=y.device)
        self.shift = lambda x: x + table
    return self.shift(y) * self.kept


def normalizes_by_the_first_batch(self, y):
    if not self.kept:
        self.kept, self.mean, self.shift = True, y.detach().mean(), lambda x: x - 1
    return self.shift(y) - self.mean


def scales_once(self, y):
    if not hasattr(self, "is_ready"):
        self.is_ready, self.kept = True, self.kept * 2
        self.layers.register_forward_hook(doubles, with_kwargs=True)
    return y * self.kept


def hooks_in_call_zero(self, y):
    if self.kept == 0:
        self.layers.register_forward_hook(doubles)
    return counts(self, y)


def wraps_in_call_zero(self, y):
    if self.kept.count == 0:
        self.kept.scale = lambda x, old=self.kept.scale: 2 * old(x)
    self.kept.count += 1
    return self.kept.scale(y)


def keeps_a_handle(self, y):
    self.kept = self.kept or self.layers.register_forward_hook(doubles)
    self.count = getattr(self, "count", 0) + 1
    return y / self.count


def makes_an_object(self, y):
    self.kept = self.kept or types.SimpleNamespace(count=0)
    self.kept.count += 1
    return y / self.kept.count


def closes_over_a_result(self, y):
    if not self.kept:
        mean, noise = y.detach().mean(0), torch.rand_like(y[0])
        self.kept = functools.partial(lambda first, x, scale=noise: x * scale - mean + first, y[0].detach())
    return self.kept(y)


def makes_a_weighted_loss(self, y):
    self.kept = self.kept or nn.CrossEntropyLoss(weight=y.new_ones(WIDTH).cumsum(0))
    return y * self.kept(y, torch.arange(len(y), device=y.device))


def adds_hooks_in_order(self, y):
    if not self.kept:
        self.kept = True
        for row in y.detach()[:4]:
            self.layers.register_forward_hook(lambda _module, _args, result, row=row: (result + row).sin())
    return y


def freezes_a_weight(self, y):
    if not self.kept:
        self.kept = True
        next(self.layers.parameters()).requires_grad_(False)
    return y


def freezes_a_weight_and_makes_a_module(self, y):
    if not self.kept:
        self.activation = nn.Tanh()
    return self.activation(freezes_a_weight(self, y))


def hooks_in_calls_one_and_two(self, y):
    if (count := self.kept) in (1, 2):
        self.layers.register_forward_hook(lambda _module, _args, result: (result + count).sin())
    return counts(self, y)


SET_UPS = [
    (closes_over_a_result, lambda: None),
    (makes_a_weighted_loss, lambda: None),
    (adds_hooks_in_order, bool),
    (freezes_a_weight, bool),
    (freezes_a_weight_and_makes_a_module, bool),
    (makes_a_function, bool),
    (makes_a_module, lambda: None),
    (closes_over_a_table, lambda: None),
    (normalizes_by_the_first_batch, bool),
    (scales_once, lambda: 3),
    (hooks_in_call_zero, int),
    (wraps_in_call_zero, lambda: types.SimpleNamespace(count=0, scale=abs)),
    (keeps_a_handle, lambda: None),
    (makes_an_object, lambda: None),
]


@ORDERS
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("behaviour", "first"), SET_UPS, ids=[each.__name__ for each, _ in SET_UPS])
def test_a_resumed_run_is_eagers_uninterrupted_one(behaviour, first, count, order, tmp_path):
    model = resumed(lambda: module_with(behaviour, first()), order, count, tmp_path)
    assert_close(train(model, batches(3)), later_losses(module_with(behaviour, first()), count))


@ORDERS
def test_an_object_from_a_single_call_gets_its_saved_values(order, tmp_path):
    def follows_the_last(self, y):
        shift = self.kept.mean if self.kept else 0
        self.kept = torch.distributions.Normal(y.detach(), 1.0, validate_args=False)
        return y + shift

    model = resumed(lambda: module_with(follows_the_last, None), order, 1, tmp_path)
    assert_close(train(model, batches(3)), later_losses(module_with(follows_the_last, None), 1))


def test_a_module_that_forward_made_and_then_changed_is_refused(tmp_path):
    def makes_a_counter(self, y):
        self.kept = self.kept or Body(counts, kept=0)
        return self.kept(y)

    model = resumed(lambda: module_with(makes_a_counter, None), "new model", 3, tmp_path)
    with pytest.raises(memopt.Error, match="forward changes kept, and the checkpoint could not hold"):
        train(model, batches(1))


@MODES
def test_the_trial_run_leaves_buffers_and_generators_alone(mode, device, tmp_path):
    def make():
        module = module_with(closes_over_a_result, None)
        module.layers = nn.Sequential(mlp(dropout=0.5), nn.BatchNorm1d(WIDTH))
        return optimize(module, batches()[0], device, mode=mode)

    train(model := make(), batches(2), device, optimizer=(optimizer := adamw(model)))
    model.save_checkpoint(tmp_path)
    expected = train(model, batches(3), device, optimizer=optimizer)
    (other := make()).load_checkpoint(tmp_path)
    assert_close(train(other, batches(3), device), expected)
    assert_close(other.state_dict(), model.state_dict())


@ORDERS
def test_hooks_that_later_calls_added_by_count_come_back_in_order(order, tmp_path):
    model = resumed(lambda: module_with(hooks_in_calls_one_and_two, 0), order, 4, tmp_path)
    train(model, batches(1), optimizer=(optimizer := adamw(model)))
    train(eager := module_with(hooks_in_calls_one_and_two, 0), batches(4), optimizer=(own := adamw(eager)))
    train(eager, batches(1), optimizer=own)
    model.save_checkpoint(tmp_path)
    model.load_checkpoint(tmp_path)
    assert_close(train(model, batches(3), optimizer=optimizer), train(eager, batches(3), optimizer=own))


@MODES
def test_weights_that_set_up_wrote_stay_as_they_were_saved(mode, device, tmp_path):
    def initializes(self, y):
        if not self.kept:
            self.kept = nn.Tanh()
            next(self.layers.parameters()).data.mul_(2)
        return self.kept(y)

    def make():
        return Body(lambda self, x: self.layers(initializes(self, x)), layers=mlp(), kept=None)

    model, other = (optimize(make(), batches()[0], device, mode=mode) for _ in range(2))
    train(model, batches(3), device, optimizer=(optimizer := adamw(model)))
    model.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    expected = later_losses(make(), 3, device)
    assert_close(train(other, batches(3), device), expected)
    assert_close(train(model, batches(3), device, optimizer=optimizer), expected)


def test_set_up_that_only_training_runs_waits_through_an_evaluation(tmp_path):
    def make():
        return module_with(
            lambda self, y: normalizes_by_the_first_batch(self, y) if self.training else y, False
        )

    model = resumed(make, "new model", 3, tmp_path)
    with torch.no_grad():
        model.eval()(*batches()[0])
    assert_close(train(model.train(), batches(3)), later_losses(make(), 3))


@pytest.mark.parametrize("first", [abs, None])
def test_a_function_that_the_trial_run_does_not_make_is_refused_until_it_is_assigned(first, tmp_path):
    def replaces_for_five_rows(self, y):
        if len(y) == 5:
            self.kept.scale = lambda x: 2 * x
        self.kept.count += 1
        return self.kept.scale(y) if self.kept.scale else y

    def make():
        return module_with(replaces_for_five_rows, types.SimpleNamespace(count=0, scale=first))

    eager, saver, model = make(), optimize(make(), None), optimize(make(), None)
    optimizers = adamw(eager), adamw(saver)
    for each, optimizer in zip((eager, saver), optimizers, strict=True):
        train(each, batches(1, rows=5) + batches(2), optimizer=optimizer)
    saver.save_checkpoint(tmp_path)
    model.load_checkpoint(tmp_path)
    with pytest.raises(memopt.Error, match=r"forward changes kept\.scale, and the checkpoint could not hold"):
        train(model, batches(1))
    model.kept.scale = lambda x: 2 * x
    assert_close(train(model, batches(3)), train(eager, batches(3), optimizer=optimizers[0]))


@pytest.mark.parametrize("count", [1, 3])
def test_dynamic_rope_resumes_beside_transformers_hooks_and_a_wrappers(count, tmp_path):
    def steers(self, tokens):
        if not self.is_hooked:
            self.is_hooked = bool(self.llama.layers[0].mlp.register_forward_hook(doubles))
        return self.llama(tokens, output_hidden_states=True).hidden_states[1]

    def make():
        seed()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        config = hf.LlamaConfig(
            **sizes, vocab_size=32, max_position_embeddings=8, rope_parameters=rope, initializer_range=0.3
        )
        return Body(steers, llama=hf.LlamaModel(config), is_hooked=False)

    data = [(torch.arange(length)[None],) for length in (24, 12, 12, 12, 12)]
    train(model := optimize(make(), data[0]), data[:count], optimizer=adamw(model))
    model.save_checkpoint(tmp_path)
    (other := optimize(make(), data[0])).load_checkpoint(tmp_path)
    assert_close(train(other, data[count:]), train(make(), data)[count:])
