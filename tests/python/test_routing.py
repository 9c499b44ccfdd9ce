"""The routing of a mixture of experts is planned and rewritten, and gives the results of eager."""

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


@pytest.mark.parametrize("name", MODELS)
def test_the_balancing_loss_of_packed_batches_is_planned(name, device):
    seed()
    module = MODELS[name]().train()
    module.config.output_router_logits, module.router_aux_loss_coef = True, 1.0
    rows = [torch.randint(2, 100, (2, length)) for length in (40, 31, 22, 35, 17, 28, 39)]
    train_both(module, [{"input_ids": each, "labels": each} for each in rows], device)


def changed_copy(scores):
    places = scores.topk(2).indices.add_(3)
    copy = places.clone()
    torch.sort(scores.topk(2).indices, out=(places, torch.empty_like(places)))
    return copy


def changed_column(scores):
    places = scores.topk(2).indices
    places[:, 1] += 3
    return places


# Of 12 x 8 scores: the indices, `minlength`, and the mode that follows.
COUNTED = {
    "topk": (lambda scores: scores.topk(3).indices, 8, "planned"),
    "spare bins": (lambda scores: scores.topk(3).indices, 11, "planned"),
    "sorted": (lambda scores: scores.topk(3).indices.flatten().sort().values, 8, "planned"),
    "argsort": (lambda scores: scores.argsort()[:, :2], 8, "planned"),
    "stable": (lambda scores: scores.sort(dim=0, stable=True).indices[:2], 12, "planned"),
    "max": (lambda scores: scores.max(1).indices, 8, "planned"),
    "argmin": (lambda scores: scores.argmin(-1), 8, "planned"),
    "nothing": (lambda scores: scores.topk(3).indices[:0], 8, "planned"),
    "too few bins": (lambda scores: scores.topk(3).indices, 7, "paged"),
    "other dimension": (lambda scores: scores.topk(3, dim=0).indices, 8, "paged"),
    "stable, too few": (lambda scores: scores.sort(dim=0, stable=True).indices[:2], 8, "paged"),
    "all elements": (lambda scores: scores.argmax(), 12, "paged"),
    "values": (lambda scores: (scores * 30).abs().long().topk(3).values, 8, "paged"),
    "changed column": (changed_column, 8, "paged"),
    "changed copy": (changed_copy, 8, "paged"),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_count_of_indices_is_planned_only_if_its_length_is_certain(name, device):
    choose, bins, mode = COUNTED[name]

    def forward(module, x):
        scores = module.layer(x)
        counts = torch.bincount(choose(scores).flatten(), minlength=bins)
        return scores.square().mean() * (counts * torch.arange(len(counts), device=x.device)).sum() / 100

    seed()
    data = [(torch.randn(12, 4),) for _ in range(3)]
    train_both(Body(forward, layer=nn.Linear(4, 8)), data, device, expect=mode)
