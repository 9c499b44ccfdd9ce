"""The key-value cache counts towards the budget."""

import copy

import pytest
import torch
from test_templates import language_model
from twins import MODES, assert_close, optimize

MIB = 1 << 20
OPTIONS = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}


def cache_of(result):
    return [(layer.keys, layer.values) for layer in result.past_key_values.layers]


def cache_bytes(result):
    return sum(keys.nbytes + values.nbytes for keys, values in cache_of(result))


def is_mem_opts(model, tensor):
    """Decoding leaves the cache in its heap, until another call needs that."""
    with torch.no_grad():
        model(prompts(tensor.device, 1, 2), use_cache=False)
    return not tensor.untyped_storage().resizable()


def prompts(device, rows=16, length=120):
    return torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("budget", [6 * MIB, 256 * MIB])
def test_it_lies_on_the_device_only_where_the_budget_has_room(budget, beams, device):
    module, tokens = language_model(num_hidden_layers=16).eval(), prompts(device, 16 // beams)
    expected = copy.deepcopy(module).to(device).generate(tokens, num_beams=beams, **OPTIONS)
    model = optimize(module, None, device, infer=True, budget=budget)
    result = model.generate(tokens, num_beams=beams, **OPTIONS)

    assert_close(result.logits, expected.logits)
    assert_close(cache_of(result), cache_of(expected))
    assert cache_bytes(result) > 6 * MIB
    assert model.report().peak_bytes <= budget
    assert (model.report().peak_bytes > cache_bytes(result)) == (budget == 256 * MIB)


@MODES
@pytest.mark.parametrize("how", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_no_copy_of_it_comes_from_torchs_allocator(how, mode, device):
    module, tokens = language_model(num_hidden_layers=16).eval(), prompts(device)
    options = OPTIONS | how | {"max_new_tokens": 4, "min_new_tokens": 4, "disable_compile": True}
    expected = copy.deepcopy(module).to(device).generate(tokens, **options)
    model = optimize(module, None, device, infer=True, budget=24 * MIB, mode=mode)
    model.generate(tokens, **options)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()

    result = model.generate(tokens, **options)

    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - allocated < cache_bytes(result) / 4
    assert all(is_mem_opts(model, each) for layer in cache_of(result) for each in layer)
    assert_close(result.logits, expected.logits)
    assert_close(cache_of(result), cache_of(expected))


@MODES
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_it_stays_in_fp16(kind, mode, device):
    module, tokens = language_model().half().eval(), prompts(device, 2, 9)
    options = OPTIONS | {"cache_implementation": kind, "disable_compile": True}
    expected = copy.deepcopy(module).to(device).generate(tokens, **options)
    result = optimize(module, None, device, infer=True, amp="fp16", mode=mode).generate(tokens, **options)
    assert_close(result.logits[1], expected.logits[1], 1e-2)
    assert {each.dtype for layer in cache_of(result) for each in layer} == {torch.float16}


def test_beams_reorder_it_within_the_budget_of_the_model_that_filled_it(device):
    module, tokens = language_model().eval(), prompts(device, 2, 9)
    plain = copy.deepcopy(module).to(device)
    models = optimize(torch.nn.ModuleDict({"part": module}), None, device, infer=True)
    inner = []

    def generate_plainly(_, scores):
        inner.append(plain.generate(tokens, num_beams=2, **OPTIONS))
        return scores

    result = models["part"].generate(tokens, num_beams=2, logits_processor=[generate_plainly], **OPTIONS)

    assert_close(result.logits, inner[-1].logits)
    assert is_mem_opts(models["part"], cache_of(result)[0][0])
    assert not is_mem_opts(models["part"], cache_of(inner[-1])[0][0])


def test_it_gives_way_to_a_larger_plan_and_outlives_the_model(device):
    module, tokens = language_model(num_hidden_layers=16).eval(), prompts(device, 4)
    expected = copy.deepcopy(module).to(device).generate(tokens, **OPTIONS)
    model = optimize(module, None, device, budget=24 * MIB)
    result = model.generate(tokens, **OPTIONS)
    address = cache_of(result)[0][0].data_ptr()

    model.train()(prompts(device), labels=prompts(device)).loss.backward()

    assert cache_of(result)[0][0].data_ptr() != address
    assert model.report().peak_bytes <= 24 * MIB
    del model
    assert_close(cache_of(result), cache_of(expected))
