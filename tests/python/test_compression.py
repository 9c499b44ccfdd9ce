"""Frozen bf16 weights that stream are compressed on the host, and nothing else may show it."""

import copy
from typing import Any

import pytest
import torch
import transformers as hf
from adapters import from_files, llama, lora, text, trained, tune
from test_direct_calls import generate, generate_both
from test_disk import host_budget
from test_generate import prompts
from test_templates import language_model
from torch import Tensor, nn
from twins import AMPLE, Body, adamw, assert_close, call, optimize, seed

WIDTH, DEPTH = 256, 12
TIGHT = "512KiB"  # Four of the matrices.
USUAL = pytest.approx(43 / 64, abs=0.02)
DATA = text()


def bits(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(torch.int16)


def assert_same_bits(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    assert list(actual) == list(expected)
    assert [name for name in expected if not bits(actual[name]).equal(bits(expected[name]))] == []


def normal(*shape: int) -> Tensor:
    return (torch.randn(*shape or (WIDTH, WIDTH)) / 16).bfloat16()


def random_bits() -> Tensor:
    return torch.randint(-(2**15), 2**15, (WIDTH, WIDTH), dtype=torch.int16).view(torch.bfloat16)


def with_outliers(share: float) -> Tensor:
    """Each kind of special value is among them."""
    values = torch.where(torch.rand(WIDTH, WIDTH) < share, bits(random_bits()), bits(normal()))
    special = [0x0000, 0x8000, 0x0001, 0x807F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F81, 0x7F7F]
    values[3, : len(special)] = torch.tensor(special).to(torch.int16)
    return values.view(torch.bfloat16)


def add_up_bits(module: nn.Module, total: Tensor) -> Tensor:
    """Any wrong bit on the device changes the result, even one of a NaN."""
    for weight in module.get_submodule("weights").parameters():
        total = total * 3 + weight.view(torch.int16).flatten()[: total.numel()]
    return total


def bit_reader(values: list[Tensor]) -> nn.Module:
    return Body(add_up_bits, weights=nn.ParameterList(values)).requires_grad_(False)


def assert_reads_alike(model: Any, eager: nn.Module, device: str, count: int = WIDTH**2) -> None:
    start = torch.zeros(count, dtype=torch.int16)
    with torch.no_grad():
        for _ in range(3):  # CUDA graphs are recorded in the second.
            assert model(start.to(device)).cpu().equal(eager(start))
    assert_same_bits(model.state_dict(), eager.state_dict())


def read_bits(eager: nn.Module, device: str, **options: Any) -> Any:
    model = optimize(copy.deepcopy(eager), None, device, **{"budget": "768KiB", "infer": True} | options)
    assert_reads_alike(model, eager, device)
    return model


def ratio_of(model: Any) -> float:
    report = model.report()
    return float(report.compressed_bytes / report.compressed_weight_bytes)


def frozen_stack(dtype: torch.dtype = torch.bfloat16) -> nn.Sequential:
    seed()
    frozen = (nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(DEPTH))
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), *frozen).to(dtype)


def rows(dtype: torch.dtype = torch.bfloat16) -> list[tuple[Tensor]]:
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(count, WIDTH, generator=generator).to(dtype),) for count in (8, 8, 8, 5)]


def small_llama() -> nn.Module:
    """Its weights take 4 MiB."""
    model: nn.Module = llama(hidden_size=WIDTH, intermediate_size=320, num_hidden_layers=4).bfloat16()
    return model


@pytest.mark.parametrize("options", [{}, {"solver": "sync"}], ids=str)
def test_training_has_eager_s_bits_and_copies_less(options: dict[str, Any], device: str) -> None:
    eager, data = frozen_stack().to(device), rows()
    model = optimize(frozen_stack(), data[0], device, budget=TIGHT, exact=True, **options)
    for batch in data:
        inputs = [batch[0].to(device, copy=True).requires_grad_() for _ in range(2)]
        results = model(inputs[0]), eager(inputs[1])
        for result in results:
            result.sum().backward()
        assert results[0].equal(results[1])
        assert_close(inputs[0].grad, inputs[1].grad, 0)
    report = model.report()
    assert report.compressed_weight_bytes >= (DEPTH - 3) * WIDTH**2 * 2 and ratio_of(model) == USUAL
    assert report.peak_bytes <= report.budget_bytes


def test_the_plan_counts_on_the_smaller_copies(device: str) -> None:
    reports = [
        optimize(frozen_stack(dtype), rows(dtype)[0], device, budget=TIGHT, infer=True).report()
        for dtype in (torch.bfloat16, torch.float16)
    ]
    assert reports[1].compressed_weight_bytes == 0
    assert reports[0].to_device_bytes < 0.85 * reports[1].to_device_bytes
    assert reports[0].lower_bound_seconds <= reports[0].predicted_step_seconds


def test_weights_that_fit_or_are_trained_stay_plain(device: str) -> None:
    assert optimize(frozen_stack(), rows()[0], device).report().compressed_weight_bytes == 0
    trained = optimize(frozen_stack().requires_grad_(), rows()[0], device, budget="1MiB")
    assert trained.report().compressed_weight_bytes == 0


def test_any_bit_pattern_reaches_the_device(device: str) -> None:
    seed()
    in_order = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(WIDTH, WIDTH)
    values = [in_order, normal().zero_(), normal() * 1e-38, normal(WIDTH + 1, WIDTH + 1)]
    values += [with_outliers(share) for share in (0, 0.01, 0.05, 0.1)]
    report = read_bits(bit_reader(values * 2), device).report()
    assert report.compressed_weight_bytes >= 12 * WIDTH**2 * 2


def test_data_that_does_not_compress_stays_plain(device: str) -> None:
    seed()
    model = read_bits(bit_reader([random_bits() for _ in range(DEPTH)]), device)
    assert model.report().compressed_weight_bytes == 0


def test_views_and_ties(device: str) -> None:
    seed()
    whole = normal(2 * WIDTH, WIDTH)
    tied = nn.Parameter(normal())
    values = [whole[:WIDTH], whole[WIDTH // 2 :], normal().t(), tied, tied]
    eager = bit_reader(values + [normal() for _ in range(DEPTH)])
    assert ratio_of(read_bits(eager, device, budget="1MiB")) == USUAL


def test_new_values_take_the_form_that_suits_them(device: str) -> None:
    seed()
    eager = bit_reader([normal() for _ in range(DEPTH)])
    model = read_bits(eager, device)
    runs, compressed = model.report().solver_runs, model.report().compressed_weight_bytes
    sizes = []
    for make in lambda: with_outliers(0.15), random_bits, normal, normal:
        state = {name: make() for name in eager.state_dict()}
        for each in model, eager:
            each.load_state_dict(state)
        assert_reads_alike(model, eager, device)
        sizes.append(model.report().compressed_bytes / compressed)
    assert sizes[0] > 0.75 and sizes[1:] == [0, USUAL, USUAL]
    for each in model, eager:
        for weight in each.parameters():
            weight.data[5].mul_(2**20)
    assert_reads_alike(model, eager, device)
    assert model.report().solver_runs == runs


def test_a_later_call_may_write_to_them(device: str) -> None:
    def forward(module: nn.Module, total: Tensor) -> Tensor:
        for weight in module.parameters() if total.numel() < WIDTH**2 else ():
            weight.mul_(2)
        return add_up_bits(module, total)

    seed()
    eager = bit_reader([normal() for _ in range(DEPTH)])
    eager.run = forward
    model = read_bits(eager, device)
    assert ratio_of(model) == USUAL
    assert_reads_alike(model, eager, device, WIDTH)
    assert_reads_alike(model, eager, device)


def test_paged_mode_takes_them_over(device: str) -> None:
    def forward(module: nn.Module, total: Tensor) -> Tensor:
        total = add_up_bits(module, total)
        return total[total > 0] if total.numel() < WIDTH**2 else total

    seed()
    eager = bit_reader([normal() for _ in range(DEPTH)])
    eager.run = forward
    model = read_bits(eager, device, budget="1MiB")
    assert ratio_of(model) == USUAL
    assert_reads_alike(model, eager, device, WIDTH)
    assert model.report().mode == "paged" and model.report().compressed_weight_bytes == 0


def test_working_copies_of_fp32_weights(device: str) -> None:
    eager, (batch,) = frozen_stack(torch.float32).to(device), rows(torch.float32)[0]
    model = optimize(frozen_stack(torch.float32), (batch,), device, budget=TIGHT, amp="bf16", exact=True)
    with torch.autocast(device, torch.bfloat16):
        expected = eager(batch.to(device))
    assert_close(model(batch.to(device)).float(), expected.float(), 1e-2)
    assert_close(model.state_dict(), eager.state_dict(), 0)
    assert ratio_of(model) == USUAL


def test_checkpoints_unfreezing_and_merging(device: str, tmp_path: Any) -> None:
    """The twin's weights are resident, and so were never compressed."""
    models = [
        optimize(lora(small_llama()), DATA[0], device, budget=size, exact=True) for size in ("2MiB", AMPLE)
    ]
    assert ratio_of(models[0]) == USUAL
    for model, name in zip(models, "ab", strict=True):
        tune(model, DATA, device)
        model.save_checkpoint(tmp_path / name)
    frozen = {name: value for name, value in lora(small_llama()).state_dict().items() if "lora_" not in name}
    for model, name in zip(models, "ba", strict=True):
        model.load_state_dict({name: torch.zeros_like(value) for name, value in frozen.items()}, strict=False)
        model.load_checkpoint(tmp_path / name)
        assert_same_bits({name: model.state_dict()[name] for name in frozen}, frozen)
    models[0].load_checkpoint(tmp_path / "b")
    models[1].load_checkpoint(tmp_path / "b")
    for model in models:
        model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight.requires_grad_()
    assert_close(*(tune(model, DATA[:1], device) for model in models), 0)
    assert ratio_of(models[0]) == USUAL
    models[1].load_state_dict(models[0].state_dict())
    for model, name in zip(models, "cd", strict=True):
        model.merge_and_unload().save_pretrained(tmp_path / name)
    assert_same_bits(
        *(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in "cd")
    )


@pytest.mark.parametrize("on_disk", [False, True])
def test_weights_from_files(on_disk: bool, device: str, tmp_path: Any) -> None:
    """They take 96 MiB. Those that stay in their files are read as they are."""
    llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=12).bfloat16().save_pretrained(tmp_path)
    with torch.no_grad():
        expected = call(from_files(tmp_path).to(device), DATA[0], device).logits
        limit = {"host_budget": host_budget(80)} if on_disk else {}
        model = optimize(
            from_files(tmp_path), DATA[0], device, budget="16MiB", infer=True, exact=True, **limit
        )
        assert call(model, DATA[0], device).logits.equal(expected)
    assert (model.report().from_disk_bytes > 0) == on_disk
    assert on_disk or ratio_of(model) == USUAL
    assert_same_bits(model.state_dict(), from_files(tmp_path).state_dict())


def streaming(device: str, amp: str = "off") -> tuple[Any, Any]:
    """Its 24 MiB of weights pass through a ring. The twin's are resident."""
    module = language_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=10, vocab_size=8192)
    module.eval().to(torch.bfloat16 if amp == "off" else torch.float32)
    options = {"infer": True, "exact": True, "amp": amp}
    twin = copy.deepcopy(module).to(device) if amp == "off" else optimize(module, None, device, **options)
    return optimize(module, None, device, budget="12MiB" if amp == "off" else "18MiB", **options), twin


@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_direct_calls_stream_them_as_they_are(amp: str, device: str) -> None:
    model, twin = streaming(device, amp)
    with torch.no_grad():
        generate_both(model, twin, prompts(device, 1, 5), 0)
    assert model.report().compressed_weight_bytes > 6 * 2**20


@pytest.mark.parametrize("deed", ["reads", "lists", "writes"])
def test_a_direct_call_may_stray_from_its_order(deed: str, device: str) -> None:
    def stray(body: Any, _: Any, output: Any) -> None:
        if output.past_key_values.get_seq_length() != 12:
            return
        weights = [layer.mlp.up_proj.weight for layer in reversed(body.layers)]
        if deed == "reads":
            output.last_hidden_state += torch.cat([weight[:2] for weight in weights]).sum(0)
        elif deed == "lists":
            output.last_hidden_state += sum(weight[0].tolist()[0] for weight in weights)
        else:
            for weight in weights:
                weight.mul_(3)

    model, eager = streaming(device)
    generate_both(model, eager, prompts(device, 1, 9), 0)
    before = model.report().compressed_weight_bytes
    for each in model, eager:
        each.model.register_forward_hook(stray)
    assert_close(*(generate(each, prompts(device, 1, 9)).logits for each in (model, eager)), 0)
    assert 0 < model.report().compressed_weight_bytes < before
    assert_same_bits(model.state_dict(), eager.state_dict())


def test_a_direct_call_may_compare_addresses_and_keep_views(device: str) -> None:
    def keep(body: Any, _: Any, output: Any) -> None:
        weights = [layer.mlp.up_proj.weight for layer in body.layers]
        assert len({weight.data_ptr() for weight in weights}) == len(weights)
        if output.past_key_values.get_seq_length() == 15:
            add(weight.detach()[1] for weight in weights)

    kept: list[Tensor] = []
    add = kept.extend
    model, eager = streaming(device)
    model.model.register_forward_hook(keep)
    generate_both(model, eager, prompts(device, 1, 9), 0)
    assert_close(kept, [layer.mlp.up_proj.weight[1] for layer in eager.model.layers], 0)


def test_a_module_on_the_meta_device_is_filled_afterwards(device: str) -> None:
    seed()
    eager = bit_reader([with_outliers(0.1) for _ in range(DEPTH)])
    start = torch.zeros(WIDTH**2, dtype=torch.int16)
    model = optimize(copy.deepcopy(eager).to("meta"), (start,), device, budget="768KiB", infer=True)
    model.load_state_dict(eager.state_dict())
    assert_reads_alike(model, eager, device)
    assert 0.72 < ratio_of(model) < 0.8


def test_batches_of_many_lengths_accumulate(device: str) -> None:
    """The table is read in place too, and later plans come from templates."""

    def make() -> nn.Module:
        module = llama(hidden_size=WIDTH, intermediate_size=320, num_hidden_layers=4, vocab_size=1024)
        return lora(module.bfloat16())

    models = [optimize(make(), None, device, budget=size, exact=True) for size in ("4MiB", AMPLE)]
    losses = []
    for model in models:
        optimizer = adamw(model, trained(model))
        for step, length in enumerate((24, 9, 17, 12, 20, 7, 14, 22, 11, 19)):
            tokens = (torch.arange(length, device=device) * 37 + step).view(1, -1)
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            losses.append(loss.item())
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_close(losses[:10], losses[10:], 1e-2)
    assert ratio_of(models[0]) == USUAL and "weights.look_up" in models[0].ir()
    assert models[0].report().plans_from_templates > 0
