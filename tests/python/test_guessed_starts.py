"""The checks that keep a plan from starting on a guess must let stock models through."""

import pytest
import torch
from adapters import llama, lora
from stock import batch_for, tiny
from test_routing import MODELS as EXPERTS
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
