"""Parameter groups, schedules, and the optimizer's settings in a planned module."""

import pytest
import torch
from catalog import case
from tool import AMPLE, FAILED, USAGE, mem_opt, on_cpu, squeezed

STEPS, WARMUP, RATE, DECAY = 6, 2, 0.01, 3.0


def torch_training(model, device, schedule):
    from transformers.optimization import get_scheduler  # Takes seconds.

    module, batches = model.load(device), model.batches(device)
    groups = [
        {
            "params": [parameter],
            "weight_decay": 0 if parameter.dim() < 2 or name == "body.2.weight" else DECAY,
            "lr": RATE / 4 if name.startswith("body.4.") else RATE,
        }
        for name, parameter in module.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-3)
    scheduler = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, WARMUP, STEPS)
    rates = []
    for step in range(STEPS):
        rates.append(scheduler.get_last_lr()[0])
        module(*batches[step % len(batches)]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return rates, module.cpu().state_dict()


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_groups_and_schedules_match_torch(schedule, device, tmp_path):
    model, saved = case("unused_parameters"), tmp_path / "trained.pt"
    flags = (
        f"--device {device} --amp off --steps {STEPS} --lr {RATE} --weight-decay {DECAY} --betas 0.8,0.9"
        f" --eps 1e-3 --warmup {WARMUP} --schedule {schedule}"
        " --no-decay 1d --no-decay 2.w* --lr-factor 4=0.25"
    )
    run = squeezed("train", model, *flags.split(), "--save", saved)

    rates, state = torch_training(model, device, schedule)
    assert run.json["learning_rates"] == pytest.approx(rates, rel=1e-12)
    torch.testing.assert_close(torch.jit.load(saved).state_dict(), state, rtol=1e-4, atol=1e-6)


def test_wrong_patterns_and_betas_are_refused():
    def train(*flags):
        return on_cpu("train", case("unused_parameters"), AMPLE, "--steps", 1, *flags)

    assert "no parameter matches 'bia'" in train("--no-decay", "bia").refused(FAILED)
    assert "head=10" in train("--lr-factor", "head").refused(USAGE)
    assert "0.9,0.95" in train("--betas", "0.9,1").refused(USAGE)


def test_planned_module_keeps_its_optimizer_and_its_purpose(tmp_path):
    model, planned = case("unused_parameters"), tmp_path / "planned.pt"
    flags = ["--optimizer", "sgd", "--lr", 0.5, "--momentum", 0.9, "--weight-decay", 0.1]
    on_cpu("optimize", model, AMPLE, *flags, "-o", planned).succeeded()

    stored = mem_opt("train", planned, "--inputs", model.inputs, "--steps", 5, "--json").succeeded().json
    direct = on_cpu("train", model, AMPLE, *flags, "--steps", 5).succeeded().json

    assert stored["used_stored_plan"]
    assert stored["losses"] == direct["losses"]
    assert "planned for training" in mem_opt("run", planned, "--inputs", model.inputs).succeeded().stderr
