"""A run never ends because a kernel, a second batch or an evaluation needs more room than the example did."""

import copy

import pytest
import torch
import transformers as hf
from stock import batch_for, tiny
from torch import nn
from twins import MODES, Body, adamw, assert_close, batches, call, mlp, optimize, seed, train, train_both

import memopt


@torch.library.custom_op("room_test::greedy", mutates_args=())
def greedy(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """No trial value is above 5. Such values take more memory, and the results are made in another order."""
    if x.max() <= 5:
        return x + 1, x * 2
    doubled = x * 2
    return x.repeat(64, 1)[: len(x)] + 1, doubled


def test_a_kernel_that_asks_for_more_than_was_profiled_still_runs(device):
    module = Body(lambda m, x: m.layer(torch.sub(*greedy(x))), layer=nn.Linear(32, 32))
    data = [(x * size,) for size, (x,) in zip((1, 9, 9, 1, 9, 9, 1), batches(7), strict=True)]
    notices = []
    train_both(module, data, device, notice=notices.append)
    assert len(notices) == 1 and "room_test.greedy needs more memory" in notices[0]


@torch.library.custom_op("room_test::direct", mutates_args=())
def direct(x: torch.Tensor) -> torch.Tensor:
    """Above 5 it makes its result first, as an embedding's backward kernel does for few indices."""
    scratch = [] if x.max() > 5 else [x[0] * 2]
    return x.repeat(8, 1).add_(1 - len(scratch))


def test_a_result_that_is_allocated_out_of_turn_still_lands_in_the_arena(device):
    module = Body(lambda m, x: m.layer(direct(x)), layer=nn.Linear(32, 32))
    data = [(x * size,) for size, (x,) in zip((1, 9) * 4, batches(8), strict=True)]
    notices = []
    train_both(module, data, device, notice=notices.append)
    assert not notices


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_grouped_products_with_any_loads(device, amp):
    dtype = torch.bfloat16 if amp == "bf16" else torch.float16

    def forward(module, rows, ends):
        return torch._grouped_mm(rows.to(dtype), module.weight.to(dtype).transpose(1, 2), ends).float()

    seed()
    module = Body(forward, weight=nn.Parameter(torch.randn(4, 96, 64) / 8))
    loads = [32, 64, 96, 128], [128, 128, 128, 128], [0, 16, 16, 128], [16, 48, 112, 128]
    data = [(torch.randn(128, 64), torch.tensor(ends, dtype=torch.int32)) for ends in loads]
    notices = []
    model = optimize(module, data[0], device, amp=amp, loss_scale=64.0, notice=notices.append)
    assert_close(train(model, data, device), train(module.to(device), data, device), tolerance=5e-3)
    assert model.report().mode == "planned" and not notices
    # Each must be known to wait for the host, not only the first that was profiled.
    products = [line for line in model.ir().splitlines() if "_grouped_mm" in line]
    assert device == "cpu" or amp == "bf16" or all(" syncs" in line for line in products)


def test_a_stock_mixture_of_experts_in_bf16(device):
    seed()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 120}
    config = hf.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, **sizes)
    module = hf.MixtralForCausalLM(config).bfloat16()
    data = [batch_for(module, step) for step in range(1, 4)]
    model = optimize(module, data[0], device, amp="bf16")
    assert_close(train(model, data, device), train(module.float().to(device), data, device), tolerance=1e-2)
    assert model.report().mode == "planned"


@MODES
def test_masked_scatter_with_any_mask(device, mode):
    def forward(module, x, mask):
        return x.new_ones(12, 32).masked_scatter(mask[:, None], module.layer(x)).cumsum(0) / 12

    masks = torch.arange(12) < 8, torch.arange(12) % 3 == 0, torch.zeros(12, dtype=torch.bool)
    data = [(x, mask) for (x,), mask in zip(batches(), masks, strict=True)]
    train_both(Body(forward, layer=nn.Linear(32, 32)), data, device, mode=mode, expect=mode)


def gain():
    module = Body(lambda m, x: nn.functional.gelu(x * m.gain), gain=nn.Parameter(torch.ones(3, 2, 5)))
    return module, (torch.randn(3, 2, 5),)


def language_model():
    module = tiny("llama")
    module.resize_token_embeddings(4096, mean_resizing=False)
    return module, batch_for(module, 1)


@pytest.mark.parametrize("amp", ["off", "bf16"])
@pytest.mark.parametrize("build", [gain, language_model, lambda: (mlp(2, 256, 0.1), batches(width=256)[0])])
def test_the_named_budget_is_enough_to_accumulate_and_to_evaluate(device, amp, build):
    module, batch = build()
    with pytest.raises(memopt.BudgetError) as refusal:
        optimize(module, batch, device, amp=amp, budget=256)
    model = optimize(copy.deepcopy(module), batch, device, amp=amp, budget=refusal.value.minimum_bytes)
    optimizer = adamw(model)
    for _ in range(2):
        result = call(model, batch, device)
        getattr(result, "loss", result).sum().backward()
    optimizer.step()
    with torch.no_grad():
        call(model, batch, device)
        call(model.eval(), batch, device)
    assert optimizer.grad_norm > 0 and model.report().peak_bytes <= refusal.value.minimum_bytes
