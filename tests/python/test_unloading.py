"""What peft's `merge_and_unload` and `unload` return works without the module that it came from."""

import copy
import gc
import weakref

import pytest
import quantized
import torch
from adapters import from_files, llama, lora, text, tune
from twins import assert_close, assert_same_state, call, optimize

DATA = text(2)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("method", ["merge_and_unload", "unload"])
def test_it_runs_generates_and_saves(method, static, device, tmp_path):
    def run(model):
        tune(model, DATA, device)
        model = getattr(model, method)()
        gc.collect()
        prompt = DATA[0]["input_ids"].to(device)
        with torch.no_grad():
            logits = call(model, DATA[0], device).logits
        return model, [logits, model.generate(prompt, max_new_tokens=3, use_cache=not static)]

    model, seen = run(optimize(lora(llama()), None, device, static=static))
    eager, expected = run(lora(llama()).to(device))
    assert_close(seen, expected)
    model.save_pretrained(tmp_path)
    for each in (model, model.static_module(), copy.deepcopy(model), from_files(tmp_path)):
        assert isinstance(each, type(eager))
        assert_same_state(each, eager)
    assert_close(*(tune(each.requires_grad_(), DATA, device) for each in (model, eager)))


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_a_4_bit_model_merges(tmp_path):
    quantized.llama().save_pretrained(tmp_path / "base")
    eager, model = (quantized.with_lora(quantized.quantized("nf4", tmp_path / "base")) for _ in range(2))
    eager, model = eager.merge_and_unload(), optimize(model, None).merge_and_unload()
    model.save_pretrained(tmp_path / "merged")
    batch = quantized.token_batches()[0]
    for each in (model, model.static_module(), quantized.load(tmp_path / "merged").train()):
        assert_close(call(each, batch).logits, call(eager, batch).logits)


def test_the_budget_is_free_as_soon_as_it_goes():
    model = optimize(lora(llama()), DATA[0])
    source = weakref.ref(model._source)
    gc.collect()
    gc.disable()
    try:
        model = model.merge_and_unload()
        call(model, DATA[0])
        del model
        assert source() is None
    finally:
        gc.enable()
