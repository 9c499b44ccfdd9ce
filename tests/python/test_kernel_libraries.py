"""Models that use the Triton kernels of Liger, flash-linear-attention and TRL."""

import contextlib
import importlib
import logging
import types

import launches
import pytest
import torch
import transformers
from launches import DEVICE
from twins import Body, adamw, assert_close, call, optimize, seed

pytestmark = launches.NEEDS_DEVICE
ON_GPU = DEVICE == "cuda"
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LOSS_SCALE = 1024.0
# The interpreter cannot compute in bf16.
AMPS = pytest.mark.parametrize("amp", ["off", "fp16", pytest.param("bf16", marks=pytest.mark.gpu)])


def texts(lengths, rows=2, vocabulary=96):
    """Each has another number of ignored labels, which Liger passes to its kernel."""
    generator, found = torch.Generator().manual_seed(1), []
    for step, length in enumerate(lengths):
        tokens = torch.randint(vocabulary, (rows, length), generator=generator)
        labels = tokens.clone()
        labels[0, : 1 + step] = -100
        found.append({"input_ids": tokens, "labels": labels})
    return found


def losses_and_gradients(model, data, amp="off", factor=1.0):
    """Those of the last batch, after an update for each of the others."""
    is_eager = not hasattr(model, "report")
    optimizer, losses = adamw(model, lr=1e-3), []
    for batch in data:
        if losses:
            optimizer.step()
            optimizer.zero_grad()
        with torch.autocast(DEVICE, TYPES[amp]) if is_eager and amp != "off" else contextlib.nullcontext():
            loss = call(model, batch, DEVICE).loss
        scale = LOSS_SCALE if is_eager and amp == "fp16" else 1
        (loss * factor * scale).backward()
        if scale != 1:
            torch._foreach_div_([each.grad for each in model.parameters()], scale)
        losses.append(loss.item())
    return losses, torch.cat([each.grad.flatten().cpu() for each in model.parameters()])


def train_both(make, data, amp="off", factor=1.0, expect="planned", **options):
    model = optimize(make(), data[0], DEVICE, amp=amp, loss_scale=LOSS_SCALE, **options)
    losses, gradients = losses_and_gradients(model, data, amp, factor)
    # Second, so that it is mem-opt that meets the kernels untuned.
    expected = losses_and_gradients(make().to(DEVICE), data, amp, factor)
    tolerance = {"off": 1e-3, "fp16": 1e-2, "bf16": 4e-2}[amp]
    assert_close(losses, expected[0], tolerance / 10)
    assert (gradients - expected[1]).norm() <= tolerance * expected[1].norm()
    report = model.report()
    assert report.mode == expect, report.paged_because
    assert report.peak_bytes <= report.budget_bytes
    return model


@pytest.fixture
def with_liger(monkeypatch):
    """Makes models. Liger also patches their module in transformers, which is undone."""
    liger = pytest.importorskip("liger_kernel.transformers")
    # In its first call it logs exceptions. pytest would keep those, and with their frames the activations.
    monkeypatch.setattr(logging.getLogger("liger_kernel.backends.registry"), "disabled", True)
    if not ON_GPU:  # The interpreter has no libdevice.
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: launches.tl.rsqrt(x))
    code = transformers.models.llama.modeling_llama
    before = dict(vars(code))

    def make(layers=2, **parts):
        seed()
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 96}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=1, num_hidden_layers=layers)
        model = transformers.LlamaForCausalLM(config)
        liger.apply_liger_kernel_to_llama(model=model, **parts)
        return model

    yield make
    vars(code).update(before)


def kernels_in(model, mark="external.launch"):
    lines = [line for line in model.ir().splitlines() if "external.launch" in line and mark in line]
    return {line.split('"')[1].split(".")[0] for line in lines}


@AMPS
def test_liger_runs_planned(with_liger, amp):
    model = train_both(with_liger, texts([8] * 3), amp)
    for part in ("rms_norm", "rope", "swiglu", "cross_entropy"):
        assert any(part in name for name in kernels_in(model))


def test_liger_with_a_loss_that_is_divided(with_liger):
    train_both(with_liger, texts([8] * 2), factor=0.25)


def test_liger_runs_paged(with_liger):
    train_both(with_liger, texts([8] * 2), mode="paged", expect="paged")


def test_liger_is_recomputed(with_liger):
    data = texts([256 if ON_GPU else 16])
    report = optimize(with_liger(4), data[0], DEVICE).report()
    budget = (report.resident_bytes + 2 * report.min_budget_bytes) // 3
    model = train_both(lambda: with_liger(4), data, budget=budget, recompute="always")
    assert any("swiglu" in name for name in kernels_in(model, "replays"))


def test_liger_on_batches_of_every_length(with_liger):
    data = texts([16, 9, 14, 11, 10, 13, 15, 12])
    model = train_both(lambda: with_liger(1, fused_linear_cross_entropy=False), data)
    assert model.report().plans_from_templates > 0


def test_liger_on_any_number_of_labels(with_liger):
    report = train_both(lambda: with_liger(1), texts([8] * 7)).report()
    assert report.solver_runs <= 2
    assert report.plans_from_templates > 0


def test_liger_decodes_in_direct_calls(with_liger):
    model, eager = optimize(with_liger().eval(), None, DEVICE), with_liger().eval().to(DEVICE)
    options = {"max_new_tokens": 6, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    prompt = texts([5])[0]["input_ids"].to(DEVICE)
    assert_close(model.generate(prompt, **options).logits, eager.generate(prompt, **options).logits)
    assert model.report().direct_calls > 0


@pytest.fixture
def linear_attention(monkeypatch):
    """Makes models of flash-linear-attention, by their names there."""
    models = pytest.importorskip("fla.models")
    tuner = launches.triton.runtime.Autotuner
    prune = tuner.prune_configs
    if not ON_GPU:
        monkeypatch.setattr(tuner, "do_bench", lambda self, run, quantiles: run() or [1.0] * 3)
    # Each configuration takes seconds to compile.
    monkeypatch.setattr(tuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:1])

    def make(name, **sizes):
        seed()
        sizes |= {"hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "vocab_size": 96}
        config = getattr(models, f"{name}Config")(**sizes, num_hidden_layers=2, fuse_cross_entropy=ON_GPU)
        return getattr(models, f"{name}ForCausalLM")(config)

    return make


@AMPS
def test_gated_linear_attention_runs_planned(linear_attention, amp):
    model = train_both(lambda: linear_attention("GLA"), texts([80] * (4 if ON_GPU else 1), rows=1), amp)
    assert any(name.startswith("chunk_gla_bwd") for name in kernels_in(model))


def test_linear_attention_on_packed_rows(linear_attention):
    data = texts([80] * (4 if ON_GPU else 1), rows=1)
    for step, batch in enumerate(data):
        batch["cu_seqlens"] = torch.tensor([0, 70 - 20 * step, 80], dtype=torch.int32)
    train_both(lambda: linear_attention("GLA"), data, "bf16" if ON_GPU else "off")


@pytest.mark.slow
def test_gated_delta_net_runs_planned(linear_attention):
    from fla import utils

    if utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1:
        pytest.skip("flash-linear-attention refuses this Triton on Hopper")
    data, amp = texts([80] * (4 if ON_GPU else 1), rows=1), "bf16" if ON_GPU else "off"
    train_both(lambda: linear_attention("GatedDeltaNet", head_dim=64, expand_v=1), data, amp)


@AMPS
def test_the_loss_of_trl_never_has_all_logits(monkeypatch, amp):
    kernels = pytest.importorskip("trl.kernels.chunked_logprob")
    if not ON_GPU:
        importlib.import_module("trl.trainer.utils")  # It would keep the replacement.
        monkeypatch.setattr(kernels, "_use_triton", lambda device: True)
        monkeypatch.setattr(kernels.libdevice, "expm1", lambda x: launches.tl.exp(x) - 1)
    tokens, vocabulary = (4096, 32768) if ON_GPU else (8, 96)

    def forward(module, rows, targets):
        hidden, function = module.layer(rows), kernels.ChunkedLogProbFunction
        chosen = function.apply(hidden, module.head.weight, None, targets, 1.0, vocabulary // 16)[0]
        return types.SimpleNamespace(loss=-chosen.mean())

    def make():
        seed()
        return Body(forward, layer=torch.nn.Linear(16, 16), head=torch.nn.Linear(16, vocabulary, bias=False))

    data = [(torch.randn(tokens, 16), torch.randint(vocabulary, (tokens,))) for _ in range(2)]
    model = train_both(make, data, amp, budget=max(tokens * vocabulary, 1 << 20))
    assert kernels_in(model) == {"_forward_kernel", "_backward_kernel"}
