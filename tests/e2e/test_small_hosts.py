"""The command's ways to train in little host memory: weights in files, fewer bits, and the disk."""

import json
import re
import signal
import time

import bitsandbytes.functional as bnb
import pytest
import torch
from catalog import Model
from safetensors.torch import load_file, save_file
from test_checkpoints import FOREVER, command, manifest, path_of, require_same, train, training
from tool import FAILED, USAGE, mem_opt
from torch import nn

WIDTH = 512


class Net(nn.Module):
    """Its frozen matrices take 8 MiB, and its trained ones `depth` MiB."""

    def __init__(self, depth=1):
        super().__init__()
        self.table = nn.Embedding(16, WIDTH).requires_grad_(False)
        self.frozen = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8))).requires_grad_(False)
        self.trained = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))

    def forward(self, tokens):
        return (self.trained(self.frozen(self.table(tokens))) - 1).square().mean()


def make(folder, module, name="model"):
    made = Model("net", folder / f"{name}.pt", folder / "batches.pt", eager_bytes=0, traced=False)
    torch.jit.script(module).save(str(made.path))
    torch.save([(torch.arange(8) + step,) for step in range(4)], made.inputs)
    return made


@pytest.fixture
def module():
    torch.manual_seed(0)
    return Net()


def test_a_module_without_weights_takes_them_from_files(module, device, tmp_path):
    (tmp_path / "weights").mkdir()
    for name, value in module.state_dict().items():
        save_file({name: value}, tmp_path / "weights" / f"{name}.safetensors")
    expected = train(make(tmp_path, module), 4, device=device).succeeded().json["losses"]
    empty = make(tmp_path, module.to("meta"), "empty")
    assert "have no data" in train(empty, 4, device=device).refused(FAILED)

    first = train(
        empty, 2, "--weights", tmp_path / "weights", "--checkpoint", tmp_path / "run", device=device
    ).succeeded()
    assert all(name.startswith("trained") for name in load_file(path_of(tmp_path / "run", "model")))
    second = train(empty, 4, "--resume", tmp_path / "run", device=device).succeeded()
    assert first.json["losses"] + second.json["losses"] == expected


def test_a_checkpoint_holds_the_weights_that_came_from_an_older_one(module, tmp_path):
    model, run = make(tmp_path, module), tmp_path / "run"
    expected = train(model, 4).succeeded().json["losses"]
    train(model, 2, "--checkpoint", run).succeeded()
    train(model, 3, "--checkpoint", run, "--resume", run, "--weights", path_of(run, "model")).succeeded()
    assert train(model, 4, "--resume", run).succeeded().json["losses"] == expected[3:]


def test_weights_of_another_model_are_refused(module, tmp_path):
    model, weights = make(tmp_path, module), tmp_path / "weights.safetensors"
    for tensors, message in (
        (
            {"table.weight": torch.zeros(3, 3)},
            "table.weight is Float[16, 512], but its weight is Float[3, 3]",
        ),
        ({"other": torch.zeros(3)}, "none of these weights"),
    ):
        save_file(tensors, weights)
        assert message in train(model, 1, "--weights", weights).refused(FAILED)
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "truncated" in train(model, 1, "--weights", weights).refused(FAILED)
    weights.unlink()
    assert "has no .safetensors file" in train(model, 1, "--weights", tmp_path).refused(FAILED)


def test_a_missing_shard_is_refused_and_the_weights_are_never_overwritten(module, tmp_path):
    model, folder = make(tmp_path, module), tmp_path / "weights"
    folder.mkdir()
    save_file({"table.weight": module.table.weight.data}, folder / "first.safetensors")
    assert (
        "no value for 18 of the model's parameters" in train(model, 1, "--weights", folder).succeeded().stderr
    )
    for flags in ("--save", folder / "first.safetensors"), ("--checkpoint", folder):
        assert "--weights and" in train(model, 1, "--weights", folder, *flags).refused(USAGE)
    listed = {"table.weight": "first.safetensors", "frozen.0.weight": "second.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    assert "second.safetensors" in train(model, 1, "--weights", folder).refused(FAILED)


def test_quantized_training_is_that_of_the_rounded_model_and_a_plan_keeps_the_flags(module, device, tmp_path):
    model, flags = make(tmp_path, module), ["--optimizer-state", "8bit", "--amp", "off"]
    for layer in module.frozen[1:]:
        layer.weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(layer.weight.data, quant_type="nf4"))
    expected = train(make(tmp_path, module, "rounded"), 3, *flags, device=device).succeeded().json["losses"]
    flags += ["--quantize", "nf4", "--unquantized", "frozen.0"]
    assert train(model, 3, *flags, device=device).succeeded().json["losses"] == expected

    planned = tmp_path / "planned.pt"
    mem_opt(
        "optimize", *model.arguments, "--budget", "1GiB", "--device", device, *flags, "-o", planned
    ).succeeded()
    run = mem_opt("train", planned, "--inputs", model.inputs, "--steps", 3, "--json").succeeded()
    assert run.json["losses"] == expected and "planning again" not in run.stderr
    assert "nf4" in train(model, 1, "--quantize", "nf5").refused(USAGE)


def test_state_on_the_disk_gives_the_same_bits_after_a_kill(device, tmp_path):
    torch.manual_seed(0)
    model, options = make(tmp_path, Net(depth=24)), {"device": device, "budget": "12MiB"}
    flags = ["--exact", "--amp", "off", "--lr", "1e-5"]
    message = train(model, 1, *flags, "--host-budget", "1MiB", **options).refused(FAILED)
    assert "--offload-dir" in message
    enough = int(re.search(r"more than (\d+)MiB", message)[1])
    on_disk = [*flags, "--host-budget", f"{enough - 4}MiB", "--offload-dir", tmp_path / "offload"]
    saving = ["--checkpoint", tmp_path / "run", "--checkpoint-every", 1]
    with training(command(model, FOREVER, *on_disk, *saving, **options)) as process:
        while not (tmp_path / "run/checkpoint.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not list((tmp_path / "offload").iterdir())
    steps = manifest(tmp_path / "run")["step"] + 2
    resumed = train(model, steps, "--resume", tmp_path / "run", *saving, **options).succeeded()
    assert resumed.json["to_disk_bytes"] > 0 and resumed.json["host_bytes"] <= (enough - 4) * 2**20
    train(model, steps, *flags, "--checkpoint", tmp_path / "in_memory", **options).succeeded()
    require_same(tmp_path / "run", tmp_path / "in_memory")
