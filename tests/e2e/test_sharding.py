"""Several ranks over Gloo on loopback, and one over NCCL, train as one process does on the whole batch."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ddp
import pytest
import torch
import traits
from catalog import case
from comparison import (
    COARSE,
    differences,
    reference,
    require_same,
    series_differences,
    train,
    trains_as_eager,
)
from eager import Settings
from test_traits import SETTINGS, export, require_same_as_eager
from tool import AMPLE, FAILED, MEM_OPT, TOO_SMALL, USAGE, Run, mem_opt, on_cpu

CPU = Settings("cpu")
NCCL_TYPES = {0: torch.int8, 1: torch.uint8, 7: torch.float32, 8: torch.float64, 9: torch.bfloat16}
MODELS = [
    "hanging_param",
    "repeated_computed_layers",
    "unused_parameters",
    "odd_shape_parameters",
    "gpt2_plain",
]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def planned(model, count, *flags, budget=AMPLE):
    return on_cpu("optimize", model, budget, "--world-size", count, *flags)


def tight(model, count):
    plan = planned(model, count).succeeded().json
    return plan["min_budget_bytes"] + (plan["resident_bytes"] - plan["min_budget_bytes"]) // 4


def with_batches(model, folder, change):
    changed = replace(model, inputs=folder / "batches.pt")
    torch.save([change(index, batch) for index, batch in enumerate(model.batches("cpu"))], changed.inputs)
    return changed


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("name", MODELS)
def test_ranks_train_as_one_process_does(name, count):
    model = case(name)
    ours = trains_as_eager(model, replace(CPU, clip=0.5), "--world-size", count, budget=tight(model, count))
    assert ours.run.json["world_size"] == count


@pytest.mark.parametrize("count", [2, 3, 4])
def test_batch_norm_trains_as_under_distributed_data_parallel(count):
    # Adam would turn the noise of a different order of sums into whole steps.
    model, settings = case("resnet18"), replace(CPU, optimizer="sgd", lr=1e-4, steps=2)
    ours = train(model, settings, "--world-size", count)
    found = differences(ours, ddp.train(model, settings, count), model.load().state_dict(), COARSE)
    ours.run.require(not found, "\n".join(found))


def test_uneven_rows_and_ranks_without_any_count_for_what_they_have(tmp_path):
    rows = [5, 1, 2, 16]
    model = with_batches(case("hanging_param"), tmp_path, lambda i, batch: [t[: rows[i]] for t in batch])
    trains_as_eager(model, replace(CPU, accumulate=2, steps=3), "--world-size", 3, budget=tight(model, 3))


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        (replace(CPU, amp="bf16"), ["--recompute", "always", "--shard-param-frac", 1]),
        (replace(CPU, amp="bf16", accumulate=2), ["--reduce", "amp", "--solver", "sync"]),
        (replace(CPU, amp="fp16", loss_scale=2.0**21, steps=6), []),
    ],
)
def test_mixed_precision(settings, flags):
    model = case("gpt2_plain")
    ours = trains_as_eager(model, settings, "--world-size", 2, *flags, budget=tight(model, 2))
    assert (ours.skipped > 0) == (settings.amp == "fp16")


@pytest.mark.parametrize("name", ["frozen_parameters", "mixed_dtypes", "spectral_norm"])
def test_other_kinds_of_state(name):
    trains_as_eager(case(name), CPU, "--world-size", 2, budget=tight(case(name), 2))


class CountsSteps(traits.Base):
    def __init__(self):
        super().__init__(count=torch.tensor(0))

    def forward(self, x, y, ids):
        self.count.add_(1)
        return self.loss(x * self.count, y)


class DecaysWeight(traits.Base):
    def forward(self, x, y, ids):
        self.body[0].weight.detach().mul_(0.8)
        return self.loss(x, y)


def with_a_batch_of_one_row(trait, folder):
    torch.manual_seed(1)
    rows = [8, 1, 8, 8]
    return with_batches(export(trait(), folder), folder, lambda i, batch: [t[: rows[i]] for t in batch])


@pytest.mark.parametrize("trait", [CountsSteps, DecaysWeight, traits.OverlappingWeights, traits.EmptyTensors])
def test_a_rank_that_sat_out_a_batch_has_the_others_state(trait, tmp_path):
    require_same_as_eager(with_a_batch_of_one_row(trait, tmp_path), SETTINGS, "planned", "--world-size", 2)


@pytest.mark.parametrize("placement", ["--offload-optim-frac 0.3", "--offload-param-frac 0"])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_a_written_weight_is_updated_once_whatever_each_rank_defers(placement, recompute, tmp_path):
    flags = ("--world-size", 2, "--recompute", recompute, *placement.split())
    require_same_as_eager(
        with_a_batch_of_one_row(DecaysWeight, tmp_path), SETTINGS, "planned", *flags, tolerance=1e-5
    )


def state_bytes(plan):
    return sum(plan[f"state_{place}_bytes"] for place in ("resident", "streamed", "on_host"))


def test_state_shrinks_with_the_ranks():
    plans = {n: planned(case("resnet18"), n).succeeded().json for n in (1, 2, 3, 4)}
    for count, plan in plans.items():
        assert state_bytes(plan) == pytest.approx(state_bytes(plans[1]) / count, rel=0.01)
        assert plan["categories"]["parameters"] == pytest.approx(plan["parameter_bytes"] / count, rel=0.01)


def test_the_solver_reshards_only_when_memory_is_short(tmp_path):
    model, machine = case("gpt2_plain"), tmp_path / "machine.json"
    mem_opt("machine", "--device", "cpu", "-o", machine).succeeded()
    # On a busy host the measured kernels hide any copy, and a chunk may as well go to the host and back.
    rates = json.loads(machine.read_text())
    rates["bytes_per_second"] |= {link: 1e5 for link in rates["bytes_per_second"] if link.startswith("to_")}
    machine.write_text(json.dumps(rates))
    ample, short = (
        planned(model, 4, "--machine", machine, budget=size).succeeded().json
        for size in (AMPLE, tight(model, 4))
    )
    assert ample["gathered_bytes"] == pytest.approx(ample["parameter_bytes"], rel=0.01)
    assert short["gathered_bytes"] > 1.2 * ample["gathered_bytes"]


def test_static_fractions_are_obeyed():
    model = case("resnet18")
    flags = ["--shard-param-frac", 0.5, "--offload-optim-frac", 0.75, "--offload-param-frac", 0]
    plan = planned(model, 2, *flags).succeeded().json
    assert plan["gathered_bytes"] / plan["parameter_bytes"] == pytest.approx(1.5, abs=0.1)
    assert plan["state_resident_bytes"] / state_bytes(plan) == pytest.approx(0.25, abs=0.05)
    assert plan["categories"]["parameters"] == pytest.approx(plan["parameter_bytes"] / 2, rel=0.01)
    planned(model, 2, "--offload-optim-frac", 0, budget=plan["min_budget_bytes"]).refused(TOO_SMALL)
    planned(model, 2, "--offload-optim-frac", 2).refused(USAGE)


def test_a_budget_too_small_for_the_fractions_is_refused_with_one_that_works():
    model, flags = case("gpt2_plain"), ["--offload-param-frac", 0, "--offload-optim-frac", 0]
    free = on_cpu("optimize", model, AMPLE).succeeded().json
    run = on_cpu("optimize", model, free["min_budget_bytes"], *flags)
    assert "--offload-optim-frac" in run.refused(TOO_SMALL)
    assert run.json["min_budget_bytes"] < free["resident_bytes"]
    on_cpu("optimize", model, run.json["min_budget_bytes"], *flags).succeeded()


def test_a_checkpoint_resumes_at_other_world_sizes(tmp_path):
    model, settings = case("odd_shape_parameters"), replace(CPU, amp="bf16", steps=6)
    folders = ["--checkpoint", tmp_path / "run", "--resume", tmp_path / "run"]
    losses = []
    for steps, ranks in [(2, ["--world-size", 3]), (4, []), (6, ["--world-size", 2])]:
        ours = train(model, replace(settings, steps=steps), *folders, *ranks, budget=AMPLE)
        losses += ours.losses
    theirs = reference(model, settings)
    require_same(replace(ours, losses=losses, grad_norms=theirs.grad_norms), theirs, model, settings)


def test_each_rank_resumes_its_own_random_numbers(tmp_path):
    model, ranks = case("dropout"), ["--world-size", 2]
    whole = train(model, CPU, *ranks, budget=AMPLE)
    train(model, replace(CPU, steps=2), *ranks, "--checkpoint", tmp_path, budget=AMPLE)
    assert train(model, CPU, *ranks, "--resume", tmp_path, budget=AMPLE).losses == whole.losses[2:]


def test_torchrun_starts_the_ranks():
    model = case("hanging_param")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run = mem_opt("train", *model.arguments, "--budget", AMPLE, "--json", *CPU.flags(), under=torchrun)
    assert run.succeeded().json["world_size"] == 2
    assert not series_differences("loss", run.json["losses"], reference(model, CPU).losses, 2e-5)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(model, *flags, **environment):
    words = ["train", *model.arguments, "--device", "cpu", "--budget", AMPLE, "--steps", 10**8, *flags]
    return subprocess.Popen(
        [str(word) for word in (MEM_OPT, *words)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stderr=subprocess.PIPE,
        text=True,
    )


def start_by_hand(models, *flags, count=None):
    shared = {"WORLD_SIZE": count or len(models), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(model, *flags, RANK=rank, **shared) for rank, model in enumerate(models)]


def await_first_step(process):
    assert any(line.startswith("step") for line in process.stderr)


def ended(process):
    try:
        stderr = process.communicate(timeout=90)[1]
    finally:
        process.kill()
    return Run(process.args, process.returncode, "", stderr)


def ranks_of(launcher):
    return [
        int(pid) for pid in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    ]


def require_gone(pids):
    def lives(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 20
    while any(map(lives, pids)):
        assert time.monotonic() < deadline, "a rank outlives its launcher"
        time.sleep(0.05)


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_death_leaves_no_process_behind(victim, tmp_path):
    launcher = start(case("hanging_param"), "--world-size", 3, TMPDIR=tmp_path)
    await_first_step(launcher)
    pids = ranks_of(launcher)
    os.kill(pids[2] if victim == "rank" else launcher.pid, signal.SIGKILL)
    run = ended(launcher)
    require_gone(pids)
    assert victim == "launcher" or "rank 2" in run.refused(FAILED)


def test_a_signal_stops_all_ranks_at_one_step_and_saves(tmp_path):
    launcher = start(case("hanging_param"), "--world-size", 2, "--checkpoint", tmp_path)
    await_first_step(launcher)
    launcher.terminate()
    assert "--resume" in ended(launcher).succeeded().stderr
    on_cpu("train", case("hanging_param"), AMPLE, "--steps", 1, "--resume", tmp_path).succeeded()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_every_rank_names_the_one_that_is_lost(how):
    processes = start_by_hand([case("hanging_param")] * 3, "--timeout", 15)
    try:
        await_first_step(processes[0])
        processes[1].send_signal(how)
        for survivor in processes[::2]:
            assert "rank 1 " in ended(survivor).refused(FAILED)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_rank_that_never_joins_is_named():
    (alone,) = start_by_hand([case("hanging_param")], "--timeout", 1, count=2)
    assert "rank 1 did not join" in ended(alone).refused(FAILED)


@pytest.mark.parametrize("difference", ["model", "weights", "shapes"])
def test_ranks_that_disagree_all_say_so(difference, tmp_path):
    model = case("gpt2_plain")
    if difference == "model":
        other = case("hanging_param")
    elif difference == "shapes":
        other = with_batches(model, tmp_path, lambda _, batch: [tensor[:, :8] for tensor in batch])
    else:
        other, module = replace(model, path=tmp_path / "other.pt"), model.load()
        list(module.parameters())[-1].data += 1
        module.save(other.path)
    for process in start_by_hand([model, other]):
        assert "rank 1 " in ended(process).refused(FAILED)


def test_ranks_with_different_schedules_say_so():
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    model = case("hanging_param")
    for process in [start(model, "--warmup", 1 + rank, RANK=rank, **shared) for rank in range(2)]:
        assert "learning rate" in ended(process).refused(FAILED)


def test_a_bad_row_ends_all_ranks_and_names_its_own(tmp_path):
    def spoil(index, batch):
        batch[0][-1, 0] += 10**6 * (index == 2)
        return batch

    model = with_batches(case("gpt2_plain"), tmp_path, spoil)
    assert "on rank 1" in on_cpu("train", model, AMPLE, "--steps", 4, "--world-size", 2).refused(FAILED)


def test_a_failure_before_planning_is_not_hidden_by_the_broken_connection():
    model = case("hanging_param")
    flags = ["--steps", 1, "--checkpoint", model.path / "folder"]
    assert "folder" in on_cpu("train", model, AMPLE, *flags, "--world-size", 3).refused(FAILED)
    first, second = (ended(process) for process in start_by_hand([model] * 2, *flags))
    assert "folder" in first.refused(FAILED)
    assert "rank 0" in second.refused(FAILED)


def test_refusals_are_reported_once():
    flags = ["--steps", 1, "--world-size", 2]
    assert "cannot be sharded" in on_cpu("train", case("data_branch"), AMPLE, *flags).refused(FAILED)
    run = on_cpu("train", case("gpt2_plain"), 4096, *flags)
    assert run.refused(TOO_SMALL).count("error") == 1
    assert run.json["min_budget_bytes"] > 4096


@pytest.mark.gpu
@pytest.mark.parametrize("amp", ["off", "bf16"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "odd_shape_parameters"])
def test_one_rank_issues_its_collectives_to_nccl(name, amp, tmp_path, monkeypatch):
    log = tmp_path / "nccl.log"
    for variable, value in {"": "INFO", "_SUBSYS": "COLL", "_FILE": log}.items():
        monkeypatch.setenv(f"NCCL_DEBUG{variable}", str(value))
    settings = Settings("cuda", amp, clip=0.5)
    plan = trains_as_eager(case(name), settings, "--world-size", 1, "--shard-param-frac", 0.5).run.json

    issued = Counter()
    for kind, count, datatype in re.findall(r"(\w+): opCount .* count (\d+) datatype (\d+)", log.read_text()):
        dtype = NCCL_TYPES[int(datatype)]
        issued[kind, dtype] += int(count) * dtype.itemsize
    gathered = sum(size for (kind, _), size in issued.items() if kind == "AllGather")
    assert gathered == settings.steps * plan["gathered_bytes"] > 0, issued
    assert issued["AllReduce", torch.float32] == settings.steps * plan["reduced_bytes"] > 0, issued
    assert issued["AllReduce", torch.float64] == settings.steps * 8, issued  # the gradient norm
