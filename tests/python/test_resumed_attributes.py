"""After a load, what forward keeps in its module's attributes is as it was, or its use is refused."""

import collections
import dataclasses
import enum
import types
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from resuming import ORDERS, counts, later_losses, module_with, resumed
from stock import batch_for, tiny
from torch import nn
from twins import WIDTH, Body, assert_close, batches, mlp, optimize, train

import memopt

Pair = collections.namedtuple("Pair", "count mean")
Phase = enum.Enum("Phase", "WARM HOT")


@dataclasses.dataclass
class Annealer:
    count: int = 0
    means: list = dataclasses.field(default_factory=list)

    def factor(self, y):
        self.count += 1
        self.means.append(y.detach().mean())
        return 1 / self.count + sum(self.means)


def slides_a_window(self, y):
    self.kept.append(y.detach().mean())
    return y + sum(self.kept)


def counts_by_key(self, y):
    self.kept["calls"] += 1
    return y / self.kept["calls"]


def writes_an_array(self, y):
    self.kept += 1
    return y / float(self.kept.sum())


def replaces_a_scalar(self, y):
    self.kept = np.sqrt(self.kept)
    return y / float(self.kept)


def replaces_a_pair(self, y):
    self.kept = Pair(self.kept.count + 1, y.detach().mean() + self.kept.mean)
    return y / self.kept.count + self.kept.mean


def alternates(self, y):
    self.kept = Phase.HOT if self.kept is Phase.WARM else Phase.WARM
    return y * self.kept.value


def replaces_one_of_two(self, y):
    self.kept[1] = types.SimpleNamespace(count=self.kept[1].count + 1)
    return y * self.kept[0].count / self.kept[1].count


def keeps_a_distribution(self, y):
    self.kept += 1
    self.last = torch.distributions.Normal(y.detach(), 1.0, validate_args=False)
    return y / self.kept


def deletes_an_attribute(self, y):
    return y * vars(self).pop("kept", 1)


def counters(count):
    return [Body(counts, kept=start) for start in range(count)]


BEHAVIOURS = {
    "deque": (slides_a_window, lambda: collections.deque(maxlen=2)),
    "Counter": (counts_by_key, collections.Counter),
    "defaultdict": (counts_by_key, lambda: collections.defaultdict(int)),
    "array": (writes_an_array, lambda: np.zeros((2, 3))),
    "NumPy's scalar": (replaces_a_scalar, lambda: np.float32(81)),
    "namedtuple": (replaces_a_pair, lambda: Pair(0, 0.0)),
    "enum": (alternates, lambda: Phase.WARM),
    "object": (lambda self, y: y * self.kept.factor(y), Annealer),
    "object in a dict": (lambda self, y: y * self.kept["a"].factor(y), lambda: {"a": Annealer()}),
    "object with a function": (
        lambda self, y: y * self.kept.inner.factor(y),
        lambda: types.SimpleNamespace(inner=Annealer(), log=print),
    ),
    "one object twice": (replaces_one_of_two, lambda: [types.SimpleNamespace(count=1)] * 2),
    "never read": (keeps_a_distribution, int),
    "deleted": (deletes_an_attribute, lambda: 3),
    "modules in a list": (lambda self, y: self.kept[1](y) + 2 * self.kept[0](y), lambda: counters(2)),
    "submodule of one in a tuple": (lambda self, y: self.kept[0](y), lambda: (nn.Sequential(*counters(2)),)),
    "module in a dict": (lambda self, y: self.kept["a.b"][0](y), lambda: {"a.b": counters(1)}),
    "module in a list of one in a list": (
        lambda self, y: self.kept[0](y),
        lambda: [Body(lambda self, y: self.inner[1](y), inner=counters(2))],
    ),
    "BatchNorm in a list": (
        lambda self, y: self.kept[0](y) + self.kept[0].running_mean.sum(),
        lambda: [nn.BatchNorm1d(WIDTH, affine=False, momentum=None)],
    ),
}


@ORDERS
@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("name", BEHAVIOURS)
def test_a_resumed_run_is_eagers_uninterrupted_one(name, count, order, tmp_path):
    behaviour, first = BEHAVIOURS[name]
    model = resumed(lambda: module_with(behaviour, first()), order, count, tmp_path)
    assert_close(train(model, batches(3)), later_losses(module_with(behaviour, first()), count))


def test_an_object_that_the_caller_holds_is_restored_in_place(device, tmp_path):
    behaviour, made = BEHAVIOURS["object"][0], []
    model = resumed(
        lambda: made.append(Annealer()) or module_with(behaviour, made[-1]), "new model", 3, tmp_path, device
    )
    assert model.kept is made[-1] and made[-1].count == 3
    assert_close(
        train(model, batches(3), device), later_losses(module_with(behaviour, Annealer()), 3, device)
    )


@ORDERS
def test_a_forward_that_reads_what_the_checkpoint_lacks_is_refused_until_that_is_assigned(order, tmp_path):
    def chains(self, y):
        factor = 0.5 * self.kept() if self.kept else 1.0
        self.kept = lambda: factor
        return y * factor

    model = resumed(lambda: module_with(chains, None), order, 3, tmp_path)
    with pytest.raises(memopt.Error, match="forward changes kept, and the checkpoint could not hold"):
        train(model, batches(1))
    model.kept = lambda: 0.25
    assert_close(train(model, batches(3)), later_losses(module_with(chains, None), 3))


@ORDERS
def test_an_rnn_whose_weight_is_replaced_in_every_call_resumes(order, tmp_path):
    def make():
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            rnn = nn.utils.weight_norm(nn.GRU(WIDTH, WIDTH), "weight_hh_l0")
        return Body(lambda self, x: self.rnn(x)[0], rnn=rnn)

    assert_close(train(resumed(make, order, 3, tmp_path), batches(3)), later_losses(make(), 3))


@ORDERS
def test_a_submodule_that_a_set_holds_too_resumes(order, tmp_path):
    def make():
        layers = nn.Sequential(mlp(), nn.Sequential(nn.Sequential(*(inner := counters(3)))))
        return Body(lambda self, x: self.layers(x), kept=set(inner), layers=layers)

    assert_close(train(resumed(make, order, 3, tmp_path), batches(3)), later_losses(make(), 3))


def test_a_save_tells_of_a_module_that_only_a_set_holds(tmp_path):
    module, notices = module_with(lambda self, y: sum(each(y) for each in self.kept), set(counters(1))), []
    train(model := optimize(module, batches()[0], notice=notices.append), batches(2))
    model.save_checkpoint(tmp_path)
    assert notices == ["forward changes an item of kept.kept, which a checkpoint cannot hold"]


def test_a_load_changes_only_the_fields_that_forward_set(tmp_path):
    def make(**settings):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return optimize(hf.BertForSequenceClassification(hf.BertConfig(**sizes, **settings)), batch)

    batch = {"input_ids": torch.ones(2, 4, dtype=torch.long), "labels": torch.tensor([0, 1])}
    model, other = make(), make(id2label={0: "no", 1: "yes"})
    train(model, [batch])
    model.save_checkpoint(tmp_path)
    model.config.id2label = other.config.id2label
    for each in model, other:
        each.load_checkpoint(tmp_path)
        assert (each.config.id2label[1], each.config.problem_type) == ("yes", "single_label_classification")


@pytest.mark.parametrize("hooks_first", [False, True])
def test_hooks_that_forward_adds_come_back_once_and_the_callers_stay(hooks_first, tmp_path):
    eager, seen = tiny("llama"), []
    batch = batch_for(eager, 0) | {"output_hidden_states": True}
    model, other = (optimize(tiny("llama"), batch) for _ in range(2))
    with torch.no_grad():
        expected = eager(**batch).hidden_states
        for each in [] if hooks_first else [model]:
            each(**batch)
        model.model.layers[0].register_forward_hook(lambda *_: seen.append(1))
        for each in model, model, model, other:
            model(**batch)
            model.save_checkpoint(tmp_path)
            each.load_checkpoint(tmp_path)
            seen.clear()
            assert_close(each(**batch).hidden_states, expected)
            assert bool(seen) == (each is model)
