"""The routing of a mixture of experts, without its idle masks and its scatter, gives the results of eager."""

import pytest
import torch
import transformers as hf
from test_long_sequences import SIZES, gradients, padded
from torch import nn
from twins import Body, assert_close, optimize, seed, train_both

LAYERS = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**LAYERS, num_local_experts=4)),
    "qwen3": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**LAYERS, num_experts=8, moe_intermediate_size=16, output_router_logits=True)
    ),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**LAYERS, num_local_experts=4)),
}


def calls_of_experts(model):
    return "\n".join(line for line in model.ir().splitlines() if '.experts"' in line)


@pytest.mark.parametrize("name", MODELS)
def test_stock_routers_match_eager_at_every_length(name, device):
    seed()
    module = MODELS[name]().train()
    model = optimize(module, padded(4, 40), device)
    for length in (40, 31, 22, 35, 17, 28, 39):
        batch = padded(4, length)
        assert_close(gradients(model, batch, device), gradients(module.to(device), batch, device), 1e-5)

    calls = calls_of_experts(model)
    assert "aten.index_select" in calls
    assert "aten.masked_fill_" not in calls and "aten.clone" not in calls


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_routing_loses_no_precision(amp, device):
    seed()
    module, batch = MODELS["mixtral"]().train(), padded(4, 40)
    rewritten, exact = (optimize(module, batch, device, amp=amp, exact=each) for each in (False, True))
    assert "aten.index_select" in calls_of_experts(rewritten)
    assert "aten.index_select" not in calls_of_experts(exact)
    for ours, theirs in zip(*(gradients(each, batch, device)[1] for each in (rewritten, exact)), strict=True):
        assert (ours - theirs).norm() <= 0.05 * theirs.norm()


def test_a_mask_that_was_empty_for_earlier_shapes_applies_to_a_wider_one(device):
    def forward(module, x):
        values, places = module.layer(x).sum(-1).topk(3)
        return values.clone().masked_fill_(places >= 8, 0)

    seed()
    shapes = [(9, 16), *((rows, 8) for rows in range(2, 10)), (7, 12), (5, 8), (4, 9)]
    train_both(Body(forward, layer=nn.Linear(4, 4)), [(torch.randn(*each, 4),) for each in shapes], device)
