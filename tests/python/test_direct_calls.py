"""Decoding runs the model's code on its real weights, unrecorded."""

import contextlib
import copy
import functools
import gc
import sys
import types

import peft
import pytest
import torch
import transformers
from process_memory import forget_peak, reading
from test_disk import host_budget
from test_generate import MIB, OPTIONS, cache_of, prompts
from test_templates import language_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import to_dlpack
from twins import assert_close, optimize, seed, train

import memopt

TOKENS = OPTIONS["max_new_tokens"]


def twins(module, device, **options):
    return optimize(module, None, device, **options), copy.deepcopy(module).to(device)


def generate(model, tokens, **options):
    seed()
    return model.generate(input_ids=tokens, pad_token_id=0, **OPTIONS | options)


def direct_calls_of(model):
    with contextlib.suppress(memopt.Error):  # There is no report before the first call.
        return model.report().direct_calls
    return 0


def generate_both(model, eager, tokens, tolerance=1e-4, **options):
    """Returns both results. Only the first call of each kind may be recorded."""
    before = direct_calls_of(model)
    results = generate(model, tokens, **options), generate(eager, tokens, **options)
    assert_close(results[0].logits, results[1].logits, tolerance)
    assert model.report().direct_calls - before >= TOKENS - 2
    assert model.report().peak_bytes <= model.report().budget_bytes
    return results


def with_adapters():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(), config)


def encoder_decoder():
    seed()
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 256}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (language_model, {}),
        (language_model, {"do_sample": True}),
        (language_model, {"num_beams": 3}),
        (language_model, {"use_cache": False}),
        (language_model, {"cache_implementation": "static", "disable_compile": True}),
        (with_adapters, {}),
        (encoder_decoder, {"num_beams": 2}),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tokens_and_later_prompts_need_no_plan(make, options, mode, device):
    model, eager = twins(make().eval(), device)
    with mode():
        generate_both(model, eager, prompts(device, 2, 9), **options)
        searches = model.report().solver_runs
        generate_both(model, eager, prompts(device, 2, 14), **options)
    assert model.report().solver_runs == searches


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_working_copies_give_what_autocast_does(amp, mode, device):
    model, eager = twins(language_model().eval(), device, amp=amp)
    cache, dtype = transformers.DynamicCache(), torch.bfloat16 if amp == "bf16" else torch.float16
    expected = transformers.DynamicCache()
    for tokens in prompts(device, 2, 12).split([6, 1, 1, 1, 3], dim=1):
        with mode():
            logits = model(tokens, past_key_values=cache).logits
            with torch.autocast(device, dtype):
                assert_close(logits.float(), eager(tokens, past_key_values=expected).logits.float(), 1e-2)
        assert logits.dtype == (torch.float32 if amp == "fp16" else dtype)
    with mode():
        model(tokens)
    assert model.report().direct_calls == 4


@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_quantized_weights_are_decoded(amp, device):
    model = optimize(language_model(hidden_size=64).eval(), None, device, infer=True, quantize="nf4", amp=amp)
    eager, tokens = model.static_module().to(device), prompts(device, 2, 9)
    with torch.autocast(device, torch.bfloat16, enabled=amp == "bf16"):
        generate_both(
            model, eager, tokens, 1e-2, prefix_allowed_tokens_fn=lambda *_: [7], output_scores=False
        )


def test_results_and_caches_outlive_training_and_the_model(device):
    model, eager = twins(language_model(), device)
    batches = [{"input_ids": prompts(device), "labels": prompts(device)}] * 2
    results = []
    for _ in range(2):
        assert_close(train(model.train(), batches, device), train(eager.train(), batches, device))
        results.append(
            generate_both(model.eval(), eager.eval(), prompts(device, 2, 9), output_hidden_states=True)
        )
    del model
    gc.collect()
    for actual, expected in results:
        assert_close(actual.hidden_states, expected.hidden_states)
        assert_close(cache_of(actual), cache_of(expected))


def test_a_budget_that_just_holds_the_weights_is_enough(device):
    module = language_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=4).eval()
    weights = sum(each.nbytes for each in module.parameters())
    generate_both(*twins(module, device, infer=True, budget=weights * 11 // 10), prompts(device, 1, 9))


def streaming(device, **options):
    """Its 24 MiB of weights are in chunks of about 1 MiB, and its two tables take 4 MiB each."""
    module = language_model(hidden_size=128, intermediate_size=1024, num_hidden_layers=10, vocab_size=8192)
    return twins(module.eval(), device, **{"infer": True, "budget": 12 * MIB} | options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_weights_that_do_not_fit_stream(options, device):
    model, eager = streaming(device)
    for length, mode in (9, torch.no_grad), (14, torch.inference_mode):
        with mode():
            generate_both(model, eager, prompts(device, 1, length), **options)
    assert model.report().to_device_bytes > 12 * MIB


@pytest.mark.parametrize("trains", [False, True])
def test_residents_make_room_for_weights_to_stream(trains, device):
    """With no overlap, a plan leaves room for only one chunk."""
    module = language_model(hidden_size=256, intermediate_size=512, num_hidden_layers=16).eval()
    model, eager = twins(module, device, budget="20MiB", solver="sync", infer=not trains)
    for length in 9, 14:
        generate_both(model, eager, prompts(device, 1, length))
        if trains:
            tokens = prompts(device)
            for each in model, eager:
                each(tokens, labels=tokens).loss.backward()
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                each.zero_grad()


def test_layers_may_leave_the_order_that_they_stream_in(device):
    model, eager = streaming(device)

    def reverse(body, _, options):
        if options["past_key_values"].get_seq_length() in (12, 15):
            for layer in reversed(body.layers):
                options["inputs_embeds"] = layer.mlp(body.embed_tokens(options["input_ids"]))
            options["input_ids"] = None

    for each in (model, eager):
        each.model.register_forward_pre_hook(reverse, with_kwargs=True)
    generate_both(model, eager, prompts(device, 1, 9))


def test_a_write_to_a_weight_that_streams_lasts(device):
    def write(body, _, options):
        if options["past_key_values"].get_seq_length() == 12:
            for layer in body.layers:
                layer.mlp.up_proj.weight.mul_(layer.mlp(body.norm.weight).isfinite().all() * 3)

    model, eager = streaming(device)
    for each in (model, eager):
        each.model.register_forward_pre_hook(write, with_kwargs=True)
    generate_both(model, eager, prompts(device, 1, 9))
    assert_close(model.state_dict(), eager.state_dict())


def at_a_later_token(act, *models):
    """`act` gets the last norm and its result, and may return another."""

    def hook(body, _, output):
        if output.past_key_values and output.past_key_values.get_seq_length() == 15:
            changed = act(body.norm, output.last_hidden_state)
            output.last_hidden_state = output.last_hidden_state if changed is None else changed

    return [model.model.register_forward_hook(hook) for model in models]


def test_a_call_that_needs_more_than_expected_stays_within_the_budget(device):
    model, eager = twins(language_model().eval(), device, budget=4 * MIB)
    at_a_later_token(lambda _, result: result + result.new_ones(4 * MIB).mean(), model, eager)
    generate_both(model, eager, prompts(device, 2, 9), max_new_tokens=16, min_new_tokens=16)


def test_a_prompt_or_a_loss_is_not_taken_for_a_token(device):
    notices, module = [], language_model(intermediate_size=8192).eval()
    model, eager = twins(module, device, infer=True, budget=24 * MIB, notice=notices.append)
    for length in (500, 150):
        result, _ = generate_both(model, eager, prompts(device, 4, length))
    count, token = model.report().direct_calls, prompts(device, 4, 1)
    with torch.no_grad():
        model(token, labels=token, past_key_values=result.past_key_values)
    assert (notices, model.report().direct_calls) == ([], count)


@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_a_weight_can_be_read_and_a_view_of_it_kept(amp, device):
    model, hidden = optimize(language_model().eval(), None, device, amp=amp), []
    keep, head = hidden.append, model.lm_head
    at_a_later_token(lambda *_: keep((head.weight.detach()[0], head.weight[0].tolist())), model)
    generate(model, prompts(device, 2, 9))
    assert model.report().direct_calls >= TOKENS - 2
    model.train()(prompts(device), labels=prompts(device)).loss.backward()
    for value in hidden[0]:
        assert_close(torch.as_tensor(value), head.weight[0].clone(), 1e-3)


def test_another_optimized_model_is_refused_inside(device):
    model, other = (optimize(language_model().eval(), None, device) for _ in range(2))
    use = functools.partial(other, prompts(device, 1, 2))
    at_a_later_token(lambda *_: use(), model)
    with pytest.raises(memopt.Error, match="inside another"):
        generate(model, prompts(device, 2, 9))


EXPORTS = {
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy()),
    "dlpack": torch.from_dlpack,
    "capsule": lambda tensor: torch.from_dlpack(to_dlpack(tensor)),
    "cuda_array": lambda tensor: torch.as_tensor(
        types.SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__, owner=tensor),
        device="cuda",
    ),
}


@pytest.fixture(params=EXPORTS)
def export(request, device):
    if request.param == ("numpy" if device == "cuda" else "cuda_array"):
        pytest.skip("that way of exporting is for the other device")
    return EXPORTS[request.param]


def train_on_a_large_batch(model, device):
    tokens = prompts(device, 16, 64)
    model.train()(tokens, labels=tokens).loss.backward()


@pytest.mark.parametrize(
    "options", [{}, {"max_new_tokens": 1, "min_new_tokens": 1}], ids=["direct", "recorded"]
)
@pytest.mark.parametrize("mode", ["auto", "paged"])
def test_an_exported_cache_stays_the_same_memory(export, options, mode, device):
    model = optimize(language_model().eval(), None, device, budget="4MiB", mode=mode)
    keys = cache_of(generate(model, prompts(device, 2, 9), **options))[0][0]
    expected, view = keys.clone(), export(keys)
    train_on_a_large_batch(model, device)
    assert view.equal(expected) and view.data_ptr() == keys.data_ptr()
    keys.add_(1)
    assert view.equal(expected + 1)


def test_a_tensor_that_is_hidden_away_keeps_its_values(device):
    model, eager = twins(language_model().eval(), device)
    hidden = []
    keep = hidden.append
    at_a_later_token(lambda _, result: keep(result * 2), model, eager)
    generate_both(model, eager, prompts(device, 2, 9))
    model.train()(prompts(device), labels=prompts(device)).loss.backward()
    assert_close(*hidden)


def test_an_activation_that_is_exported_keeps_its_values_and_not_the_arena(export, device):
    model, eager = twins(language_model().eval(), device, budget="4MiB")
    hidden = []
    keep = hidden.append
    at_a_later_token(lambda _, result: keep(export(result * 2)), model, eager)
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))
    train_on_a_large_batch(model, device)
    assert_close(*hidden)


@pytest.mark.parametrize("way", ["numpy", "dlpack"])
def test_a_weight_that_is_exported_keeps_its_values(way, device):
    model, eager = twins(language_model().eval(), device)
    hidden = []
    keep = hidden.append
    moved = (lambda weight: weight.cpu()) if way == "numpy" else (lambda weight: weight)
    at_a_later_token(lambda norm, _: keep(EXPORTS[way](moved(norm.weight.detach()))), model, eager)
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))
    train_on_a_large_batch(model, device)
    assert_close(*hidden)


def test_a_write_to_an_exported_weight_is_refused(device):
    model = optimize(language_model().eval(), None, device)
    at_a_later_token(lambda norm, _: [torch.from_dlpack(norm.weight.detach()).add_(1)].clear(), model)
    with pytest.raises(memopt.Error, match="writes to a parameter or buffer through DLPack"):
        generate(model, prompts(device, 2, 9))


def test_caches_that_are_kept_leave_a_step_less_of_the_host(device):
    warm = optimize(language_model().eval(), None, device)  # Loads the libraries.
    generate(warm, prompts(device, 2, 9))
    train_on_a_large_batch(warm, device)
    module = language_model(hidden_size=128, intermediate_size=256, num_hidden_layers=16).eval()
    limit = host_budget(500)
    model = optimize(module, None, device, budget="32MiB", host_budget=limit, recompute="never")
    tokens, kept = prompts(device, 12, 256), []
    model(tokens[:1, :16], labels=tokens[:1, :16]).loss.backward()
    forget_peak()
    while reading("VmRSS") < limit - 250 * MIB:
        kept.append(model.generate(tokens, max_new_tokens=1, return_dict_in_generate=True).past_key_values)
    with pytest.raises(memopt.Error, match="too little host memory"):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert reading("VmHWM") <= limit
    kept.clear()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def test_an_export_that_the_host_has_no_room_for_is_refused(device):
    generate(optimize(language_model().eval(), None, device), prompts(device, 2, 9))  # Loads the libraries.
    model = optimize(language_model().eval(), None, device, budget="4MiB", host_budget=host_budget(100))
    keys = cache_of(generate(model, prompts(device, 2, 9)))[0][0]
    _ballast = torch.ones(300 * MIB, dtype=torch.uint8)
    with pytest.raises(memopt.Error, match="raise host_budget to"):
        torch.from_dlpack(keys)


def test_a_storage_that_holds_the_arena_is_refused_until_it_is_freed(device):
    model, eager = twins(language_model().eval(), device, budget="4MiB")
    hidden = []
    keep = hidden.append
    at_a_later_token(lambda _, result: keep((result * 2).untyped_storage()), model)
    with pytest.raises(memopt.Error, match=r"cannot be moved, and holds .* of the budget\nhint: free"):
        generate(model, prompts(device, 2, 9))
        train_on_a_large_batch(model, device)
    assert model.lm_head.weight.cpu().equal(eager.lm_head.weight.cpu())
    hidden.clear()
    for each in model, eager:
        train_on_a_large_batch(each, device)
    assert_close(model.lm_head.weight.grad.cpu(), eager.lm_head.weight.grad.cpu())


def test_a_call_that_outgrows_the_heap_counts_towards_the_host_budget(device):
    generate(optimize(language_model().eval(), None, device), prompts(device, 2, 9))  # Loads the libraries.
    model, eager = twins(language_model().eval(), device, budget="4MiB", host_budget=host_budget(256))
    (hook,) = at_a_later_token(lambda _, result: result.new_ones(256 * MIB), model)
    with pytest.raises(memopt.Error, match=r"too little host memory(.|\n)*raise host_budget to"):
        generate(model, prompts(device, 2, 9))
    hook.remove()
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data[3:].add_(1),
        lambda weight: setattr(weight, "data", weight * 3),
    ],
)
def test_a_write_to_a_weight_reaches_its_master(write, device):
    def act(norm, _):
        write(norm.weight)

    model, eager = twins(language_model().half().eval(), device, amp="fp16")
    at_a_later_token(act, model, eager)
    for each in (model, eager):
        generate(each, prompts(device, 2, 9))
    assert model.report().direct_calls >= 6
    assert_close(model.static_module(dtype=torch.float32).model.norm.weight, eager.model.norm.weight.float())


def test_new_attributes_follow_the_weights_and_reach_a_checkpoint(device, tmp_path):
    def remember(norm, result):
        norm.half_of_weight, norm.last = norm.weight[:16], result.sum(0)

    model, eager = twins(language_model().eval(), device)
    at_a_later_token(remember, model, eager)
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))
    assert model.report().direct_calls >= 6
    model.save_checkpoint(tmp_path)
    model.model.norm.last = None
    with torch.no_grad():
        model.model.norm.weight.add_(1)
    assert_close(model.model.norm.half_of_weight.clone(), eager.model.norm.half_of_weight + 1)
    model.load_checkpoint(tmp_path)
    assert_close(model.model.norm.last, eager.model.norm.last)


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_reaches_the_caller_and_the_model_goes_on(kind, device):
    def fail(*_):
        raise kind("mine")

    model, eager = twins(language_model().eval(), device)
    with at_a_later_token(fail, model)[0], pytest.raises(kind, match="mine"):
        generate(model, prompts(device, 2, 9))
    generate_both(model, eager, prompts(device, 2, 9))


def test_dropout_and_a_pending_backward_pass_keep_their_plans(device):
    model, eager = twins(language_model(attention_dropout=0.5).train(), device)
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))
    losses = [each.eval()(prompts(device), labels=prompts(device)).loss for each in (model, eager)]
    assert_close(*(generate(each, prompts(device, 2, 9)).logits for each in (model, eager)))
    sum(losses).backward()
    assert_close(model.lm_head.weight.grad.clone(), eager.lm_head.weight.grad)
    assert model.report().direct_calls == 0


def test_the_model_is_freed_without_the_collector(device):
    model = optimize(language_model().eval(), None, device)
    generate(model, prompts(device, 2, 9))
    assert model.report().direct_calls > 0
    assert sys.getrefcount(model) == 2


def test_a_layers_old_cache_is_freed_as_it_is_replaced(device):
    class Watching(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            result = super().update(*args, **kwargs)
            self.freed = [each.expired() for each in vars(self).get("watched", ())]
            return result

    model, _ = twins(language_model().eval(), device)
    cache, tokens = Watching(), torch.ones(2, 1, dtype=torch.long, device=device)
    with torch.no_grad():
        for _ in range(4):
            model(input_ids=tokens, past_key_values=cache)
        cache.watched = [StorageWeakRef(layer.values.untyped_storage()) for layer in cache.layers]
        before = direct_calls_of(model)
        model(input_ids=tokens, past_key_values=cache)
    assert direct_calls_of(model) == before + 1
    assert cache.freed == [True] * len(cache.layers)
