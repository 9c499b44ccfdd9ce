"""torch.export archives, against the eager models that they were exported from."""

import copy
import functools
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from programs import PROGRAMS, split
from tool import AMPLE, FAILED, mem_opt
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor", "ignore:.*LeafSpec")
STEPS, RATE = 3, 0.05


@dataclass(frozen=True)
class Exported:
    model: torch.nn.Module
    batches: list
    path: Path
    inputs: Path

    def command(self, verb, *flags, path=None, budget=AMPLE, device="cpu"):
        files = (path or self.path, "--inputs", self.inputs)
        return mem_opt(verb, *files, "--budget", budget, "--device", device, "--amp", "off", "--json", *flags)

    def call(self, model, step, device="cpu"):
        batch = pytree.tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), self.batches[step])
        arguments, keywords = split(batch)
        return model(*arguments, **keywords)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def make(name, form="plain", training=True):
        torch.manual_seed(0)
        program, folder = PROGRAMS[name], tmp_path_factory.mktemp(name)
        model, batches = program.model().train(training), [program.batch(step) for step in range(STEPS)]
        exported = torch.export.export(
            copy.deepcopy(model), *split(copy.deepcopy(batches[0])), **program.options
        )
        torch.export.save(
            exported.run_decompositions() if form == "decomposed" else exported, folder / "m.pt2"
        )
        torch.save(batches, folder / "inputs.pt")
        return Exported(model, batches, folder / "m.pt2", folder / "inputs.pt")

    return make


def on(device, model):
    model = copy.deepcopy(model).to(device)
    if hasattr(model, "table"):
        model.table = model.table.to(device)
    return model


def cases(quick):
    return [
        pytest.param(name, form, marks=() if f"{name} {form}" in quick else pytest.mark.slow)
        for name in PROGRAMS
        for form in ("plain", "decomposed")
        # Decomposing drops no_grad, and PyTorch cannot decompose GPT-2's attention with dropout.
        if form == "plain" or name not in ("regions", "gpt2")
    ]


def tensors(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()])


def assert_same_results(actual, expected, **tolerance):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, check_device=False, **tolerance)


QUICK = {f"{name} plain" for name in PROGRAMS if name not in ("gpt2", "branch")} | {
    "mutations decomposed",
    "number_first decomposed",
    "conv_net decomposed",
}


@pytest.mark.parametrize(("name", "form"), cases(QUICK))
def test_trains_as_eager(export, name, form, device, tmp_path):
    case, saved = export(name, form), tmp_path / "trained.pt"
    if form == "decomposed" and name == "mlp" and device == "cuda":
        pytest.skip("decomposed dropout draws other masks than the eager kernel")
    flags = ("--steps", STEPS, "--optimizer", "sgd", "--lr", RATE, "--seed", 1, "--save", saved)
    result = case.command("train", *flags, device=device).succeeded().json

    model = on(device, case.model)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    torch.manual_seed(1)
    for step in range(STEPS):
        loss = pytree.tree_leaves(case.call(model, step, device))[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert result["mode"] == PROGRAMS[name].mode
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    trained = torch.jit.load(saved)
    torch.testing.assert_close(tensors(trained), tensors(model), check_device=False, rtol=1e-4, atol=1e-5)

    # The saved module needs nothing of mem-opt. Only TorchScript's optimizing executor follows autocast.
    model = on("cpu", model)
    with torch.jit.optimized_execution(name == "regions"):
        torch.manual_seed(2)
        actual = case.call(trained, 0)
    torch.manual_seed(2)
    assert_same_results(actual, case.call(model, 0), rtol=1e-2 if name == "regions" else 1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "form"), cases({"nested plain", "conv_net plain"}))
def test_infers_as_eager(export, name, form, device, tmp_path):
    case, outputs = export(name, form, training=False), tmp_path / "outputs.pt"
    case.command("run", "-o", outputs, device=device).succeeded()
    model = on(device, case.model)
    with torch.no_grad():
        expected = [case.call(model, step, device) for step in range(STEPS)]
    assert_same_results(torch.load(outputs, weights_only=False), expected, rtol=1e-4, atol=1e-5)


def test_a_planned_program_keeps_its_plan_and_its_modules(export, tmp_path):
    case, planned, ir = export("mlp"), tmp_path / "planned.pt", tmp_path / "plan.mir"
    report = case.command("optimize", "-o", planned, "--emit-ir", ir, budget="40KiB").succeeded().json
    assert report["parameter_count"] == sum(p.numel() for p in case.model.parameters())
    assert report["resident_bytes"] > 40 * 1024
    assert '"layers.3"' in ir.read_text()
    result = case.command("train", "--steps", 1, path=planned, budget="40KiB").succeeded().json
    assert result["used_stored_plan"]
    assert 0 < result["peak_bytes"] <= 40 * 1024


def test_a_plan_is_reused_although_saving_drops_calls_that_have_no_effect(export, tmp_path):
    case, planned = export("gpt2", training=False), tmp_path / "planned.pt"
    case.command("optimize", "--infer", "-o", planned).succeeded()
    assert case.command("run", path=planned).succeeded().json["used_stored_plan"]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mlp", lambda b: (b[0][:8], b[1][:8]), "x.size(0) = 16"),
        pytest.param("nested", lambda b: {**b, "power": 3}, "power = 2", marks=pytest.mark.slow),
        pytest.param(
            "dynamic", lambda b: (b[0][:, :2], b[1][:, :3]), "x.size(1) >= 3", marks=pytest.mark.slow
        ),
        ("dynamic", lambda b: (b[0], b[1][:, :2]), "longer.size()[1]"),
    ],
)
def test_inputs_that_it_was_not_exported_for_are_refused(export, name, change, words, tmp_path):
    case = export(name)
    torch.save(change(case.batches[0]), tmp_path / "other.pt")
    other = Exported(case.model, [], case.path, tmp_path / "other.pt")
    message = other.command("run").refused(FAILED)
    assert "exported only for" in message
    assert words in message


def in_program(change):
    def edit(name, data):
        if not name.endswith("models/model.json"):
            return data
        program = json.loads(data)
        change(program, program["graph_module"]["graph"]["nodes"][0])
        return json.dumps(program)

    return edit


def in_records(ending, data):
    return lambda name, old: data if name.endswith(ending) else old


DAMAGE = {
    "newer export schema": in_program(lambda program, _: program["schema_version"].update(major=9)),
    "mylib.fused.default": in_program(lambda _, node: node.update(target="torch.ops.mylib.fused.default")),
    "meta or fake": in_records("weight_0", b""),
    "reaches outside": in_records("weight_0", b"1234"),
    "nested too deeply": in_records("model.json", b"[" * 100_000),
    "while_loop": in_program(lambda _, node: node.update(target="torch.ops.higher_order.while_loop")),
    "as_future": in_program(lambda _, node: node["inputs"][0].update(arg={"as_future": 1})),
    "before it is defined": in_program(
        lambda _, node: node["inputs"][0].update(arg={"as_tensor": {"name": "?"}})
    ),
    "lacks its argument": in_program(lambda _, node: node.update(inputs=[])),
    "damaged": in_program(lambda _, node: node.update(inputs=7)),
    "no valid JSON": in_records("model.json", b'{"graph_module": '),
    "newer than mem-opt": in_records("archive_version", b"1"),
}


@pytest.mark.parametrize(
    "words", [pytest.param(words, marks=pytest.mark.slow if i > 2 else ()) for i, words in enumerate(DAMAGE)]
)
def test_an_archive_that_cannot_be_read_gets_a_short_message(export, words, tmp_path):
    case, path = export("mlp"), tmp_path / "bad.pt2"
    with zipfile.ZipFile(case.path) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, DAMAGE[words](name, source.read(name)))
    message = case.command("run", path=path).refused(FAILED)
    assert words in message
    assert "hint: " in message


def test_a_truncated_archive_is_refused(export, tmp_path):
    case, path = export("mlp"), tmp_path / "half.pt2"
    path.write_bytes(case.path.read_bytes()[:9000])
    assert "truncated" in case.command("run", path=path).refused(FAILED)
