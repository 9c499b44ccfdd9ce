"""Steps whose activations, untiled, exceed the budget many times over."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from adapters import lora, trained
from process_memory import forget_peak, reading
from torch import nn
from twins import Body, assert_close, call, optimize, seed

import memopt

MIB = 2**20
SIZES = {"vocab_size": 2048, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = {"intermediate_size": 256, "num_key_value_heads": 1}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **WIDE)),
    "lora": lambda: lora(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **WIDE))),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **WIDE, sliding_window=16)),
    "dropout": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_inner=512, attn_pdrop=0)),
}


def padded(rows, length):
    tokens = torch.randint(2048, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, -5:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def gradients(model, batch, device):
    seed()
    model.zero_grad()
    loss = call(model, batch, device).loss
    loss.backward()
    return loss.item(), [each.grad.to("cpu", copy=True) for each in trained(model)]


def smallest_budget(module, batch, device, **options):
    with pytest.raises(memopt.BudgetError) as caught:
        optimize(module, batch, device, budget=1024, **options)
    return caught.value.minimum_bytes


@pytest.mark.parametrize("name", MODELS)
def test_mlps_are_tiled_as_well_as_the_loss(name, device):
    seed()
    module, batches = MODELS[name]().train(), [padded(12, 64), padded(12, 50)]
    budget = smallest_budget(module, batches[0], device)
    # The backward pass of an MLP's activation has three tensors of that size.
    assert budget < 3 * 12 * 64 * 256 * 4
    model = optimize(module, batches[0], device, budget=budget)
    for batch in batches:
        assert_close(gradients(model, batch, device), gradients(module.to(device), batch, device), 1e-5)
    assert model.report().mode == "planned" and model.report().peak_bytes <= budget


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_tiles_lose_no_precision_in_bf16(name, device):
    seed()
    module, batch = MODELS[name]().train(), padded(12, 64)
    budget = smallest_budget(module, batch, device, amp="bf16")
    models = [
        optimize(module, batch, device, amp="bf16", **options)
        for options in ({"budget": budget}, {"exact": True})
    ]
    assert budget < models[1].report().min_budget_bytes / 4
    _, truth = gradients(module.double(), batch, "cpu")
    tiled, whole = (
        sum(
            ((ours - true).norm() / true.norm()) ** 2
            for ours, true in zip(gradients(model, batch, device)[1], truth, strict=True)
        )
        for model in models
    )
    assert tiled.sqrt() <= 1.1 * whole.sqrt()


def test_tiles_over_quantized_weights_give_the_same_gradients(device):
    seed()
    module, batch = MODELS["lora"](), padded(12, 64)
    budget = smallest_budget(module, batch, device, quantize="nf4")
    tiled, whole = (
        optimize(module, batch, device, quantize="nf4", **options) for options in ({"budget": budget}, {})
    )
    assert_close(gradients(tiled, batch, device), gradients(whole, batch, device), 1e-5)


def test_logits_that_exceed_the_budget_never_exist_even_while_planning(device):
    seed()
    module = Body(lambda m, x, y: F.cross_entropy(m.head(x), y), head=nn.Linear(8, 8192))
    x, y = torch.randn(12288, 8), torch.randint(8192, (12288,))  # The logits take 384 MiB.
    optimize(module, (x[:8], y[:8]), device)
    before = forget_peak()
    model = optimize(module, (x, y), device, budget="64MiB", recompute="always")
    assert reading("VmHWM") - before < 300 * MIB
    loss = call(model, (x, y), device)
    loss.backward()
    parts = [module(*part) / 16 for part in zip(x.chunk(16), y.chunk(16), strict=True)]
    sum(parts).backward()
    assert_close((loss, model.head.weight.grad.clone()), (sum(parts), module.head.weight.grad), 1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_logits_that_only_the_residents_crowd_out_take_no_host_memory(device, static):
    """The state takes 384 MiB of the budget, and the logits 31 MiB for 1,000 rows."""
    seed()
    module = Body(
        lambda m, x, y: F.cross_entropy(m.head(m.table(x)), y),
        table=nn.Embedding(2**22, 8),
        head=nn.Linear(8, 8192),
    )
    data = [(torch.randint(2**22, (rows,)), torch.randint(8192, (rows,))) for rows in (12288, 12000, 9000)]
    model = optimize(module, data[0], device, budget="720MiB", recompute="always", static=static)
    optimizer = memopt.AdamW(model.parameters(), lr=0.0)
    for x, y in (data[0], *data):
        before = forget_peak()
        loss = call(model, (x, y), device)
        loss.backward()
        assert x is data[0][0] or reading("VmHWM") - before < 200 * MIB
        with torch.no_grad():
            assert_close(
                loss, sum(module(*part) / 8 for part in zip(x.chunk(8), y.chunk(8), strict=True)), 1e-5
            )
        optimizer.step()
        optimizer.zero_grad()


def test_a_call_that_had_no_room_to_be_tried_runs_whole_once_the_arena_grows(device):
    seed()
    module = Body(lambda m, x: m.head(x).sum(0).square().mean(), head=nn.Linear(8, 8192))
    model = optimize(module, (torch.randn(64, 8),), device, budget="1GiB", exact=True)
    module.to(device)
    for rows in (64, 10000, 9000):  # The product takes 31 MiB for 1,000 rows.
        x = torch.randn(rows, 8, device=device)
        losses = call(model, (x,), device), module(x)
        assert_close(*losses, 1e-4)
        for loss in losses:
            loss.backward()
    assert_close(model.head.weight.grad.clone(), module.head.weight.grad, 1e-4)
    assert model.report().mode == "planned"


def test_the_smallest_budget_holds_a_call_that_was_too_large_to_try(device):
    module = Body(
        lambda m, x: (x * m.scale).expand(72 * 2**10, -1).contiguous().cumsum(0).t().sum(1).sum(),
        scale=nn.Parameter(torch.ones(1024)),
    )
    example = (torch.ones(1, 1024),)
    budget = smallest_budget(module, example, device, exact=True)
    assert budget > 256 * MIB
    assert optimize(module, example, device, exact=True, budget=budget).report().min_budget_bytes <= budget
