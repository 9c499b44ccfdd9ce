"""A long run survives: resuming, signals, kills and full disks."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from catalog import Model, case
from safetensors import safe_open
from safetensors.torch import load_file
from tool import AMPLE, FAILED, MEM_OPT, USAGE, mem_opt
from torch import nn

KILLS = int(os.environ.get("MEMOPT_KILLS", "3"))
FOREVER = 10**6


class Varied(nn.Module):
    """Has every kind of state, in layouts that are not a checkpoint's."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.frozen = nn.Linear(16, 256).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(256, 256) for _ in range(3))
        self.second.weight = self.first.weight
        self.transposed = nn.Parameter(torch.randn(8, 256).t() / 16)
        self.gain = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.table = nn.Parameter(torch.randn(8, 4))
        self.column = nn.Buffer(self.table.detach()[:, 1])

    def forward(self, x, y):
        x = self.frozen(self.norm(self.conv(x)).flatten(1))
        x = self.second(F.dropout(self.first(x).tanh(), 0.2, self.training))
        return F.mse_loss(
            (x @ self.transposed).float() * self.gain.float() + self.table.mean(1), y + self.column
        )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    made = Model("varied", folder / "model.pt", folder / "batches.pt", eager_bytes=0, traced=False)
    torch.manual_seed(0)
    torch.jit.script(Varied()).save(str(made.path))
    torch.save([(torch.randn(8, 3, 4, 4), torch.randn(8, 8)) for _ in range(5)], made.inputs)
    return made


def command(model, steps, *flags, device="cpu", budget=AMPLE):
    where = ["--device", device, "--budget", budget]
    return ["train", *model.arguments, *where, "--steps", steps, "--seed", 1, "--json", *flags]


def train(*arguments, under=(), **options):
    return mem_opt(*command(*arguments, **options), under=under)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    """Holds the checkpoint and the module of three steps in bf16."""
    base = tmp_path_factory.mktemp("finished")
    train(model, 3, "--amp", "bf16", "--checkpoint", base / "run", "--save", base / "trained.pt").succeeded()
    return base


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished / "run", tmp_path / "my run é")


def manifest(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def path_of(folder, part):
    return folder / manifest(folder)[part]["file"]


def require_same(ours, theirs, parts=("model", "training")):
    for part in parts:
        torch.testing.assert_close(
            load_file(path_of(ours, part)), load_file(path_of(theirs, part)), rtol=0, atol=0
        )
    for key in ("step", "batch", "loss_scale"):
        assert manifest(ours).get(key) == manifest(theirs).get(key)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def training(arguments):
    """Yields the process once it has made a step."""
    words = [str(word) for word in (MEM_OPT, *arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while not (line := process.stderr.readline()).startswith("step"):
                assert line, "".join(said)
                said.append(line)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "flags",
    [
        "--amp off --optimizer sgd --momentum 0.9",
        "--amp bf16 --accumulate 2 --warmup 5 --no-decay 1d",
        "--amp fp16 --loss-scale 4194304 --clip 1",
    ],
)
def test_resumed_run_equals_an_uninterrupted_one(model, device, flags, tmp_path):
    def run(steps, *more, budget=AMPLE):
        return train(model, steps, *flags.split(), *more, device=device, budget=budget).succeeded().json

    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = run(8, "--checkpoint", whole)
    first = run(3, "--checkpoint", parts)
    # The host and a GPU round an update differently, and the budget decides which of them makes it.
    budget = first["min_budget_bytes"] if device == "cpu" else AMPLE
    rest = run(8, "--checkpoint", parts, "--resume", parts, budget=budget)

    assert first["losses"] + rest["losses"] == expected["losses"]
    assert (rest["resumed_steps"], rest["finished_steps"], rest["interrupted"]) == (3, 8, False)
    assert ("fp16" in flags) == (0 < expected["skipped_steps"] < 8)
    require_same(parts, whole)


@pytest.mark.parametrize("name", ["int_attribute", "data_branch"])
def test_resuming_keeps_attributes_and_paged_state(name, device, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = train(case(name), 4, "--checkpoint", whole, device=device).succeeded().json
    train(case(name), 1, "--checkpoint", parts, device=device).succeeded()
    rest = train(case(name), 4, "--checkpoint", parts, "--resume", parts, device=device).succeeded().json

    assert rest["losses"] == expected["losses"][1:]
    require_same(parts, whole)


def test_python_loads_the_weights_and_the_optimizer_state(finished):
    folder, module = finished / "run", Varied()
    module.load_state_dict(load_file(path_of(folder, "model")))
    state = load_file(path_of(folder, "training"))

    trained = torch.jit.load(finished / "trained.pt").state_dict()
    torch.testing.assert_close(module.state_dict(), trained, rtol=0, atol=0)
    with safe_open(path_of(folder, "model"), "pt") as file:
        assert json.loads(file.metadata()["tied"]) == [["first.weight", "second.weight"]]
    assert (state["conv.weight.step"], state["unused.weight.step"]) == (3, 0)
    assert state["transposed.exp_avg_sq"].shape == (256, 8)
    assert "frozen.weight.exp_avg" not in state


def test_another_precision_or_device_takes_the_state_exactly(model, device, folder, tmp_path):
    copy = tmp_path / "copy"
    run = train(
        model, 3, "--amp", "fp16", "--resume", folder, "--checkpoint", copy, device=device
    ).succeeded()

    assert run.json["losses"] == []
    assert ("another kind of device" in run.stderr) == (device == "cuda")
    for part in ("model", "training"):
        after = load_file(path_of(copy, part))
        for name, value in load_file(path_of(folder, part)).items():
            assert torch.equal(after[name], value), name


def test_frozen_weights_come_from_the_checkpoint(model, finished, tmp_path):
    other = Model("other", tmp_path / "other.pt", model.inputs, eager_bytes=0)
    torch.manual_seed(9)
    torch.jit.script(Varied()).save(str(other.path))

    train(other, 3, "--amp", "bf16", "--resume", finished / "run", "--save", other.path).succeeded()

    trained = torch.jit.load(finished / "trained.pt").state_dict()
    torch.testing.assert_close(other.load().state_dict(), trained, rtol=0, atol=0)


def test_checkpoint_that_does_not_fit_is_refused(model, folder):
    assert "another model" in train(case("dropout"), 5, "--resume", folder).refused(FAILED)
    assert "not of sgd" in train(model, 5, "--resume", folder, "--optimizer", "sgd").refused(FAILED)

    damaged = bytearray(path_of(folder, "training").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path_of(folder, "training").write_bytes(damaged)
    assert "checksum" in train(model, 5, "--resume", folder).refused(FAILED)


def test_mistaken_flags_lose_nothing(model, folder, tmp_path):
    before = contents(folder)
    assert "--resume" in train(model, 5, "--checkpoint", folder).refused(FAILED)
    assert "no checkpoint" in train(model, 5, "--resume", tmp_path / "typo").refused(FAILED)
    assert "--checkpoint DIR" in train(model, 5, "--checkpoint-every", 1).refused(USAGE)
    assert contents(folder) == before


def test_full_disk_keeps_the_last_checkpoint(model, folder):
    before = contents(folder)
    room = ["prlimit", f"--fsize={path_of(folder, 'training').stat().st_size - 1000}"]

    run = train(model, 6, "--checkpoint", folder, "--checkpoint-every", 1, "--resume", folder, under=room)

    assert "free some space" in run.refused(FAILED)
    assert contents(folder) == before


def test_signal_saves_and_the_schedule_goes_on(model, device, tmp_path):
    folder, saved = tmp_path / "run", tmp_path / "trained.pt"
    flags = ["--checkpoint", folder, "--resume", folder, "--schedule", "linear", "--save", saved]
    done = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        with training(command(model, FOREVER, *flags, device=device)) as process:
            process.send_signal(number)
            out, err = process.communicate(timeout=60)
        result = json.loads(out)

        assert (process.returncode, result["interrupted"]) == (0, True)
        assert f"--resume {folder}" in err
        assert result["learning_rates"][0] == pytest.approx(1e-3 * (1 - done / FOREVER), rel=1e-12)
        done += len(result["losses"])
        assert manifest(folder)["step"] == done
        assert torch.jit.load(saved).norm.num_batches_tracked == done


def test_a_report_that_cannot_be_written_loses_no_training(model, tmp_path):
    folder, saved, pages = tmp_path / "run", tmp_path / "trained.pt", tmp_path / "pages"
    pages.mkdir()
    flags = ["--checkpoint", folder, "--save", saved, "--report", pages / "plan.html"]
    with training(command(model, FOREVER, *flags)) as process:
        pages.rmdir()
        process.terminate()
        err = process.communicate(timeout=60)[1]

    assert process.returncode == FAILED
    assert "plan.html" in err
    assert torch.jit.load(saved).norm.num_batches_tracked == manifest(folder)["step"] > 0


def test_signal_with_nowhere_to_save_is_a_failure(model):
    with training(command(model, FOREVER)) as process:
        process.terminate()
        out, err = process.communicate(timeout=60)

    assert (process.returncode, json.loads(out)["interrupted"]) == (FAILED, True)
    assert "nothing was saved" in err


def test_second_process_is_refused_and_a_second_signal_ends_at_once(model, tmp_path):
    with training(command(model, FOREVER, "--checkpoint", tmp_path)) as process:
        process.send_signal(signal.SIGSTOP)  # So that both signals arrive within one step.
        assert "another process" in train(model, 1, "--checkpoint", tmp_path).refused(FAILED)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
            process.send_signal(number)
        assert -process.wait(timeout=60) in (signal.SIGINT, signal.SIGTERM)


def test_run_that_is_killed_at_random_equals_an_uninterrupted_one(model, tmp_path):
    killed, whole, moments = tmp_path / "killed", tmp_path / "whole", random.Random(0)
    flags = ["--checkpoint", killed, "--checkpoint-every", 1, "--resume", killed]
    done = 0
    for _ in range(KILLS):
        with training(command(model, FOREVER, *flags)):
            time.sleep(moments.uniform(0, 0.1))
        if done or (killed / "checkpoint.json").exists():
            assert manifest(killed)["step"] >= done
            done = manifest(killed)["step"]

    train(model, done + 2, *flags).succeeded()
    train(model, done + 2, "--checkpoint", whole).succeeded()

    require_same(killed, whole)
    assert len(contents(killed)) == len(contents(whole))
