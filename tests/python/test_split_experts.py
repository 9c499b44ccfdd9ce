"""Stacks of experts move and are updated in parts, and a GPU multiplies all their groups in one kernel."""

import copy
import re

import pytest
import torch
import transformers as hf
from adapters import from_files, trained, tune
from test_disk import host_budget
from test_long_sequences import gradients, smallest_budget
from torch import nn
from twins import Body, adamw, assert_close, assert_same_state, call, optimize, seed, train, train_both

import memopt

LAYERS = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYERS |= {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 256, "num_experts_per_tok": 2}
# With 20 experts, the last part is smaller than the others.
MODELS = {
    "qwen3": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**LAYERS, num_experts=20, moe_intermediate_size=256)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**LAYERS, num_local_experts=32)),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**LAYERS, num_local_experts=24)),
}
STACK_BYTES = 20 * 512 * 32 * 4


def tokens(rows, length):
    ids = torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "labels": ids}


DATA = [tokens(2, length) for length in (16, 12, 16, 9, 14, 11, 16, 10)]


def experts(name="qwen3"):
    seed()
    return MODELS[name]().train()


def parts_of(model):
    return re.findall(r".* part=\[.*", model.ir())


@pytest.mark.parametrize("name", MODELS)
def test_stock_models_train_in_less_than_one_stack(name, device):
    module = experts(name)
    budget = smallest_budget(module, DATA[0], device)
    assert budget < max(each.nbytes for each in module.parameters())
    model, _ = train_both(module, DATA, device, budget=budget)
    assert parts_of(model)


def test_stacks_are_cut_although_the_first_call_does_not_reach_them(device):
    def train_on_embeddings(model):
        optimizer, ids = adamw(model), DATA[0]["labels"].to(device)
        for _ in range(2):
            model(inputs_embeds=model.get_input_embeddings()(ids), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    with pytest.raises(memopt.BudgetError, match="experts") as refusal:
        train_on_embeddings(optimize(experts(), None, device, budget=STACK_BYTES // 8))
    assert refusal.value.minimum_bytes < STACK_BYTES
    model = optimize(experts(), None, device, budget=refusal.value.minimum_bytes)
    assert_same_state(train_on_embeddings(model), train_on_embeddings(experts().to(device)))


def test_a_stack_stays_whole_if_it_fits_or_results_must_be_exact(device):
    assert not parts_of(optimize(experts(), DATA[0], device))
    assert smallest_budget(experts(), DATA[0], device, exact=True) > STACK_BYTES


@pytest.mark.parametrize("options", [{}, {"solver": "sync"}, {"recompute": "always"}], ids=str)
def test_accumulation_clipping_and_evaluation(options, device):
    eager = experts().to(device)
    model = optimize(experts(), DATA[0], device, budget=STACK_BYTES, **options)
    seen = []
    for each in model, eager:
        optimizer = adamw(each)
        for index, batch in enumerate(DATA):
            call(each, batch, device).loss.backward()
            if index in (0, 1, 3, 6, 7):
                seen.append(nn.utils.clip_grad_norm_(each.parameters(), 0.5).item())
                optimizer.step()
                optimizer.zero_grad()
            if index in (1, 4):
                with torch.no_grad():
                    seen.append(call(each, tokens(1, 7), device).loss.item())
    assert_close(seen[:7], seen[7:])
    assert_same_state(model, eager)
    assert parts_of(model) and model.report().peak_bytes <= STACK_BYTES


def test_gradients_can_be_read_and_given_to_any_optimizer(device):
    eager, model = experts().to(device), optimize(experts(), DATA[0], device, budget=STACK_BYTES)
    assert_close(gradients(model, DATA[0], device), gradients(eager, DATA[0], device), 1e-5)
    for each in model, eager:
        each.zero_grad()
        train(each, DATA[:3], device, optimizer=torch.optim.RMSprop(each.parameters(), 1e-3, eps=1e-3))
    assert_same_state(model, eager)


@pytest.mark.parametrize("options", [{"amp": "bf16"}, {"amp": "fp16"}, {"optimizer_state": "8bit"}], ids=str)
def test_other_formats_train_as_with_whole_stacks(options, device):
    module = experts().bfloat16() if options.get("amp") == "bf16" else experts()
    cut, whole = (
        optimize(copy.deepcopy(module), DATA[0], device, budget=budget, loss_scale=64.0, **options)
        for budget in (STACK_BYTES // 2, "64MiB")
    )
    assert_close(train(cut, DATA[:1] * 4, device, lr=1e-3), train(whole, DATA[:1] * 4, device, lr=1e-3), 2e-3)
    assert parts_of(cut) and not parts_of(whole)


def test_a_checkpoint_moves_between_cut_and_whole_stacks(device, tmp_path):
    cut, whole = (optimize(experts(), DATA[0], device, budget=size) for size in (STACK_BYTES, "64MiB"))
    optimizers = adamw(cut), adamw(whole)
    train(cut, DATA[:3], device, optimizer=optimizers[0])
    cut.save_checkpoint(tmp_path)
    whole.load_checkpoint(tmp_path)
    losses = [
        train(each, DATA[3:], device, optimizer=own)
        for each, own in zip((cut, whole), optimizers, strict=True)
    ]
    assert_close(*losses)
    assert_same_state(cut, whole)


def by_experts(stack, rows, ends):
    return torch._grouped_mm(rows, stack, ends)


def two_stacks(forward=None):
    def in_turn(m, rows, ends):
        return by_experts(m.large, by_experts(m.small, rows, ends).tanh(), ends)

    seed()
    small, large = (nn.Parameter(torch.randn(16, 32, width) / 6) for width in (32, 1024))
    return Body(forward or in_turn, small=small, large=large)


def loads(rows=48):
    """Balanced, all on the first expert, all on the last, and uneven with gaps."""
    generator = torch.Generator().manual_seed(2)
    ends = [torch.arange(1, 17) * rows // 16, torch.full((16,), rows), torch.arange(16) // 15 * rows]
    ends += [torch.randint(rows, (16,), generator=generator).sort().values for _ in range(3)]
    return [
        (torch.randn(rows, 32, generator=generator), each.int().index_fill(0, torch.tensor(15), rows))
        for each in ends
    ]


@pytest.mark.parametrize(("share", "residents"), [(0.99, 0), (0.97, 8), (0.8, 8)])
def test_a_cut_stack_is_resident_whole_or_not_at_all(share, residents, device):
    """The small one is 3% of the weights."""
    model, _ = train_both(two_stacks(), loads(), device, budget="1900KiB", offload_parameters=share)
    assert sum("resident=" in line for line in parts_of(model)) == residents


def test_an_empty_batch_needs_no_whole_stack(device):
    model = optimize(two_stacks(), loads()[0], device, budget="1900KiB")
    with torch.no_grad():
        assert call(model, (torch.empty(0, 32), torch.zeros(16, dtype=torch.int32)), device).shape == (
            0,
            1024,
        )


@pytest.mark.parametrize("name", ["experts", "fused", "weights"])
def test_a_user_may_name_an_operator_library_as_mem_opt_does(name):
    library = torch.library.Library(name, "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    assert getattr(torch.ops, name).twice(torch.ones(())) == 2


def test_a_stack_that_is_used_twice_sums_its_gradients(device):
    def twice(m, rows, ends):
        return by_experts(m.large, by_experts(m.small, by_experts(m.small, rows, ends), ends), ends)

    model, _ = train_both(two_stacks(twice), loads(), device, budget="1900KiB")
    assert len(parts_of(model)) == 4 * 8


def test_a_stack_with_another_reader_stays_whole(device):
    def penalized(m, rows, ends):
        return by_experts(m.large, by_experts(m.small, rows, ends), ends) + m.small.square().sum() / 1000

    model, _ = train_both(two_stacks(penalized), loads(), device, budget="1900KiB")
    assert len(parts_of(model)) == 2 * 8


def with_frozen_experts(module):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_("self_attn" in name)
    return module.train()


def test_frozen_stacks_stream_in_parts_and_can_be_replaced(device):
    eager = with_frozen_experts(experts().bfloat16()).to(device)
    module = with_frozen_experts(experts().bfloat16())
    model = optimize(module, DATA[0], device, budget=STACK_BYTES // 3, amp="bf16")
    for _ in range(2):
        assert_close(gradients(model, DATA[0], device)[0], gradients(eager, DATA[0], device)[0], 1e-3)
        state = {name: value * (8 if "experts" in name else 1) for name, value in eager.state_dict().items()}
        for each in model, eager:
            each.load_state_dict(state)
    assert parts_of(model) and len(trained(model)) == len(trained(eager))


def test_frozen_stacks_stream_in_parts_from_the_disk(tmp_path):
    seed()
    config = hf.GptOssConfig(**LAYERS | {"num_hidden_layers": 6, "hidden_size": 64}, num_local_experts=64)
    hf.GptOssForCausalLM(config).save_pretrained(tmp_path)
    expected = tune(with_frozen_experts(hf.AutoModelForCausalLM.from_pretrained(tmp_path)), DATA[:3])
    module = with_frozen_experts(from_files(tmp_path))
    model = optimize(module, DATA[0], budget="4MiB", host_budget=host_budget(60))
    assert_close(tune(model, DATA[:3]), expected)
    assert any("home=disk" in line for line in parts_of(model))


def test_inference_in_less_than_one_stack(device):
    eager = experts().eval().to(device)
    model = optimize(experts().eval(), DATA[0], device, budget=STACK_BYTES // 2, infer=True)
    with torch.no_grad():
        for batch in DATA:
            assert_close(call(model, batch, device).logits, call(eager, batch, device).logits)


def test_an_estimate_counts_on_the_parts():
    found = memopt.sweep(experts(), DATA[0], machine="rtx-4090", budget=STACK_BYTES, points=1)
    assert found.fits and found.min_budget_bytes < STACK_BYTES


@pytest.mark.parametrize("rows", [48, 2048])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_cut", [False, True])
def test_products_are_as_precise_as_eagers_with_any_loads(is_cut, dtype, rows, device):
    def forward(m, rows, ends):
        return by_experts(m.stack.to(dtype).mT, (rows * m.gain).to(dtype), ends).float().square().sum() / 64

    seed()
    module = Body(
        forward, stack=nn.Parameter(torch.randn(16, 2048, 32) / 6), gain=nn.Parameter(torch.ones(32))
    )
    data = loads(rows)
    amp = {torch.float32: "off", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]
    budget = smallest_budget(module, data[0], device, amp=amp) if is_cut else "256MiB"
    model = optimize(copy.deepcopy(module), data[0], device, amp=amp, budget=budget, loss_scale=1.0)
    for x, ends in data:
        wide = [each.detach().double().requires_grad_() for each in (module.stack, module.gain)]
        groups = (x.double() * wide[1]).tensor_split(ends[:-1].long())
        (
            sum((each @ weight.T).square().sum() for each, weight in zip(groups, wide[0], strict=True)) / 64
        ).backward()
        errors = []
        for each in model, copy.deepcopy(module).to(device):
            each.zero_grad()
            call(each, (x, ends), device).backward()
            pairs = zip(each.parameters(), wide, strict=True)
            errors.append(
                max((ours.grad.cpu() - true.grad).norm() / true.grad.norm() for ours, true in pairs)
            )
        assert errors[0] <= 1.1 * errors[1] + 1e-6
    if device == "cuda" and dtype != torch.bfloat16:
        assert "experts.multiply" in model.ir() and "_grouped_mm" not in model.ir()
