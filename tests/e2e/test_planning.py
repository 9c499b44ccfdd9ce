"""Budgets, stored plans and what mem-opt says about them."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from catalog import case
from comparison import trains_as_eager
from eager import Settings
from tool import AMPLE, TOO_SMALL, mem_opt, on_cpu


def plan(model, *flags):
    return on_cpu("optimize", model, model.eager_bytes // 3, *flags).succeeded().json


def test_llama_needs_under_a_fifth_of_its_resident_memory():
    report = plan(case("llama"))
    assert 0 < report["min_budget_bytes"] < 0.2 * report["resident_bytes"]


@pytest.mark.parametrize("name", ["llama", "resnet_batchnorm"])
def test_refusal_names_an_operator_and_the_exact_smallest_budget(name):
    model = case(name)
    run = on_cpu("train", model, "4KiB", "--steps", 1)
    assert re.search(r"note: (aten|fused|memopt)\.\w+", run.refused(TOO_SMALL))
    minimum = run.json["min_budget_bytes"]

    trains_as_eager(model, Settings("cpu"), budget=minimum)

    run = on_cpu("train", model, minimum - 1, "--steps", 1)
    run.refused(TOO_SMALL)
    assert run.json["min_budget_bytes"] == minimum


def test_report_is_consistent():
    report = plan(case("gpt2"))
    assert report["mode"] == "planned"
    assert report["live_peak_bytes"] <= report["arena_bytes"] <= report["budget_bytes"]
    assert report["min_budget_bytes"] <= report["budget_bytes"] < report["resident_bytes"]
    assert sum(report["categories"].values()) == report["live_peak_bytes"]
    assert 0 < report["lower_bound_seconds"] <= report["predicted_step_seconds"]
    assert report["parameter_count"] == sum(p.numel() for p in case("gpt2").load().parameters())


def test_planned_module_is_reused_and_trains_the_same(tmp_path):
    model, planned = case("gpt2"), tmp_path / "planned.pt"
    plan(model, "-o", planned)

    fresh = trains_as_eager(model, Settings("cpu"))
    stored = trains_as_eager(replace(model, path=planned), Settings("cpu"))

    assert not fresh.run.json["used_stored_plan"]
    assert stored.run.json["used_stored_plan"]
    assert stored.losses == pytest.approx(fresh.losses, rel=1e-6)
    torch.testing.assert_close(
        torch.jit.load(planned).state_dict(), model.load().state_dict(), rtol=0, atol=0
    )


def test_emitted_ir_verifies_and_round_trips(tmp_path):
    path = tmp_path / "plan.mir"
    plan(case("llama"), "--emit-ir", path)
    text = path.read_text()
    assert "prefetch" in text
    printed = mem_opt(path, "--passes=verify").succeeded().stdout
    assert printed.splitlines() == text.splitlines()


def test_more_memory_never_predicts_a_slower_step():
    sweep = on_cpu("optimize", case("gpt2"), AMPLE, "--sweep").succeeded().json["sweep"]
    assert len(sweep) >= 5
    for less, more in pairwise(sweep):
        assert less["budget_bytes"] < more["budget_bytes"]
        assert less["predicted_step_seconds"] >= more["predicted_step_seconds"]
    assert sweep[0]["predicted_step_seconds"] > sweep[-1]["predicted_step_seconds"]


def test_timeline_shows_the_predicted_and_the_measured_step_without_changing_results(device, tmp_path):
    path = tmp_path / "timeline.json"
    trains_as_eager(case("dropout"), Settings(device), "--timeline", path)
    events = json.loads(path.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert all(span["name"] and span["dur"] >= 0 and "ts" in span for span in spans)
    assert len({span["pid"] for span in spans}) == 2
    assert len({(span["pid"], span["tid"]) for span in spans}) >= 6  # Compute and both copy directions.


def test_demo_learns_in_a_fraction_of_its_memory():
    report = mem_opt("demo", "--device", "cpu", "--json").succeeded().json
    assert 0 < report["peak_bytes"] <= report["budget_bytes"] <= report["resident_bytes"] / 2
    assert report["losses"][-1] < report["losses"][0]


def test_the_smallest_budget_covers_later_batches_that_are_larger():
    model = case("varying_length")
    smallest = on_cpu("train", model, 1024, "--steps", 4).json["min_budget_bytes"]
    assert len(on_cpu("train", model, smallest, "--steps", 4).succeeded().json["losses"]) == 4
