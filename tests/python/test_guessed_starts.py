"""The checks that keep a plan from starting on a guess must let stock models through."""

import random

import pytest
import torch
from adapters import llama, lora
from stock import batch_for, tiny
from test_routing import MODELS as EXPERTS
from torch import nn
from twins import far, optimize, train

MODELS = {"lora": lambda: lora(llama()), "gpt2": lambda: tiny("gpt2"), "experts": EXPERTS["qwen3"]}


@torch.library.custom_op("guess_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    far().kernels += 1
    return x.clone()


counted.register_autograd(lambda _, gradient: gradient)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_starts_before_the_model_has_run(name, is_padded, elsewhere, monkeypatch):
    def after_embedding(_, inputs, result):
        if far().fails:
            raise ValueError("a bad batch")
        return counted(result)

    monkeypatch.setenv("MEMOPT_STRESS", "1")
    elsewhere.fails, elsewhere.kernels, module = False, 0, MODELS[name]().train()
    module.get_input_embeddings().register_forward_hook(after_embedding)
    batch = batch_for(module, step=int(is_padded))
    if not is_padded:
        del batch["attention_mask"]
    model = optimize(module, batch)
    train(model, [batch] * 4)

    elsewhere.fails, elsewhere.kernels = True, 0
    with pytest.raises(ValueError, match="a bad batch"):
        model(**batch)
    model.state_dict()  # It waits for the run.
    assert elsewhere.kernels > 0


class Scaled(nn.Module):
    """Has no tensor but its weights, so a call checks its attributes only once the guess has started."""

    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(8, 8), 1.0

    def forward(self, x):
        far().calls += 1
        scale = self.scale.choice([2.0, 3.0, 5.0]) if isinstance(self.scale, random.Random) else self.scale
        return (self.layer(x) * scale).square().mean()


CHANGES = {
    "number": lambda module, device: setattr(module, "scale", 2.0),
    "tensor": lambda module, device: setattr(module, "scale", torch.arange(8.0, device=device)),
    "generator": lambda module, device: setattr(module, "scale", random.Random(1)),
    "submodule": lambda module, device: setattr(module, "layer", nn.Sequential(module.layer, nn.Tanh())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_batches_of_one_update_counts_at_once(change, elsewhere, device, monkeypatch):
    def run(module):
        optimizer, losses, elsewhere.calls = torch.optim.AdamW(module.parameters()), [], 0
        for step, batch in enumerate(batches):
            if step == 7:
                CHANGES[change](module, device)
            losses.append(module(batch))
            losses[-1].backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return [loss.item() for loss in losses], elsewhere.calls

    monkeypatch.setenv("MEMOPT_STRESS", "1")
    elsewhere.calls, module, batches = 0, Scaled(), torch.randn(12, 4, 8, device=device).unbind()
    model = optimize(module, (batches[0],), device=device)

    (losses, calls), (expected, _) = run(model), run(module.to(device))

    assert losses == pytest.approx(expected, rel=1e-5)
    assert calls == len(batches)
