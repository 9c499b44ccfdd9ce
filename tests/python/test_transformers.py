import copy

import pytest
import torch
from stock import MODELS, batch_for, pretrained, tiny
from twins import adamw, assert_close, optimize, train, train_both

import memopt


def data_for(module, device):
    # Without padding, eager may pick another attention kernel on a GPU, which has another dropout pattern.
    return [batch_for(module, step) for step in (range(3) if device == "cpu" else range(1, 4))]


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model_is_planned_and_follows_eager(device, name):
    module = tiny(name)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train_both(module, data_for(module, device), device)


@pytest.mark.parametrize("reentrant", [True, False])
def test_with_gradient_checkpointing_enabled(device, reentrant):
    module = tiny("gpt2")
    module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train_both(module, data_for(module, device), device)


def test_without_a_mask_attention_is_as_in_eager(device):
    module = tiny("gpt2")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (3, 2, 12))]
    train_both(module, data, device)


def test_the_result_is_a_model_output_with_a_cache_only_on_request(device):
    eager = tiny("llama").to(device)
    batch = {name: value.to(device) for name, value in batch_for(eager, 1).items()}
    model = optimize(tiny("llama"), batch, device)
    for options in ({}, {"output_hidden_states": True}, {}):
        actual, expected = model(**batch, **options), eager(**batch, **options)
        assert type(actual) is type(expected) and actual.keys() == expected.keys()
        assert_close([actual.logits, actual.hidden_states], [expected.logits, expected.hidden_states])
    with pytest.raises(memopt.Error, match="use_cache=True"):
        actual.past_key_values.get_seq_length()
    cache = model(**batch, use_cache=True).past_key_values
    assert_close(cache.layers[1].keys, expected.past_key_values.layers[1].keys)
    assert model.report().mode == "planned"


def test_generate_and_save_pretrained(device, tmp_path):
    module, prompt = tiny("llama").eval(), torch.arange(5, device=device)[None]
    model = optimize(module, {"input_ids": prompt}, device, infer=True)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_close(model.generate(prompt, **options), module.to(device).generate(prompt, **options))
    model.save_pretrained(tmp_path)
    assert_close(type(module).from_pretrained(tmp_path).state_dict(), module.state_dict(), tolerance=0)


@pytest.mark.parametrize(
    "name",
    [
        "t5",
        "resnet",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "bert", "vit", "whisper")),
    ],
)
def test_a_pretrained_model_fine_tunes_in_a_third_of_eagers_memory(name, monkeypatch):
    monkeypatch.delenv("MEMOPT_STRESS")
    module = pretrained(name)
    data, eager = data_for(module, "cpu"), copy.deepcopy(module)
    optimizer = adamw(eager, lr=1e-4)
    with memopt.MemoryTracker(eager, optimizer) as tracker:
        expected = train(eager, data, optimizer=optimizer)
    eager_bytes = tracker.peak()["cpu"].total_bytes
    del eager, optimizer

    model = optimize(module, data[0], budget=eager_bytes // 3)
    losses, report = train(model, data, lr=1e-4), model.report()
    print(f"{name}: {report.peak_bytes >> 20} of {eager_bytes >> 20} MiB, {losses} against {expected}")
    assert report.mode == "planned" and 0 < report.peak_bytes <= eager_bytes // 3
    assert_close(losses, expected, tolerance=1e-3)
