import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn
from twins import WIDTH, Body, assert_close, assert_same_state, batches, mlp, optimize, train, train_both

import memopt


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_trains_like_eager_in_less_than_the_state_takes(device, mode):
    module = mlp(depth=12, width=256, dropout=0.1)
    weights = sum(parameter.nbytes for parameter in module.parameters())
    train_both(module, batches(width=256), device, budget=2 * weights, mode=mode, expect=mode)


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda module: torch.jit.trace(module, batches()[0]),
        torch.fx.symbolic_trace,
        lambda module: torch.export.export(module, batches()[0]),
        lambda module: nn.Sequential(torch.jit.script(module[0]), module[1], module[2]),
    ],
    ids=["script", "trace", "fx", "export", "partly scripted"],
)
def test_takes_every_kind_of_module(device, convert):
    eager, data = mlp().to(device), batches()
    model = optimize(convert(mlp()), data[0], device)
    assert_close(train(model, data, device), train(eager, data, device))
    assert_same_state(model, eager)
    assert model.report().mode == "planned"
    assert_close(model.static_module()(*data[0]), eager(data[0][0].to(device)))


def test_a_loaded_program_keeps_its_ties(device, tmp_path):
    module, data = mlp(), batches()
    module[2][0].weight = module[0][0].weight
    torch.export.save(torch.export.export(module, data[0]), tmp_path / "tied.pt2")
    model, eager = optimize(torch.export.load(tmp_path / "tied.pt2"), data[0], device), module.to(device)
    assert_close(train(model, data, device), train(eager, data, device))
    assert_close(dict(model.state_dict()), dict(eager.state_dict()))
    assert len(list(model.parameters())) == len(list(eager.parameters()))


def test_ties_of_a_program_without_data_are_guessed_only_for_an_estimate(tmp_path):
    with torch.device("meta"):
        module = Body(lambda self, x: self.used(x), first=mlp(1), used=mlp(1), spare=mlp(1))
        torch.export.save(torch.export.export(module, (torch.empty(8, WIDTH),)), tmp_path / "meta.pt2")
    program, one_layer = torch.export.load(tmp_path / "meta.pt2"), WIDTH * WIDTH + WIDTH
    assert sum(each.numel() for each in optimize(program, None).parameters()) == 3 * one_layer
    assert memopt.sweep(program, batches()[0], machine="rtx-4090", points=1).parameter_count == 2 * one_layer


def test_a_program_without_data_whose_first_weight_is_small_and_frozen(tmp_path):
    with torch.device("meta"):
        layers = {"small": nn.Linear(4, 8), "frozen": nn.Linear(8, 64), "used": nn.Linear(8, 64)}
        module = Body(lambda self, x: self.used(self.small(x)), **layers)
        module.frozen.requires_grad_(False)
        torch.export.save(torch.export.export(module, (torch.empty(8, 4),)), tmp_path / "meta.pt2")
    program, batch = torch.export.load(tmp_path / "meta.pt2"), batches(width=4)[0]
    found = memopt.sweep(program, batch, machine="rtx-4090", points=1)
    assert found.parameter_count == sum(each.numel() for each in module.parameters())

    eager = module.to_empty(device="cpu")
    for parameter in eager.parameters():
        nn.init.normal_(parameter)
    model = optimize(program, batch)
    model.load_state_dict(eager.state_dict())
    assert_close(model(*batch), eager(*batch))


def test_the_original_stays_as_it_was_and_can_be_freed():
    module = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
    before = copy.deepcopy(module.state_dict())
    model = optimize(module, batches()[0])
    train(model, batches())
    model.eval()
    assert module.training and all(parameter.grad is None for parameter in module.parameters())
    assert_close(module.state_dict(), before, tolerance=0)
    memory = weakref.ref(module[1].weight.untyped_storage())
    del module
    gc.collect()
    assert memory() is None


def test_deleting_the_model_ends_it_without_the_collector():
    model = optimize(mlp(), batches()[0])
    train(model, batches())
    runtime = weakref.ref(model._source.store)
    gc.collect()
    gc.disable()
    try:
        del model
        assert runtime() is None
    finally:
        gc.enable()


class Pair(NamedTuple):
    first: torch.Tensor
    count: int


@dataclass(slots=True)
class Record:
    value: torch.Tensor
    name: str


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, record, *, scale=1.0, extra=None):
        y = self.layers(record.value) * scale + (0 if extra is None else extra["shift"])
        return {"pair": Pair(y, len(y)), "more": [Record(y.argmax(1), record.name), None], "max": y.max(1)}


def test_arguments_and_results_keep_their_types(device):
    eager, x = Structured().to(device), batches()[0][0].to(device)
    model = optimize(Structured(), {"record": Record(x, "a")}, device)
    for kwargs in ({}, {"scale": 2.0}, {"scale": 3.0, "extra": {"shift": x}}):
        record = Record(x + len(kwargs), f"with {len(kwargs)}")
        actual, expected = model(record, **kwargs), eager(record, **kwargs)
        assert type(actual["pair"]) is Pair and actual["pair"].first.device == x.device
        assert_close(actual["pair"], expected["pair"])
        assert_close(actual["max"].indices, expected["max"].indices)
        assert actual["more"][0].name == record.name and actual["more"][1] is None


def test_select_leaves_the_rest_of_the_result_inside():
    x = batches()[0][0]
    model = optimize(Structured(), (Record(x, ""),), select=lambda result: result["pair"].first.sum())
    assert_close(model(Record(x, "")), Structured()(Record(x, ""))["pair"].first.sum())


def test_gradients_reach_an_input(device):
    model, (x,) = optimize(mlp(), batches()[0], device), batches()[0]
    ours, theirs = (x.to(device, copy=True).requires_grad_() for _ in range(2))
    model(ours).sum().backward()
    mlp().to(device)(theirs).sum().backward()
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_evaluation_between_steps_follows_train_and_eval(device, convert):
    module, data = nn.Sequential(mlp(dropout=0.3), nn.BatchNorm1d(WIDTH)), batches()
    eager, model = copy.deepcopy(module).to(device), optimize(convert(module), data[0], device)
    for _ in range(2):
        assert_close(train(model.train(), data, device), train(eager.train(), data, device))
        with torch.no_grad():
            x = data[1][0][:5].to(device)
            assert_close(model.eval()(x), eager.eval()(x))
        assert not model.training


def test_state_dict_keeps_ties_and_round_trips(device):
    module = mlp()
    module[2][0].weight = module[0][0].weight
    module.register_buffer("scratch", torch.ones(3), persistent=False)
    model, eager = train_both(module, batches(), device)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in eager.named_parameters()]
    plain = model.static_module()
    assert type(plain) is nn.Sequential and plain[2][0].weight is plain[0][0].weight
    assert_same_state(plain, eager)

    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict({"1.0.bias": torch.zeros(WIDTH)})
    assert_same_state(model, eager)
    model.load_state_dict(module.state_dict())
    assert_same_state(model, module)
    assert_same_state(plain, eager)


def test_too_small_a_budget_names_one_that_works(device):
    with pytest.raises(memopt.BudgetError, match="raise budget to") as refusal:
        optimize(mlp(), batches()[0], device, budget="1KiB")
    train_both(mlp(), batches(), device, budget=refusal.value.minimum_bytes)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"budget": "lots"}, ValueError, "not a size"),
        ({"budget": 0.5}, ValueError, "add a unit"),
        ({"amp": "int8"}, ValueError, "choose one of"),
        ({"device": "tpu"}, ValueError, "choose one of"),
        ({"bugdet": 1}, TypeError, "no option 'bugdet'"),
    ],
)
def test_a_bad_option_is_explained(options, kind, message):
    with pytest.raises(kind, match=message):
        optimize(mlp(), batches()[0], **options)


class Fails(nn.Linear):
    def forward(self, x, error=None):
        if error:
            raise error("on purpose")
        return super().forward(x)


@pytest.mark.parametrize("mode", ["planned", "paged"])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_forward_reaches_the_caller_and_the_model_goes_on(error, mode):
    eager, data = Fails(WIDTH, WIDTH), batches()
    model = optimize(eager, data[0], mode=mode)
    with pytest.raises(error, match="on purpose") as raised:
        model(*data[0], error)
    assert raised.traceback[-1].name == "forward"
    assert_close(train(model, data), train(eager, data))


def test_the_plan_and_the_page_name_the_modules():
    model = optimize(mlp(), batches()[0])
    assert '"2.0"' in model.ir()
    assert "my model" in model.html_report("my model")


def test_another_torch_is_refused_before_any_library_is_loaded(child_environment):
    program = """
import torch
torch.__version__ = "2.3.1+cu121"
try:
    import memopt
except ImportError as error:
    print(error, "libmemopt" in open("/proc/self/maps").read())
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=child_environment, text=True)
    assert "torch 2.3.1 is installed\nhint: install torch==" in output and output.endswith("False\n")


def test_a_step_does_not_import_dynamo(child_environment):
    program = """
import sys, torch, memopt
model = memopt.optimize(torch.nn.Linear(4, 4), budget="4MiB", device="cpu")
model(torch.ones(2, 4)).sum().backward()
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], env=child_environment) == b"False\n"


def test_a_module_may_call_itself():
    class Recursive(nn.Linear):
        def forward(self, x):
            return sum(map(self, x)) if isinstance(x, list) else super().forward(x)

    module, (x,) = Recursive(WIDTH, 1), batches()[0]
    model = optimize(module, ([x, x + 1],))
    assert_close(model([x, x + 1, x + 2]), module([x, x + 1, x + 2]))


@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_threads_take_turns(convert):
    model = optimize(convert(mlp()), batches()[0], infer=True)
    inputs = [batches()[0][0][: 1 + index % 3] + index for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(mlp(), inputs)))


def test_compiling_changes_nothing_and_tracing_is_refused():
    model = optimize(mlp(), batches()[0])
    with pytest.raises(memopt.Error, match="static_module"):
        torch.jit.trace(model, batches()[0])
    (x,) = batches(rows=3)[0]
    assert_close(torch.compile(model, backend="eager")(x), mlp()(x))


@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_everything_may_happen_in_inference_mode(convert):
    with torch.inference_mode():
        module, (x,) = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)).eval(), batches()[0]
        model = optimize(convert(module), (x,), infer=True)
        assert_close(model(x[:3]), module(x[:3]))
        assert_same_state(model, module)


def test_a_state_may_lack_the_counter_of_a_batch_norm():
    module = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
    pair = train_both(module, batches())
    for one in pair:
        one.load_state_dict({key: value for key, value in module.state_dict().items() if value.ndim})
    assert_same_state(*pair)


def test_changes_inside_a_script_module_are_refused():
    class Tempered(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight) / self.temperature

    inner = Tempered(WIDTH, 1)
    inner.temperature = 1.0
    model = optimize(torch.jit.script(nn.Sequential(inner)), batches()[0])
    with pytest.raises(memopt.Error, match="temperature cannot be set"):
        model.get_submodule("0").temperature = 2.0
    with pytest.raises(memopt.Error, match="hook cannot be added"):
        model.get_submodule("0").register_forward_hook(print)


def test_a_sequential_can_still_be_indexed():
    model = optimize(mlp(depth=3), batches()[0])
    assert model[1][0] is model.get_submodule("1.0")
    assert len(model[1:]) == 2
