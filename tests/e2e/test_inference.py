"""`mem-opt run` against eager PyTorch, on every device."""

import eager
import pytest
import torch
from catalog import case, classifier
from tool import squeezed


def run_with_streamed_weights(model, device, amp, *flags):
    weight_bytes = sum(p.nbytes for p in model.load().parameters()) // (1 if amp == "off" else 2)
    flags = ("--device", device, "--amp", amp, "--steps", 4, *flags)
    run = squeezed("run", model, *flags, budget=weight_bytes // 2)
    run.require(run.json["to_device_bytes"] >= weight_bytes // 4, "the weights do not stream")
    return run


@pytest.mark.parametrize(("amp", "tolerance"), [("off", 1e-5), ("bf16", 1e-3)])
def test_run_reports_eagers_losses(device, amp, tolerance):
    model = case("llama")
    run = run_with_streamed_weights(model, device, amp)
    expected = eager.infer(model.load(device), model.batches(device), device, amp)
    assert run.json["losses"] == pytest.approx([loss.item() for loss in expected], rel=tolerance)


def test_run_writes_eagers_outputs(device, tmp_path):
    model, outputs = classifier(tmp_path, labelled=False), tmp_path / "outputs.pt"
    run_with_streamed_weights(model, device, "off", "-o", outputs)
    expected = eager.infer(model.load(device), model.batches(device), device, "off")
    torch.testing.assert_close(torch.load(outputs), expected)
