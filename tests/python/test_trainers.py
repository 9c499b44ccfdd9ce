"""With one added line, stock trainers follow eager: they train, evaluate, save and resume."""

import functools

import accelerate
import adapters
import datasets
import lightning
import pytest
import quantized
import safetensors.torch
import torch
import trainers
import transformers as hf
import trl
from process_memory import forget_peak, reading
from stock import batch_for, download, tiny
from trainers import history_of, lora, optimized
from twins import assert_close

import memopt
from memopt._host_memory import trim_heap

llama = functools.partial(tiny, "llama")
CASES = {
    "Trainer": (trainers.plain, functools.partial(tiny, "gpt2"), {"gradient_accumulation_steps": 2}),
    "label smoothing": (trainers.plain, llama, {"label_smoothing_factor": 0.2}),
    "Adafactor": (trainers.plain, llama, {"optim": "adafactor"}),
    "Seq2SeqTrainer": (trainers.seq2seq, functools.partial(tiny, "t5"), {}),
    "SFTTrainer": (trainers.sft, llama, {}),
    "DPOTrainer": (trainers.dpo, lora, {}),
    "GRPOTrainer": (trainers.grpo, llama, {}),
}


@pytest.fixture(autouse=True)
def fresh_accelerator(monkeypatch):
    monkeypatch.delenv("MEMOPT_STRESS")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def saved_in(folder):
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    weights = {
        str(name): safetensors.torch.load_file(folder / name)
        for name in files
        if name.suffix == ".safetensors"
    }
    return files, weights


@pytest.mark.parametrize("name", CASES)
def test_a_trainer_trains_evaluates_saves_and_resumes(name, tmp_path):
    make_trainer, make_model, options = CASES[name]

    def run(prepare, folder):
        whole = history_of(make_trainer(prepare(make_model()), folder=folder, **options))
        resumed = make_trainer(prepare(make_model()), folder=folder / "resumed", **options)
        return whole, history_of(resumed, resume_from_checkpoint=str(folder / "checkpoint-2"))

    assert_close(run(optimized, tmp_path / "ours"), run(lambda model: model, tmp_path / "theirs"), 1e-3)
    (files, weights), (expected_files, expected_weights) = (
        saved_in(tmp_path / each) for each in ("ours", "theirs")
    )
    assert files == expected_files
    assert_close(weights, expected_weights, 1e-3)


@pytest.mark.parametrize("name", ["SFTTrainer", "DPOTrainer"])
def test_trl_stays_planned_where_it_scores_only_the_labelled_tokens(name, device, monkeypatch, tmp_path):
    """It does so on a GPU, and returns the mask that its backward pass indexes with."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)
    make_trainer, make_model, _ = CASES[name]
    pair = optimized(make_model(), device), make_model()
    assert_close(*(history_of(make_trainer(one, folder=tmp_path, device=device)) for one in pair), 1e-3)
    assert pair[0].report().mode == "planned"


def test_resuming_holds_no_whole_copy_of_the_moments(tmp_path):
    def start(prepare, folder):
        model = prepare(adapters.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=4))
        return trainers.plain(model, folder=folder, max_steps=3, eval_strategy="no", learning_rate=1e-4)

    expected = history_of(start(lambda model: model, tmp_path))
    trainer, growth = start(optimized, tmp_path / "resumed"), []

    def measure(checkpoint):
        hf.Trainer._load_optimizer_and_scheduler(trainer, checkpoint)  # This gives the moments their homes.
        trim_heap()
        before = forget_peak()
        hf.Trainer._load_optimizer_and_scheduler(trainer, checkpoint)
        growth.append(reading("VmHWM") - before)

    trainer._load_optimizer_and_scheduler = measure
    assert_close(history_of(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected, 1e-3)
    assert growth[0] < (tmp_path / "checkpoint-2/optimizer.pt").stat().st_size / 2


def test_a_trainer_in_bf16(tmp_path, device):
    pair = optimized(llama(), device, amp="bf16"), llama()
    assert_close(
        *(history_of(trainers.plain(one, folder=tmp_path, device=device, bf16=True)) for one in pair), 3e-2
    )


@pytest.mark.filterwarnings("ignore:.*get_apply_tensor_subclass")
@pytest.mark.parametrize(
    ("name", "amp"),
    [("SFTTrainer", "bf16"), ("SFTTrainer", "off"), ("DPOTrainer", "bf16"), ("GRPOTrainer", "bf16")],
)
def test_trl_trains_adapters_on_a_4_bit_model(name, amp, tmp_path):
    def run(prepare):
        model = prepare(quantized.with_lora(quantized.quantized("nf4", tmp_path / "base")))
        trainer = CASES[name][0](model, folder=tmp_path, bf16=True, max_steps=2, learning_rate=1e-3)
        start = {
            key: each.detach().float().clone() for key, each in model.named_parameters() if "lora" in key
        }
        return start, history_of(trainer)

    notices = []
    llama().save_pretrained(tmp_path / "base")
    start, history = run(functools.partial(optimized, amp=amp, notice=notices.append))
    expected_start, expected = run(lambda model: model)
    assert_close(start, expected_start, 0)
    assert_close(history, expected, 3e-2)
    assert sum("stays in fp32" in each for each in notices) == (amp == "off")


def test_a_setting_that_would_convert_the_model_is_named(tmp_path):
    with pytest.raises(memopt.Error, match=r"hint: .*bf16_full_eval"):
        trainers.plain(optimized(llama()), folder=tmp_path, bf16_full_eval=True).evaluate()


def test_under_a_trainer_the_logits_need_not_fit(tmp_path):
    def wide():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8192, **sizes))

    def run(model):
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(8 * 256).view(8, 256)]
        arguments = hf.TrainingArguments(**trainers.settings(tmp_path))
        return history_of(hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]))

    logits = 2 * 256 * 8192 * 4
    assert_close(run(optimized(wide(), budget=logits // 2)), run(wide()), 1e-3)


def test_an_accelerate_loop_saves_and_resumes(tmp_path):
    def run(prepare, folder):
        accelerator, module = (
            accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
            prepare(llama()),
        )
        model, optimizer = accelerator.prepare(module, torch.optim.AdamW(module.parameters(), 1e-2, eps=1e-4))
        seen = []
        for step in range(6):
            if step in (2, 4):
                (accelerator.save_state if step == 2 else accelerator.load_state)(folder)
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch_for(module, step % 3)).loss)
                seen += [loss, accelerator.clip_grad_norm_(model.parameters(), 0.5)]
                optimizer.step()
                optimizer.zero_grad()
        return seen, model.state_dict()

    assert_close(run(optimized, tmp_path / "ours"), run(lambda model: model, tmp_path / "theirs"))


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, batch):
        self.losses.append((loss := self.model(**batch).loss).item())
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-4)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*LeafSpec")
def test_lightning_fits_validates_saves_and_resumes(tmp_path):
    def run(prepare, folder):
        data = torch.utils.data.DataLoader([batch_for(llama(), step) for step in range(3)], batch_size=None)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        tasks = Task(prepare(llama())), Task(prepare(llama()))
        for epochs, task in enumerate(tasks, 1):
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.5, **quiet)
            trainer.fit(task, data, data, ckpt_path=folder / "last" if epochs > 1 else None)
            trainer.save_checkpoint(folder / "last")
        return [task.losses for task in tasks], torch.load(folder / "last")["state_dict"]

    assert_close(run(optimized, tmp_path / "ours"), run(lambda model: model, tmp_path / "theirs"))


class WholeTask(Task):
    def forward(self, **batch):
        return self.model(**batch).loss

    def training_step(self, batch):
        self.log("loss", loss := self(**batch), batch_size=1)
        return loss


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*LeafSpec")
def test_a_lightning_module_may_itself_be_optimized():
    def run(task):
        data = torch.utils.data.DataLoader([batch_for(llama(), step) for step in range(3)], batch_size=None)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        (trainer := lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)).fit(task, data, data)
        return trainer.callback_metrics["loss"], task.state_dict()

    ours = memopt.optimize(WholeTask(llama()), budget="64MiB", device="cpu", amp="off")
    assert_close(run(ours), run(WholeTask(llama())))


@pytest.mark.parametrize("make", [llama, lora, functools.partial(tiny, "t5")])
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_generate_works_on_a_model_in_training(make, options, device):
    def run(model, loss_of):
        optimizer, seen = (
            torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1),
            [],
        )
        for step in (1, 2):
            batch = {name: value.to(device) for name, value in batch_for(model, step).items()}
            loss_of(model.eval()(**batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.manual_seed(step)
            seen.append(
                model.generate(input_ids=batch["input_ids"], max_new_tokens=4, pad_token_id=0, **options)
            )
        return seen

    model = optimized(make(), device, select=lambda output: output.loss)
    assert_close(run(model, lambda loss: loss), run(make().to(device), lambda output: output.loss))


def test_decoding_needs_few_searches_and_leaves_the_training_plan():
    model, batch = optimized(llama()), batch_for(llama(), 1)
    model(**batch).loss.backward()
    model.generate(batch["input_ids"], max_new_tokens=40, min_new_tokens=40, pad_token_id=0)
    searches = model.report().solver_runs
    model.zero_grad()
    model(**batch).loss.backward()
    assert model.report().solver_runs == searches <= 4


def conversations():
    capitals = {
        "France": "Paris",
        "Japan": "Tokyo",
        "the United Kingdom": "London, on the Thames",
        "Peru": "Lima",
    }
    return [
        {
            "messages": [
                {"role": "user", "content": f"What is the capital of {land}?"},
                {"role": "assistant", "content": f"Ahoy! {city}."},
            ]
        }
        for land, city in capitals.items()
    ]


def test_a_pretrained_chat_model_fine_tunes_in_a_third_of_eagers_memory(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load = functools.partial(hf.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    tokenizer = download(hf.AutoTokenizer.from_pretrained, name)

    def make_trainer(model):
        options = {"eval_strategy": "no", "save_strategy": "no", "learning_rate": 2e-4, "adam_epsilon": 1e-6}
        config = trl.SFTConfig(**trainers.settings(tmp_path, **options))
        return trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(conversations()),
            processing_class=tokenizer,
        )

    eager = download(load, name)
    with memopt.MemoryTracker(eager) as tracker:
        expected = history_of(make_trainer(eager))
    budget = tracker.peak()["cpu"].total_bytes // 3
    del eager

    model = optimized(load(name), budget=budget)
    assert_close(history_of(trainer := make_trainer(model)), expected, 2e-3)
    assert model.report().mode == "planned" and 0 < model.report().peak_bytes <= budget
    trainer.save_model(tmp_path)
    prompt = tokenizer.apply_chat_template(
        conversations()[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = load(tmp_path).generate(**prompt, max_new_tokens=3, do_sample=False)[0, -3:]
    print(f"{model.report().peak_bytes >> 20} of {3 * budget >> 20} MiB: {tokenizer.decode(answer)}")
    assert tokenizer.decode(answer).startswith("Ah")
