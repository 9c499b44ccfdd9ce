"""Paged mode runs what cannot be planned, with eager's results and within the budget."""

import json

import make_cases
import pytest
import torch
from catalog import CORE, Model, case
from comparison import trains_as_eager
from eager import Settings
from test_cases import PAGED, require_check_passes
from tool import AMPLE, FAILED, TOO_SMALL, on_cpu, require_offloading
from torch import nn

PAGE = ("--mode", "paged")


@pytest.mark.parametrize("name", [*CORE, "attention", "inplace_views", "int_attribute", "spectral_norm"])
def test_a_plannable_case_also_trains_when_paged(name):
    require_check_passes(name, "--mode paged")


@pytest.mark.parametrize("name", PAGED)
def test_the_operator_that_prevents_a_plan_is_named(name, device):
    ours = trains_as_eager(case(name), Settings(device))
    assert ours.run.json["mode"] == "paged"
    assert PAGED[name] in ours.run.json["paged_because"]
    assert PAGED[name] in ours.run.stderr
    require_offloading(ours.run)


def test_experts_train_in_a_third_of_their_memory(device):
    model = case("moe_routing")
    result = trains_as_eager(model, Settings(device, steps=12)).run.json
    assert result["peak_bytes"] <= model.eager_bytes // 3


@pytest.mark.parametrize(
    "changes",
    [
        {"clip": 0.1},
        {"accumulate": 3, "clip": 0.1},
        {"amp": "bf16"},
        {"amp": "fp16", "loss_scale": 2.0**22, "steps": 10},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["moe_routing", "data_branch"])
def test_parameters_without_a_gradient_stay_untouched(name, changes, device):
    if name == "moe_routing" and "amp" in changes:
        name = "dropout"  # Eager's own index_add_ refuses the mixed types that autocast gives it.
    trains_as_eager(case(name), Settings(device, **changes), *PAGE)


def test_cheap_results_are_computed_again_instead_of_copied(device):
    model, settings = case("gpt2"), Settings(device)
    auto = trains_as_eager(model, settings, *PAGE, budget=model.eager_bytes // 8).run.json
    never = trains_as_eager(
        model, settings, *PAGE, "--recompute", "never", budget=auto["budget_bytes"]
    ).run.json
    assert auto["recomputed_bytes"] > 0
    assert never["recomputed_bytes"] == 0
    assert auto["offloaded_bytes"] < never["offloaded_bytes"]


def machine_with_link(folder, bytes_per_second):
    links = [f"to_{end}{load}" for end in ("device", "host") for load in ("", "_duplex", "_busy")]
    rates = dict.fromkeys(links, bytes_per_second)
    rates |= dict.fromkeys(["host_update", "host_update_busy", "device_update"], 1e11)
    latencies = {"copy_latency_seconds": 1e-6, "kernel_latency_seconds": 1e-6}
    file = folder / f"{bytes_per_second}.json"
    file.write_text(json.dumps({"version": 1, "name": "test", "bytes_per_second": rates} | latencies))
    return "--machine", file


class Widening(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32)) for _ in range(12))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def widening(folder):
    torch.manual_seed(1)
    module, batches = torch.jit.script(Widening()), [(torch.randn(512, 32),) for _ in range(make_cases.STEPS)]
    eager_bytes = make_cases.eager_bytes(module, batches[0])
    model = Model("widening", folder / "model.pt", folder / "batches.pt", eager_bytes, traced=False)
    module.save(str(model.path))
    torch.save(batches, model.inputs)
    return model


@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_products_are_computed_again_only_if_that_beats_the_link(amp, device, tmp_path):
    model, settings = widening(tmp_path), Settings(device, amp=amp)

    def offloaded(*flags):
        run = trains_as_eager(model, settings, *PAGE, *flags, budget=model.eager_bytes // 3).run
        return run.json["offloaded_bytes"]

    slow, fast = (machine_with_link(tmp_path, rate) for rate in (1e3, 1e15))
    assert offloaded(*slow) == offloaded(*fast, "--recompute", "always") < offloaded(*fast)


def test_a_paged_model_that_fits_keeps_its_state_on_the_device(device):
    result = trains_as_eager(case("item_scalar"), Settings(device), budget=AMPLE).run.json
    assert result["state_on_host_bytes"] == 0
    assert result["to_device_bytes"] + result["to_host_bytes"] < result["parameter_bytes"] // 4


def test_the_smallest_paged_budget_works_and_less_does_not():
    model = case("item_scalar")
    run = on_cpu("train", model, 1000, "--steps", 1)
    run.refused(TOO_SMALL)
    smallest = run.json["min_budget_bytes"]
    on_cpu("train", model, smallest - 1, "--steps", 1).refused(TOO_SMALL)
    trains_as_eager(model, Settings("cpu"), budget=smallest)


@pytest.mark.parametrize("name", PAGED)
def test_planned_mode_refuses_rather_than_replay_wrongly(name, tmp_path):
    saved = tmp_path / "trained.pt"
    run = on_cpu("train", case(name), AMPLE, "--mode", "planned", "--steps", 4, "--save", saved)
    assert PAGED[name] in run.refused(FAILED)
    assert not saved.exists()
