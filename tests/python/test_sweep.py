"""`memopt.sweep`, for models on the meta device and cards that are not here."""

import pytest
import torch
import transformers as hf
from torch import nn

import memopt

GIB = 2**30


def tokens(rows, length):
    ids = torch.zeros(rows, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def llama_with_adapters(layers):
    """With 32 layers it is Llama 8B."""
    peft = pytest.importorskip("peft")
    config = hf.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_hidden_layers=layers, num_key_value_heads=8
    )
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


class Products(nn.Module):
    def __init__(self, width=4096, layers=8):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(layers)))

    def forward(self, x):
        return self.layers(x).float().square().mean()


def rows_of(count, width=4096):
    return torch.empty(count, width, device="meta")


def test_lora_on_llama_8b_is_near_what_an_h200_measured(monkeypatch):
    monkeypatch.delenv("MEMOPT_STRESS")  # It would verify the long graph after each pass.
    found = memopt.sweep(llama_with_adapters(32), tokens(2, 2048), machine="h200", budget="8GiB", points=1)

    (row,) = found.rows
    assert row.predicted_step_seconds == pytest.approx(0.384, rel=0.3)
    assert row.host_bytes == pytest.approx(12.9 * GIB, rel=0.4)
    assert 8 * GIB < row.device_bytes < 9 * GIB
    assert found.parameter_count == pytest.approx(8.07e9, rel=0.01)


def test_a_card_without_bf16_runs_a_bf16_model_in_fp16():
    found = memopt.sweep(llama_with_adapters(1), tokens(1, 256), machine="Tesla T4", points=1)

    assert (found.machine, found.amp, found.fits) == ("t4", "fp16", True)


def test_rows_trade_gpu_memory_for_time_and_the_host():
    model = Products()
    found = memopt.sweep(model, rows_of(1024), machine="RTX 4090")

    small, large = found.rows[0], found.rows[-1]
    assert found.min_budget_bytes <= small.budget_bytes < found.resident_bytes <= large.budget_bytes
    assert small.predicted_step_seconds > large.predicted_step_seconds >= large.lower_bound_seconds * 0.999
    assert small.host_bytes > large.host_bytes
    assert "Fits on rtx-4090" in str(found)
    assert "estimates from the card's specifications" in str(found)
    assert all(each.is_meta for each in model.parameters())


def test_time_follows_the_cards_rate_for_the_type():
    def seconds(**options):
        found = memopt.sweep(Products(), rows_of(16384), points=1, **options)
        return found.rows[0].predicted_step_seconds

    narrow = seconds(machine="a100")

    assert seconds(machine="a100", amp="off") / narrow == pytest.approx(312 / 19.5, rel=0.2)
    assert seconds(machine="rtx-3090") / narrow == pytest.approx(312 / 71, rel=0.2)
    assert seconds(machine="a100", accumulate=4) / narrow == pytest.approx(4, rel=0.2)


def test_attention_with_dropout_keeps_no_scores():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.Parameter(torch.empty(1, 8, 32768, 64, device="meta"))

        def forward(self, x):
            heads = self.heads * x
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).sum()

    found = memopt.sweep(Attention(), torch.ones(1), machine="rtx-3060", points=1)

    assert found.resident_bytes < GIB  # The scores alone would take 16 GiB.


def test_predicted_shapes_are_those_of_the_real_kernels():
    """Autograd refuses a gradient of another shape, and the last layer an input of another width."""
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Conv2d(3, 8, 5, stride=2, padding=3, dilation=2),
            nn.BatchNorm2d(8),
            nn.ConvTranspose2d(8, 4, 3, stride=3, output_padding=1, groups=2),
            nn.GroupNorm(2, 4),
            nn.Flatten(),
            nn.LayerNorm(4 * 46 * 46),
            nn.Linear(4 * 46 * 46, 1),
        )

    assert memopt.sweep(model, torch.ones(2, 3, 32, 32), machine="h100", points=1).fits


def test_a_step_that_is_too_large_is_an_answer():
    found = memopt.sweep(Products(), rows_of(1024), machine="rtx-3060", budget="0.1%")

    assert not found.fits
    assert "cannot run within 12.3 MiB" in found.shortage
    assert "raise budget to at least" in found.shortage
    assert "larger GPU" not in found.shortage
    assert str(found).startswith("Does not fit on rtx-3060")


def test_a_budget_that_the_card_cannot_give_says_so():
    found = memopt.sweep(Products(width=2**17, layers=1), rows_of(16, 2**17), machine="rtx-3060")

    assert not found.fits
    assert "needs a larger GPU" in found.shortage
    assert "memopt." not in found.shortage


def test_a_small_host_reads_frozen_weights_from_the_disk():
    options = {"machine": "rtx-3060", "budget": "512MiB", "host_budget": "2.5GiB", "points": 1}
    (row,) = memopt.sweep(Products(layers=64), rows_of(16), infer=True, **options).rows

    assert row.from_disk_bytes > 0
    assert row.host_bytes <= 2.5 * GIB


def test_a_small_host_needs_a_folder_for_optimizer_state():
    options = {"machine": "rtx-3060", "budget": "512MiB", "host_budget": "2.75GiB", "points": 1}

    assert "raise host_budget" in memopt.sweep(Products(), rows_of(16), **options).shortage
    assert memopt.sweep(Products(), rows_of(16), offload_dir="/elsewhere", **options).rows[0].from_disk_bytes


def test_quantized_weights_take_less():
    def resident(**options):
        return memopt.sweep(Products(), rows_of(16), machine="t4", infer=True, **options).resident_bytes

    assert resident(quantize="nf4") < resident() / 2


def test_without_a_machine_kernels_are_timed_here(device):
    found = memopt.sweep(Products(64, 4), rows_of(32, 64), device=device)

    assert found.fits
    assert not found.is_estimate
    assert "estimates" not in str(found)


def test_a_model_that_would_be_paged_has_no_prediction():
    class Branching(Products):
        def forward(self, x):
            loss = super().forward(x)
            return loss if loss > 0 else -loss

    with pytest.raises(memopt.Error, match="paged mode, which has no prediction"):
        memopt.sweep(Branching(), rows_of(16), machine="h100")


def test_bad_arguments_say_what_to_do():
    with pytest.raises(memopt.Error, match="the cards are t4, rtx-3060"):
        memopt.sweep(Products(), rows_of(16), machine="rtx-9999")
    with pytest.raises(memopt.Error, match="1 or more"):
        memopt.sweep(Products(), rows_of(16), machine="h100", points=0)
    with pytest.raises(TypeError, match="needs example_inputs"):
        memopt.sweep(Products(), None, machine="h100")
    with pytest.raises(TypeError, match=r"no option 'machin'\nhint: choose from machine, "):
        memopt.sweep(Products(), rows_of(16), machin="h100")
