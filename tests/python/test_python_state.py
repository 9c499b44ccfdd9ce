"""What forward does in Python: to its module, its arguments and the variables around it."""

import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    MODES,
    WIDTH,
    Body,
    adamw,
    assert_close,
    batches,
    call,
    mean_square,
    mlp,
    optimize,
    train,
    train_both,
)

import memopt


class Stateful(nn.Module):
    def __init__(self, behaviour):
        super().__init__()
        self.layers = mlp(dropout=0.2)
        self.behaviour = behaviour
        self.register_buffer("scale", torch.ones(WIDTH))
        self.total, self.count, self.history, self.table = torch.zeros(()), 0, [], None
        self.own = random.Random(5)

    def forward(self, x):
        return self.behaviour(self, self.layers(x))


def rebinds_buffer(self, y):
    result = y * self.scale
    self.scale = 0.5 * self.scale + y.detach().abs().mean(0)
    return result


def writes_plain_tensor(self, y):
    self.total.data = self.total.data.to(y.device)
    self.total.data.add_(y.detach().mean())
    return y + self.total


def fills_a_cache(self, y):
    if self.table is None:
        self.table = torch.linspace(0, 1, WIDTH, device=y.device)
    return y * self.table


def counts(self, y):
    self.count += 1
    return y / self.count


def collects(self, y):
    self.history.append(y.detach().mean())
    return y + sum(self.history)


def catches_the_refusal(self, y):
    try:
        return y * y.mean().item()
    except RuntimeError:
        return y


def drops_no_layer(self, y):
    return y * 0 if torch.rand([]) < 0.0 else self.layers(y)


BEHAVIOURS = {
    "rebinds a buffer": (rebinds_buffer, "planned"),
    "writes to a plain tensor": (writes_plain_tensor, "planned"),
    "fills a cache": (fills_a_cache, "planned"),
    "drops no layer": (drops_no_layer, "planned"),
    "makes a literal": (lambda self, y: y * torch.tensor([2.0] * WIDTH, device=y.device), "planned"),
    "counts": (counts, "planned"),
    "collects": (collects, "planned"),
    "catches the refusal": (catches_the_refusal, "paged"),
    "drops layers": (lambda self, y: y if torch.rand([]) < 0.5 else self.layers(y), "paged"),
    "reads a list": (lambda self, y: y * y[0].tolist()[0], "paged"),
    "draws from random": (lambda self, y: y * random.random(), "planned"),
    "draws from numpy": (lambda self, y: y * np.random.rand(), "planned"),
    "draws from its own": (lambda self, y: y * self.own.random(), "planned"),
}


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_follows_eager_when_forward(device, name):
    behaviour, mode = BEHAVIOURS[name]
    module = Stateful(behaviour)
    model, eager = train_both(module, batches(9), device, expect=mode)
    assert_close([model.count, model.total, model.history], [eager.count, eager.total, eager.history])
    assert (module.count, module.total, module.table) == (0, 0, None)
    assert module.history is model.history


@pytest.mark.parametrize("behaviour", [rebinds_buffer, writes_plain_tensor, counts])
def test_a_checkpoint_holds_what_forward_changed(behaviour, tmp_path):
    model = optimize(Stateful(behaviour), batches()[0])
    optimizer = adamw(model)
    losses = []
    for stage in ("start", "later"):
        model.save_checkpoint(tmp_path / stage)
        losses.append(train(model, batches(2), optimizer=optimizer))
    fresh = optimize(Stateful(behaviour), batches()[0])
    fresh.load_checkpoint(tmp_path / "later")
    assert_close(train(fresh, batches(2)), losses[1])
    model.load_checkpoint(tmp_path / "start")
    assert_close(train(model, batches(2)), losses[0])


def test_a_module_may_hold_its_optimizer(device):
    def run(model):
        model.optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        return train(model, batches(), device, optimizer=model.optimizer)

    def make():
        return Body(lambda self, x: self.layers(x) / self.optimizer.param_groups[0]["lr"], layers=mlp())

    assert_close(run(optimize(make(), None, device)), run(make().to(device)), tolerance=1e-3)


def test_a_learning_rate_that_forward_changes_is_eagers(device):
    def halves_it(self, x):
        self.optimizer.param_groups[0]["lr"] *= 0.5
        return self.layers(x)

    def run(model):
        model.optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        return train(model, batches(), device, optimizer=model.optimizer)

    ours, eager = (Body(halves_it, layers=mlp()) for _ in range(2))
    assert_close(run(optimize(ours, None, device)), run(eager.to(device)))


def test_the_loop_may_change_attributes_and_modes(device):
    module = nn.Sequential(mlp(dropout=0.1), nn.BatchNorm1d(WIDTH))
    model, eager = train_both(module, batches(), device)
    for one in (model, eager):
        one.get_submodule("0.1.2").p = 0.6
        one.get_submodule("1").eval()
    assert_close(train(model, batches(), device), train(eager, batches(), device))


def test_a_hook_hands_out_features(device):
    seen = {}
    module, x = mlp(), batches()[0][0]
    module[1].register_forward_hook(lambda _, inputs, output: seen.update(features=output.detach()))
    model = optimize(module, (x,), device)
    assert seen == {}
    for scale in (1, 2, 3):
        model(x * scale)
        actual = seen["features"]
        assert_close(actual, mlp()[:2](x * scale))


def keeps_a_loss(self, y):
    self.penalty = y.abs().mean()
    return y


def test_a_loss_that_forward_leaves_in_an_attribute_has_gradients(device):
    pair = optimize(Stateful(keeps_a_loss), batches()[0], device), Stateful(keeps_a_loss).to(device)
    losses = [train(one, batches(), device, lambda y, one=one: mean_square(y) + one.penalty) for one in pair]
    assert_close(*losses)


def test_gradients_into_an_earlier_call_are_refused():
    def recurs(self, y):
        self.total = self.total + y.mean()
        return y + self.total

    model = optimize(Stateful(recurs), batches()[0])
    model(*batches()[0])
    with pytest.raises(memopt.Error, match="earlier call through total"):
        model(*batches()[0])


def test_a_lambda_that_refers_to_the_module_trains_it():
    def make():
        module = Stateful(None)
        module.behaviour = lambda _, y: module.layers(y)
        return module

    assert_close(train(optimize(make(), batches()[0]), batches()), train(make(), batches()))


def test_wrapped_and_compiled_forwards_use_the_optimized_weights():
    def doubled(forward):
        return lambda x: 2 * forward(x)

    def make(convert):
        module = mlp()
        module[0].forward = doubled(doubled(module[0].forward))
        module[1] = convert(module[1])
        return convert(module)

    model = optimize(make(lambda module: torch.compile(module, backend="eager")), batches()[0])
    assert_close(train(model, batches()), train(make(lambda module: module), batches()))


def test_a_number_that_keeps_changing_gets_a_notice():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x) * scale

    module, (x,), notices = Scaled(WIDTH, 1), batches()[0], []
    model = optimize(module, (x, 0), infer=True, notice=notices.append)
    for scale in range(25):
        assert_close(model(x, scale), module(x, scale))
    assert len(notices) == 1 and "as a tensor" in notices[0]


def test_a_parameter_from_elsewhere_is_refused():
    outside = nn.Linear(WIDTH, WIDTH)
    listed = [outside]
    for behaviour in (lambda _, y: outside(y), lambda _, y: listed[0](y)):
        with pytest.raises(memopt.Error, match="register it on the module"):
            optimize(Stateful(behaviour), batches()[0])


temperature = 1.0


def test_globals_class_attributes_and_closed_over_variables_are_followed(monkeypatch):
    calls = 0

    class Tempered(nn.Identity):
        shift = 0

        def forward(self, x):
            nonlocal calls
            calls += 1
            return x / temperature + self.shift + calls

    (x,) = batches()[0]
    model = optimize(Tempered(), (x,), infer=True)
    assert_close(model(x), x + 1)
    monkeypatch.setitem(globals(), "temperature", 2.0)
    assert_close(model(x), x / 2 + 2)
    Tempered.shift, calls = 10, 1
    assert_close(model(x), x / 2 + 12)
    assert calls == 2


def test_changes_to_the_arguments_reach_the_caller(device):
    class Changes(nn.Linear):
        def forward(self, x, log):
            log.append(x.relu_().sum())
            return super().forward(x)

    x, log = batches()[0][0].to(device), []
    model = optimize(Changes(WIDTH, 1), (x, log), device)
    assert log == [] and x.min() < 0
    model(x, log)
    assert x.min() == 0
    assert_close(log, [x.sum()])


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(WIDTH, WIDTH), mlp(dropout=0.4), reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in self.rest:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("mode", ["planned", "paged"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints_with_dropout_give_eagers_gradients(device, reentrant, mode):
    train_both(Checkpointed(reentrant), batches(), device, mode=mode, expect=mode)


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_a_region_without_autocast_has_exact_weights(device, mode):
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                scores = self.gate(x)
            return scores, self.expert(x)

    module, x = Router(), batches()[0][0]
    scores, outputs = optimize(module, (x,), device, amp="bf16", mode=mode)(x)
    assert (scores.dtype, outputs.dtype) == (torch.float32, torch.bfloat16)
    assert_close(scores, module.gate(x), tolerance=1e-5)


def test_recurrent_and_parametrized_layers(device):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH)
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
            self.last = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.last(self.head(self.lstm(x)[0]))

    module = Recurrent()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        model, eager = train_both(module, batches(), device)
    assert_close(model.static_module()(*batches()[0]), copy.deepcopy(eager).cpu()(*batches()[0]))


class Recorder:
    def method(self, module, inputs, output):
        self.keep(output)

    def keep(self, output):
        self.features = output.detach()

    def closure(self):
        return lambda module, inputs, output: self.keep(output)

    def partial(self):
        return functools.partial(lambda seen, *call: seen.update(features=call[-1].detach()), vars(self))

    def default(self):
        return lambda module, inputs, output, seen=self.__dict__: seen.update(features=output.detach())


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("kind", ["method", "closure", "partial", "default"])
def test_a_hook_stores_features_in_what_is_bound_to_it(kind, is_early):
    recorder, module, (x,) = Recorder(), mlp(), batches()[0]
    hook = recorder.method if kind == "method" else getattr(recorder, kind)()
    if is_early:
        module[1].register_forward_hook(hook)
    model = optimize(module, (x,))
    if not is_early:
        model.get_submodule("1").register_forward_hook(hook)
    assert vars(recorder) == {}
    for scale in (1, 2, 3):
        model(x * scale)
        assert_close(recorder.features, mlp()[:2](x * scale))
    assert model.report().mode == "planned"


@pytest.mark.parametrize("kind", [np.float64, lambda number: np.array([number]), lambda number: (number,)])
def test_variables_of_numpy_and_tuples_are_followed(kind):
    class Scaled(nn.Identity):
        @property
        def factor(self):
            return float(np.sum(scale))

        def forward(self, x):
            return x * self.factor

    scale, (x,) = kind(1.0), batches()[0]
    model = optimize(Scaled(), (x,), infer=True)
    for number in (2.0, 3.0):
        scale = kind(number)
        assert_close(model(x), x * number)


def test_select_sees_its_variables_change():
    (x,), labels = batches()[0], torch.arange(8)
    model = optimize(mlp(), (x,), select=lambda logits: nn.functional.cross_entropy(logits, labels))
    for _ in range(2):
        labels = labels + 5
        assert_close(model(x), nn.functional.cross_entropy(mlp()(x), labels))


def test_a_modules_own_call_runs_once_however_it_is_reached():
    class Normalizing(nn.Linear):
        def __call__(self, x):
            return super().__call__(x / 4 - 1)

        def predict(self, x):
            return self(x).softmax(-1)

    model, eager = train_both(Normalizing(WIDTH, 4), batches())
    assert_close(model.predict(*batches()[0]), eager.predict(*batches()[0]))


def test_a_parameter_keeps_its_subclass():
    class Halved(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if function is nn.functional.linear:
                    args = (args[0], args[1] / 2, *args[2:])
                return function(*args, **(kwargs or {}))

    module = mlp()
    module[1][0].weight = Halved(module[1][0].weight.detach(), requires_grad=False)
    model, eager = train_both(module, batches())
    assert_close(model.static_module()(*batches()[0]), eager(*batches()[0]))


def test_a_checkpoint_holds_a_buffer_that_the_loop_has_replaced(tmp_path):
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.keep

    module, (x,) = Gated(WIDTH, 4), batches()[0]
    module.register_buffer("keep", torch.ones(4))
    model, resumed = optimize(module, (x,)), optimize(module, (x,))
    model.save_checkpoint(tmp_path / "before")
    model.keep = torch.arange(4.0)
    model.save_checkpoint(tmp_path / "after")

    resumed.load_checkpoint(tmp_path / "after")
    model.load_checkpoint(tmp_path / "before")

    assert_close(resumed(x), module(x) * torch.arange(4.0))
    assert_close(model(x), module(x))


def clear_gradient(module):
    module.layer.bias.grad = None


@MODES
@pytest.mark.parametrize("use", [lambda module: module.layer.bias.grad, clear_gradient])
def test_a_gradient_that_forward_would_miss_is_an_error(use, mode, device):
    def forward(module, x):
        use(module)
        return module.layer(x)

    (batch,) = batches(1)
    model = optimize(Body(forward, layer=nn.Linear(32, 4)), batch, device, mode=mode)
    for _ in range(2):  # There is none yet, as in eager.
        model.zero_grad()
        call(model, batch, device).sum().backward()

    with pytest.raises(memopt.Error, match=r"gradient of layer\.bias cannot be used inside"):
        call(model, batch, device)

    assert_close(model.layer.bias.grad.clone(), torch.full((4,), float(len(batch[0]))))


def default_generator(device):
    return torch.cuda.default_generators[0] if device == "cuda" else torch.default_generator


@pytest.mark.parametrize("way", ["function", "object", "attribute", "alias"])
def test_a_generator_state_that_forward_keeps_repeats_its_numbers(way, device):
    generators = torch.cuda if device == "cuda" else torch
    generators.get_rng_state()
    helper = types.ModuleType("helper")
    helper.generator = default_generator(device)
    exec("def state(): return generator.get_state()", vars(helper))

    def forward(module, x):
        if way == "function":
            module.state = generators.get_rng_state()
        elif way == "alias":
            module.state = helper.state()
        else:
            module.state = (module.generator or default_generator(device)).get_state()
        return module.scale * torch.rand_like(x)

    (batch,) = batches(1)
    generator = default_generator(device) if way == "attribute" else None
    model = optimize(Body(forward, scale=nn.Parameter(torch.ones(())), generator=generator), batch, device)
    for _ in range(3):
        result = call(model, batch, device)
        generators.set_rng_state(model.state.cpu())
        assert torch.equal(result, torch.rand_like(result))
