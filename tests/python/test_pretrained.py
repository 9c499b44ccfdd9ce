"""Weights that come from files, or that a module does not have yet."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
import transformers as hf
from adapters import SIZES, from_files, llama, lora, size_of, text, trained, tune
from process_memory import forget_peak, reading
from twins import MODES, adamw, assert_close, assert_same_state, batches, call, mlp, optimize, seed, train

import memopt
from memopt._host_memory import trim_heap

DATA = text()
EXAMPLES = pytest.mark.parametrize("example", [DATA[0], None], ids=["example", "no_example"])


@pytest.fixture
def base(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base", max_shard_size="100KB")
    return tmp_path / "base"


def plainly(folder, **kwargs):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **kwargs)


@MODES
@EXAMPLES
def test_all_weights_train_as_eagerly(base, device, mode, example):
    model, eager = (
        optimize(from_files(base).train(), example, device, mode=mode),
        plainly(base).train().to(device),
    )
    assert_close(tune(model, DATA, device), tune(eager, DATA, device))
    assert_same_state(model, eager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrap", [lora, torch.nn.Module.train])
def test_mixed_precision_has_the_bits_of_a_model_in_memory(base, device, dtype, wrap):
    models = [
        optimize(wrap(load(base, dtype=dtype)), DATA[0], device, amp="bf16") for load in (from_files, plainly)
    ]
    assert tune(models[0], DATA, device) == tune(models[1], DATA, device)
    assert_close(models[0].state_dict(), models[1].state_dict(), 0)


def test_it_is_an_ordinary_module_and_changes_to_it_count(base):
    before = {file: file.read_bytes() for file in base.iterdir()}
    modules = from_files(base), plainly(base)
    for module in modules:
        module.model.layers[0].mlp.up_proj.weight.data[3, 5] = 7
        module.model.norm.weight.data.numpy()[:] *= 2
    model = optimize(modules[0], None, infer=True)
    modules[0].lm_head.weight.data.zero_()
    assert_same_state(model, modules[1])
    assert {file: file.read_bytes() for file in base.iterdir()} == before


def test_experts_that_loading_joins_are_not_in_a_checkpoint(tmp_path):
    seed()
    config = hf.MixtralConfig(**SIZES, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=8)
    hf.MixtralForCausalLM(config).save_pretrained(tmp_path / "base")
    modules = from_files(tmp_path / "base", offload_dir=tmp_path / "spill"), plainly(tmp_path / "base")
    for module in modules:
        module.requires_grad_(False).model.norm.requires_grad_()
    model = optimize(modules[0], DATA[0])
    assert_close(tune(model, DATA), tune(modules[1], DATA))
    model.save_checkpoint(tmp_path / "run")
    assert size_of(tmp_path / "run") < size_of(tmp_path / "base") / 20
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_diffusers_model(tmp_path, dtype):
    seed()
    kind = diffusers.AutoencoderKL
    kind(block_out_channels=(32,)).save_pretrained(tmp_path / "base")
    module = memopt.load_pretrained(kind, tmp_path / "base", torch_dtype=dtype)
    model = optimize(module, None, infer=True)
    assert_same_state(model, kind.from_pretrained(tmp_path / "base", torch_dtype=dtype))
    model.save_checkpoint(tmp_path / "run")
    assert size_of(tmp_path / "run") < size_of(tmp_path / "base") / 10


class TestCheckpoint:
    @staticmethod
    def start(module, example=DATA[0], **options):
        model = optimize(lora(module), example, **options)
        return model, adamw(model, trained(model))

    @EXAMPLES
    @pytest.mark.parametrize("load", [from_files, plainly])
    def test_it_names_frozen_weights_and_resumes(self, base, tmp_path, example, load):
        model, optimizer = self.start(from_files(base), amp="bf16")
        tune(model, DATA, optimizer=optimizer)
        model.save_checkpoint(tmp_path / "run")
        (weights,) = (tmp_path / "run").glob("model-*")
        assert all("lora_" in name or "inv_freq" in name for name in safetensors.torch.load_file(weights))
        resumed, its_optimizer = self.start(load(base), example, amp="bf16")
        resumed.load_checkpoint(tmp_path / "run")
        assert tune(resumed, DATA, optimizer=its_optimizer) == tune(model, DATA, optimizer=optimizer)

    def test_other_frozen_weights_are_refused(self, base, tmp_path):
        self.start(from_files(base))[0].save_checkpoint(tmp_path / "run")
        other = plainly(base)
        other.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1
        model, _ = self.start(other)
        with pytest.raises(memopt.Error, match=r"trained with another .*layers\.1\.mlp\.up_proj"):
            model.load_checkpoint(tmp_path / "run")

    def test_it_holds_a_frozen_weight_that_was_changed_and_undoes_a_later_change(self, base, tmp_path):
        model, _ = self.start(from_files(base))
        layer = model.base_model.model.model.layers[0]
        layer.input_layernorm.weight.data.fill_(3)
        model.save_checkpoint(tmp_path / "run")
        layer.post_attention_layernorm.weight.data.fill_(5)
        layer.input_layernorm.weight.data.fill_(5)
        model.load_checkpoint(tmp_path / "run")
        assert layer.input_layernorm.weight[0] == 3 and layer.post_attention_layernorm.weight[0] == 1

    def test_a_named_weight_that_has_been_trained_since_starts_afresh(self, base, tmp_path):
        def go_back(load):
            model = optimize(lora(load(base, dtype=torch.bfloat16)), DATA[0], amp="bf16")
            model.save_checkpoint(tmp_path / load.__name__)
            model.requires_grad_()
            optimizer = adamw(model)
            tune(model, DATA, optimizer=optimizer)
            model.load_checkpoint(tmp_path / load.__name__)
            return tune(model, DATA, optimizer=optimizer)

        assert go_back(from_files) == go_back(plainly)

    def test_a_run_is_saved_although_a_file_with_its_fp32_digits_has_changed(self, base, tmp_path):
        notices = []
        model, optimizer = self.start(from_files(base), amp="bf16", notice=notices.append)
        for shard in base.glob("*.safetensors"):
            os.utime(shard, ns=(0, 0))
        model.save_checkpoint(tmp_path / "run")
        assert "has changed" in notices[-1]
        resumed, its_optimizer = self.start(
            llama(tie_word_embeddings=True, initializer_range=1.0), amp="bf16"
        )
        resumed.load_checkpoint(tmp_path / "run")
        assert tune(resumed, DATA, optimizer=its_optimizer) == tune(model, DATA, optimizer=optimizer)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_it_holds_the_weights_whose_files_are_gone(self, base, tmp_path, dtype):
        model, _ = self.start(from_files(base, dtype=dtype))
        for file in base.glob("*.safetensors"):
            file.unlink()
        model.save_checkpoint(tmp_path / "run")
        (weights,) = (tmp_path / "run").glob("model-*")
        saved = safetensors.torch.load_file(weights)
        assert all(saved[name].equal(value) for name, value in model.named_parameters())


class TestBadFiles:
    @pytest.mark.parametrize("damage", ["missing", "is truncated", "damaged"])
    def test_a_bad_shard_is_named(self, base, damage):
        shard = sorted(base.glob("*.safetensors"))[1]
        contents = shard.read_bytes()
        shard.unlink()
        if damage != "missing":
            shard.write_bytes(
                contents[:-100] if damage == "is truncated" else contents[:8] + b"?" + contents[9:]
            )
        with pytest.raises(memopt.Error, match=damage) as caught:
            from_files(base)
        assert shard.name in str(caught.value) and "hint: " in str(caught.value)

    @pytest.mark.parametrize("contents", ["{", "[]", "{}", '{"metadata": {}, "weight_map": 1}'])
    def test_a_damaged_index_is_named(self, base, contents):
        (base / "model.safetensors.index.json").write_text(contents)
        with pytest.raises(memopt.Error, match=r"index\.json is damaged.*\nhint: "):
            from_files(base)

    @pytest.mark.parametrize("subfolder", ["", "part"])
    def test_a_bad_shard_in_the_hubs_cache_is_named(self, base, tmp_path, subfolder):
        repository, commit = tmp_path / "models--me--tiny", "a" * 40
        folder = shutil.copytree(base, repository / "snapshots" / commit / subfolder)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        where = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": subfolder}
        assert_same_state(from_files("me/tiny", **where), plainly(base))
        os.truncate(shard := sorted(folder.glob("*.safetensors"))[1], 5000)
        with pytest.raises(memopt.Error, match=f"{shard.name} is damaged"):
            from_files("me/tiny", **where)

    def test_a_bad_file_of_a_pipeline_is_named(self, tmp_path):
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        unet = diffusers.UNet2DModel(block_out_channels=(32,), **blocks)
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
        os.truncate(next(tmp_path.glob("unet/*.safetensors")), 50000)
        with pytest.raises(memopt.Error, match=r"unet/.*safetensors is damaged"):
            memopt.load_pretrained(diffusers.DDPMPipeline, tmp_path)

    @EXAMPLES
    def test_a_shard_that_is_cut_short_after_loading(self, base, example):
        module = from_files(base)
        with pytest.raises(memopt.Error, match="was changed while"):
            model = None if example else optimize(module, None)
            os.truncate(sorted(base.glob("*.safetensors"))[1], 100)
            call(model or optimize(module, example), DATA[0])


class TestMetaDevice:
    @EXAMPLES
    @pytest.mark.parametrize("options", [{}, {"amp": "bf16"}, {"mode": "paged"}], ids=str)
    def test_a_module_is_filled_shard_by_shard(self, tmp_path, device, example, options):
        llama().save_pretrained(tmp_path, max_shard_size="100KB")
        with accelerate.init_empty_weights():
            empty = llama()
        model = optimize(empty, example, device, **options)
        for shard in tmp_path.glob("*.safetensors"):
            with pytest.raises(memopt.Error, match=r"cannot run the model: .* no data"):
                call(model, DATA[0], device)
            model.load_state_dict(safetensors.torch.load_file(shard), strict=False)
        assert_close(
            tune(model, DATA, device), tune(optimize(llama(), example, device, **options), DATA, device), 1e-6
        )

    def test_a_tensor_is_read_only_once_all_of_it_has_a_value(self, tmp_path):
        with accelerate.init_empty_weights():
            empty = llama()
        model = optimize(empty, None)
        for use in (
            model.static_module,
            lambda: model.save_pretrained(tmp_path),
            model.lm_head.weight.data[0].zero_,
        ):
            with pytest.raises(memopt.Error, match="no data"):
                use()
        seed()
        torch.nn.init.normal_(model.lm_head.weight)
        seed()
        assert model.lm_head.weight.equal(torch.empty(model.lm_head.weight.shape).normal_())

    def test_a_buffer_that_no_file_holds_is_named(self):
        with torch.device("meta"):
            empty = llama()
        model = optimize(empty, DATA[0])
        model.load_state_dict(llama().state_dict())
        with pytest.raises(memopt.Error, match="inv_freq"):
            call(model, DATA[0])

    @pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script])
    def test_a_checkpoint_fills_it(self, tmp_path, convert):
        data = batches()
        full = optimize(convert(mlp()), data[0])
        full.save_checkpoint(tmp_path / "full")
        with torch.device("meta"):
            empty = mlp()
        model = optimize(convert(empty), data[0])
        with pytest.raises(memopt.Error, match="cannot save a checkpoint"):
            model.save_checkpoint(tmp_path / "full")
        model.load_checkpoint(tmp_path / "full")
        assert train(model, data) == train(full, data)


def test_quantizing_on_load_takes_little_more_than_the_quantized_weights(tmp_path):
    llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=16).save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = plainly(tmp_path, quantization_config=config, device_map="cpu")
    trim_heap()
    before = forget_peak()
    module = from_files(tmp_path, quantization_config=config, device_map="cpu")
    assert reading("VmHWM") - before < size_of(tmp_path) * 3 / 4
    assert reading("VmRSS") - before < size_of(tmp_path) / 4
    assert_close(module.state_dict(), expected.state_dict(), 0)


def test_host_memory_holds_the_weights_at_most_once(child_environment, tmp_path):
    command = [sys.executable, Path(__file__).with_name("host_peaks.py"), tmp_path]
    done = subprocess.run(command, env=child_environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.count("peaks at") == 5
