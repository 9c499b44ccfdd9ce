"""Frozen weights that stay in the arena between runs must never be stale, whatever happens in between."""

import copy
import json
import re
import time

import pytest
import torch
import trainers
import transformers as hf
from adapters import llama, lora, trained
from test_direct_calls import generate_both
from twins import adamw, assert_close, batches, mlp, optimize, seed

LOSS_SCALE = 1024


def tokens(length=48, rows=4):
    values = torch.randint(120, (rows, length))
    return {"input_ids": values, "labels": values}


def carried_chunks(plan):
    """Those that are fetched before the first call and freed after the last."""
    lines = plan.splitlines()
    calls = [index for index, line in enumerate(lines) if re.match(r"\s*#\d+ [\w.]+\((?!.*lane=host)", line)]
    fetched = re.findall(r"prefetch (%chunk\d+) ", "\n".join(lines[: calls[0]]))
    return set(fetched) & set(re.findall(r"free (%chunk\d+)$", "\n".join(lines[calls[-1] :]), re.MULTILINE))


def nothing(model, device):
    pass


def evaluates(model, device):
    with torch.no_grad():
        return model(**{name: value.to(device) for name, value in tokens(20).items()}).loss


def drops_a_forward_pass(model, device):
    return model(**{name: value.to(device) for name, value in tokens().items()}).loss.item()


def changes_frozen_weights(model, device):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 if weight.requires_grad else 0.75)


def loads_other_weights(model, device):
    model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()})


def accumulates_another_shape(model, device):
    model(**{name: value.to(device) for name, value in tokens(31).items()}).loss.backward()


def fails(model, device):
    if device == "cpu":  # On a GPU, an index that is out of range ends the process.
        with pytest.raises((IndexError, RuntimeError)):
            model(**tokens() | {"labels": torch.full((4, 48), 999)}).loss.backward()


@pytest.fixture
def slow_link(device, monkeypatch, tmp_path):
    """Carrying pays only where copies cannot be hidden."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("MEMOPT_STRESS", raising=False)
    optimize(mlp(), batches()[0], device, budget="1GiB")
    (file,) = tmp_path.glob("mem-opt/machine-*.json")
    machine = json.loads(file.read_text())
    machine["bytes_per_second"] |= {
        name: 1e7 for name in machine["bytes_per_second"] if name.startswith("to_")
    }
    file.write_text(json.dumps(machine))


@pytest.fixture
def twins(slow_link, device, monkeypatch):
    monkeypatch.setenv("MEMOPT_STRESS", "1")
    module = lora(llama(hidden_size=128, intermediate_size=256, num_hidden_layers=12))
    model = optimize(module, tokens(), device, budget="8MiB", recompute="never")
    assert len(carried_chunks(model.ir())) >= 8
    return model, copy.deepcopy(module).to(device)


def run(model, device, between):
    seed()
    optimizer, seen = adamw(model, trained(model), lr=1e-3), []
    for step in range(5):
        loss = model(**{name: value.to(device) for name, value in tokens().items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append([loss.item(), between(model, device) if step in (1, 3) else None])
    return seen


@pytest.mark.parametrize(
    "between",
    [
        nothing,
        evaluates,
        drops_a_forward_pass,
        changes_frozen_weights,
        loads_other_weights,
        accumulates_another_shape,
        fails,
    ],
)
def test_training_matches_eager(between, twins, device):
    model, eager = twins
    assert_close(run(model, device, between), run(eager, device, between))
    assert model.report().peak_bytes <= model.report().budget_bytes


class Fp16Trainer(hf.Trainer):
    """`fp16=True` works on a GPU only."""

    def training_step(self, model, inputs, *_):
        with torch.autocast(model.device.type, torch.float16):
            loss = model(**inputs).loss
        (loss * LOSS_SCALE).backward()
        for weight in trained(model):
            weight.grad /= LOSS_SCALE
        return loss.detach()


@pytest.mark.parametrize(("amp", "tolerance"), [("off", 1e-4), ("fp16", 1e-2)])
def test_a_stock_trainer_whose_backward_may_start_early(
    amp, tolerance, slow_link, device, monkeypatch, tmp_path
):
    def history(model, kind=hf.Trainer):
        model.get_input_embeddings().register_forward_hook(lambda *_: time.sleep(0.2))
        options = trainers.settings(tmp_path, device, max_steps=10, eval_steps=5, save_strategy="no")
        arguments = hf.TrainingArguments(
            **options | {"per_device_train_batch_size": 4, "learning_rate": 1e-3}
        )
        return trainers.history_of(kind(model, arguments, train_dataset=rows, eval_dataset=rows[:4]))

    monkeypatch.setenv("MEMOPT_STRESS", "1")
    module = lora(llama(hidden_size=128, intermediate_size=256, num_hidden_layers=12))
    rows = [{"input_ids": row, "labels": row} for row in tokens(rows=40)["input_ids"]]
    model = optimize(
        module, tokens(), device, budget="6MiB", recompute="never", amp=amp, loss_scale=LOSS_SCALE
    )
    assert carried_chunks(model.ir())
    expected = history(copy.deepcopy(module), Fp16Trainer if amp == "fp16" else hf.Trainer)
    assert_close(history(model), expected, tolerance)


def test_weights_give_way_to_a_growing_cache(twins, device):
    model, eager = twins
    prompts = tokens(20, 2)["input_ids"].to(device)
    generate_both(model.eval(), eager.eval(), prompts, 1e-3, max_new_tokens=40, min_new_tokens=40)
    assert model.report().direct_calls >= 38


def test_decoding_and_training_take_turns_in_the_arena(twins, device):
    model, eager = twins
    for _ in range(2):
        assert_close(run(model, device, nothing), run(eager, device, nothing))
        generate_both(model.eval(), eager.eval(), tokens(9, 1)["input_ids"].to(device), tolerance=1e-3)
        model.train(), eager.train()
