import pytest
import torch
from twins import AMPLE, batches, mean_square, mlp, optimize, train

import memopt

PASSES = "forward", "backward"


def test_the_tracker_sorts_an_eager_step_into_categories(device):
    module, (x,) = mlp(width=128).to(device), batches(width=128)[0]
    x, optimizer = x.to(device), torch.optim.SGD(module.parameters(), momentum=0.9)
    weights = sum(parameter.nbytes for parameter in module.parameters())
    with memopt.MemoryTracker(module, optimizer, x) as tracker:
        mean_square(module(x)).backward()
        optimizer.step()
    held = tracker.current()[str(x.device)].categories
    assert held["parameters"] == held["gradients"] == held["optimizer_state"] == weights
    assert held["inputs"] == x.nbytes
    assert tracker.peak()[str(x.device)].total_bytes >= 3 * weights
    assert {("2.0", "forward"), ("0.1", "backward"), ("", "update")} <= tracker.module_peaks().keys()
    assert not module._forward_hooks


def test_the_tracker_counts_an_optimized_modules_arena(device):
    model = optimize(mlp(), batches()[0], device)
    with memopt.MemoryTracker(model) as tracker:
        with pytest.raises(memopt.Error, match="another memory tracker"), memopt.MemoryTracker():
            pass
        train(model, batches(), device)
    assert tracker.peak()[str(model.device)].total_bytes >= model.report().arena_bytes


def test_a_plan_gives_the_trackers_breakdown_without_running(device):
    module, (x,) = mlp(width=128).to(device), batches(rows=256, width=128)[0]
    model = optimize(module, (x,), device, exact=True)
    with memopt.MemoryTracker(module) as tracker:
        mean_square(module(x.to(device))).backward()

    peaks = {place: snapshots[str(model.device)] for place, snapshots in model.planned_peaks().items()}
    layers = {(f"{block}.{layer}", phase) for block in "012" for layer in "01" for phase in PASSES}
    assert layers <= peaks.keys() & tracker.module_peaks().keys()
    assert "update" in {phase for _, phase in peaks}
    assert all(sum(peak.categories.values()) == peak.total_bytes for peak in peaks.values())
    assert max(peak.total_bytes for peak in peaks.values()) == model.report().live_peak_bytes
    # Each block keeps one result for backward.
    first, second = (peaks[f"{block}.1", "forward"].categories["activations"] for block in "01")
    assert second - first == x.nbytes


def test_the_tracer_shows_what_a_batch_costs(device):
    module = mlp(width=128)
    with memopt.MemoryTracer(module, budget=AMPLE, device=device, amp="off", select=mean_square) as tracer:
        small, large = (tracer(*batches(rows=rows, width=128)[0]) for rows in (64, 256))
    assert small.peak.categories["parameters"] == sum(value.nbytes for value in module.parameters())
    assert large.peak.categories["inputs"] - small.peak.categories["inputs"] == 192 * 128 * 4
    assert large.peak.categories["activations"] > 3 * small.peak.categories["activations"]
    assert {name for name, _ in module.named_parameters()} == set(small.parameter_order)
    assert ("aten.tanh_backward", "1.1", "backward") in [op[:3] for op in small.operators]


def test_the_tracker_tells_what_goes_to_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        module = mlp()
        with memopt.MemoryTracker(module) as tracker:
            bucket = torch.ones(1000)
            torch.distributed.all_reduce(bucket)
            torch.distributed.broadcast(module[0][0].weight.detach(), 0)
    finally:
        torch.distributed.destroy_process_group()
    assert tracker.current()["cpu"].categories["collective_buffers"] == bucket.nbytes
