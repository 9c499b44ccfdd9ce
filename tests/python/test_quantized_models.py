"""Models that bitsandbytes or torchao has quantized, and fp8 ones, do what they do eagerly."""

import copy
import gc
import io
import json
import subprocess
import sys
import weakref
import zlib
from pathlib import Path

import bitsandbytes as bnb
import pytest
import quantized
import safetensors.torch
import torch
import torchao.quantization as ao
import transformers
from bitsandbytes.nn.parametrize import Bnb4bitParametrization, replace_parameter_4bit
from quantized import BITSANDBYTES, TORCHAO, token_batches, with_lora, without_repacking
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.integrations.finegrained_fp8 import FP8Embedding
from twins import MODES, Body, adamw, assert_close, batches, call, optimize, seed, train

import memopt

DATA = token_batches()
WIDTH = 256
ROWS = batches(2, width=WIDTH)

pytestmark = pytest.mark.filterwarnings("ignore:Merge lora module", "ignore:.*get_apply_tensor_subclass")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    quantized.llama().save_pretrained(made := tmp_path_factory.mktemp("llama"))
    return made


def evaluate(model, device, batch=DATA[0]):
    with torch.no_grad():
        result = call(model.eval(), batch, device)
    model.train()
    return getattr(result, "logits", result)


def plain_tensors(state):
    """Inner tensors take the place of a torchao tensor. Each key tells the classes and the type."""
    found = {}
    for name, value in state.items():
        if hasattr(value, "__tensor_flatten__"):
            names = value.__tensor_flatten__()[0]
            found |= plain_tensors({f"{name}, {type(value)}, {each}": getattr(value, each) for each in names})
        else:
            found[f"{name}, {value.dtype}"] = value
    return found


def unpacked(state):
    """Packed bits may read as a NaN."""
    return {name: value.double().nan_to_num() for name, value in plain_tensors(state).items()}


def assert_same_values(state, expected):
    assert list(state) == list(expected)
    assert_close(unpacked(state), unpacked(expected))


@pytest.mark.parametrize("name", [*BITSANDBYTES, *TORCHAO])
def test_lora_trains_evaluates_saves_and_merges(name, folder, device, tmp_path):
    eager, original = (with_lora(quantized.quantized(name, folder, device)) for _ in range(2))
    model = optimize(original, DATA[0], device)
    assert model.get_nb_trainable_parameters() == eager.get_nb_trainable_parameters()

    assert_close(train(model, DATA, device), train(eager, DATA, device))
    # LLM.int8 picks outliers by their values, except in training on the CPU.
    assert model.report().mode == ("paged" if (name, device) == ("8 bits", "cuda") else "planned")
    assert_close(evaluate(model, device), evaluate(eager, device))
    assert_same_values(model.state_dict(), eager.state_dict())
    assert_same_values(
        original.state_dict(), with_lora(quantized.quantized(name, folder, device)).state_dict()
    )

    model.save_pretrained(tmp_path)
    reloaded = quantized.quantized(name, folder, device)
    reloaded = type(original).from_pretrained(reloaded, tmp_path)
    assert_close(evaluate(reloaded, device), evaluate(eager, device))

    # A difference in the last digit of an adapter could decide how a merged weight is rounded.
    eager.load_state_dict(
        {key: value for key, value in model.state_dict().items() if "lora" in key}, strict=False
    )
    merged = model.static_module().merge_and_unload()
    for layer in eager.cpu().modules():
        if isinstance(layer, bnb.nn.Linear8bitLt):  # Only its own `to` moves its state.
            layer.to("cpu")
    assert_close(evaluate(merged, "cpu"), evaluate(eager.merge_and_unload(), "cpu"))


@pytest.mark.parametrize("name", ["fp4, twice", "8 bits", "int8"])
def test_save_pretrained_writes_a_quantized_model(name, folder, device, tmp_path):
    eager = quantized.quantized(name, folder, device)
    optimize(eager, None, device, infer=True).save_pretrained(tmp_path)
    assert_same_values(quantized.load(tmp_path, device).state_dict(), eager.state_dict())


def test_dora_reads_the_quantized_weight(folder, device):
    eager, original = (with_lora(quantized.quantized("nf4", folder, device), use_dora=True) for _ in range(2))
    model = optimize(original, DATA[0], device)
    assert_close(train(model, DATA, device), train(eager, DATA, device))
    assert_same_values(model.state_dict(), eager.state_dict())


def test_an_fp8_checkpoint_trains(device, tmp_path):
    quantized.save_in_fp8(tmp_path)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    eager, original = (with_lora(quantized.load(tmp_path, device, **options)) for _ in range(2))
    assert_close(train(optimize(original, DATA[0], device), DATA, device), train(eager, DATA, device))


def by_torchao(config):
    def make():
        ao.quantize_(layer := nn.Linear(WIDTH, WIDTH), config())
        return layer

    return make


def torchao_nf4():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach()), requires_grad=False)
    return layer


def parametrized():
    replace_parameter_4bit(layer := nn.Linear(WIDTH, WIDTH), "weight", compress_statistics=True)
    return layer


def plain_fp8():
    table = FP8Embedding(WIDTH, WIDTH)
    table.weight.data = torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn)
    table.weight_scale.data.uniform_(0.02, 0.05)
    return Body(lambda self, x: x @ self.table(torch.arange(WIDTH, device=x.device)), table=table)


LAYERS = {
    "4 bits": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4"),
    "4 bits, stored as floats": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, quant_storage=torch.float32),
    "4 bits, parametrized": parametrized,
    "8 bits": lambda: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False),
    **{f"torchao {name}": by_torchao(config) for name, config in TORCHAO.items()},
    "torchao nf4": torchao_nf4,
    "fp8": plain_fp8,
}


def stack(make, device="cpu", depth=2, number=0):
    """Quantized layers, through which the first layer gets its gradient."""
    seed(number)
    layers = nn.Sequential(*(make() for _ in range(depth))).requires_grad_(False)
    ends = [nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)]
    for part in layers.modules():
        if isinstance(part, Bnb4bitParametrization):  # Its scales would stay on the host.
            part.quant_state.to(device)
    return without_repacking(nn.Sequential(*ends, layers).to(device))


@MODES
@pytest.mark.parametrize("name", ["4 bits", "8 bits", "torchao int8", "torchao nf4", "fp8"])
def test_weights_larger_than_the_budget_stream_through_it(name, mode, device):
    eager, original = (stack(LAYERS[name], device, depth=12) for _ in range(2))
    with pytest.raises(memopt.BudgetError) as small:
        optimize(stack(LAYERS[name], device), ROWS[0], device, mode=mode, budget=1024)
    # Two layers need this much, and ten more get a third of their size on top.
    budget = small.value.minimum_bytes + 10 * WIDTH * WIDTH // 6
    model = optimize(original, ROWS[0], device, mode=mode, budget=budget)
    assert_close(train(model, ROWS, device), train(eager, ROWS, device))
    assert 0 < model.report().peak_bytes <= budget


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_has_the_weights_and_their_scales(name, device, tmp_path):
    eager = stack(LAYERS[name], device)
    first, second = (optimize(stack(LAYERS[name], device, number=each), None, device) for each in (0, 1))
    optimizers = [adamw(each) for each in (first, second, eager)]
    train(first, ROWS, device, optimizer=optimizers[0])
    train(eager, ROWS, device, optimizer=optimizers[2])
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    assert_close(
        train(second, ROWS, device, optimizer=optimizers[1]),
        train(eager, ROWS, device, optimizer=optimizers[2]),
    )
    assert_same_values(second.state_dict(), eager.state_dict())


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_no_checkpoint_is_made_of_weights_that_merging_has_replaced(name, folder, tmp_path):
    model, eager = (with_lora(quantized.quantized(name, folder)) for _ in range(2))
    model = optimize(model, DATA[0])
    model.save_checkpoint(tmp_path)
    for one in (model, eager):
        one.merge_adapter()
    with pytest.raises(memopt.Error, match=r"q_proj\.base_layer\.weight.* has been replaced"):
        model.save_checkpoint(tmp_path)
    assert_close(evaluate(model, "cpu"), evaluate(eager, "cpu"))
    assert_same_values(model.state_dict(), eager.state_dict())


def rewrite_checkpoint(folder, version, keeps):
    """Keeps only the model's tensors that `keeps` accepts. The checkpoint reference defines checksums."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    file = folder / manifest["model"]["file"]
    kept = {name: value for name, value in safetensors.torch.load(file.read_bytes()).items() if keeps(name)}
    file.write_bytes(data := safetensors.torch.save(kept))
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    sums = [zlib.crc32(kept[name].numpy().tobytes()).to_bytes(4, "little") for name in sorted(kept)]
    manifest["model"]["checksum"] = zlib.crc32(header + b"".join(sums))
    manifest["version"] = version
    del manifest["checksum"]
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["4 bits", "4 bits, stored as floats", "4 bits, parametrized", "8 bits"])
def test_an_earlier_checkpoint_leaves_a_model_its_own_scales(name, device, tmp_path):
    eager = stack(LAYERS[name], device)
    first, second = (optimize(stack(LAYERS[name], device), None, device) for _ in range(2))
    for each in (first, eager):
        train(each, ROWS, device)
    first.save_checkpoint(tmp_path)

    rewrite_checkpoint(tmp_path, 3, lambda key: "quant_state" not in key and "SCB" not in key)
    with pytest.raises(memopt.Error, match="it has no"):
        second.load_checkpoint(tmp_path)
    rewrite_checkpoint(tmp_path, 1, lambda key: True)
    second.load_checkpoint(tmp_path)
    assert_close(evaluate(second, device, ROWS[0]), evaluate(eager, device, ROWS[0]))

    rewrite_checkpoint(tmp_path, 1, lambda key: key != "2.0.bias")
    with pytest.raises(memopt.Error, match=r"it has no 2\.0\.bias"):
        second.load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["8 bits", "torchao int4", "torchao nf4", "fp8"])
def test_a_state_dict_goes_through_a_file_and_back(name, device):
    eager, other = stack(LAYERS[name], device), stack(LAYERS[name], device, number=1)
    model = optimize(stack(LAYERS[name], device), None, device)
    torch.save(model.state_dict(), file := io.BytesIO())
    copied = copy.deepcopy(model.state_dict())
    model.load_state_dict(other.state_dict())
    assert_close(evaluate(model, device, ROWS[0]), evaluate(other, device, ROWS[0]))
    assert_same_values(copied, eager.state_dict())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_close(evaluate(model, device, ROWS[0]), evaluate(eager, device, ROWS[0]))


@pytest.mark.parametrize("name", ["4 bits, stored as floats", "torchao int8"])
def test_another_type_leaves_what_is_quantized_as_it_is(name, device):
    eager = stack(LAYERS[name], device)
    model = optimize(eager, ROWS[0], device, amp="bf16")
    for state in (
        model.state_dict(dtype=torch.bfloat16),
        model.static_module(dtype=torch.bfloat16).state_dict(),
    ):
        assert state["0.weight"].dtype == torch.bfloat16
        pair = [
            {key: one[key] for key in one if key.startswith("2.0.weight")}
            for one in (state, eager.state_dict())
        ]
        assert_close(*map(unpacked, pair), tolerance=0)


@pytest.mark.parametrize("name", ["4 bits", "4 bits, parametrized", "8 bits", "torchao int8"])
def test_weights_and_scales_are_held_once_and_go_with_the_model(name, device):
    original = stack(LAYERS[name], device)
    expected = original(ROWS[0][0].to(device)).detach()
    state = original.state_dict()
    storages = [weakref.ref(each.untyped_storage()) for each in plain_tensors(state).values()]
    model = optimize(original, ROWS[0], device)
    del original, state
    gc.collect()
    assert not any(each() is not None for each in storages)
    assert_close(model(*ROWS[0]), expected)
    assert "outside" not in model.ir()  # No tensor is copied in with each call.
    weight = weakref.ref(next(model[2].parameters()))
    del model
    gc.collect()
    assert weight() is None


def test_outliers_that_the_example_lacks_are_found(device):
    def make():
        return bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0)

    eager, model = stack(make, device), optimize(stack(make, device).eval(), ROWS[0], device, infer=True)
    large = (ROWS[1][0] * 10,)
    assert_close(evaluate(model, device, large), evaluate(eager, device, large))
    assert eager[2][0].state.idx.numel() > 0


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_bias_may_have_another_type_than_the_layer_computes_in(is_trained, device):
    def make():
        module = stack(lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, compute_dtype=torch.bfloat16), device)
        module[2][0].bias.requires_grad_(is_trained)
        return module

    eager, model = make(), optimize(make(), ROWS[0], device)
    results = [call(one, ROWS[0], device) for one in (model, eager)]
    for result in results:
        result.sum().backward()
    assert_close(*results)
    assert_close(
        *([each.grad.float() for each in one.parameters() if each.requires_grad] for one in (model, eager))
    )


def test_a_model_that_was_repacked_for_the_cpu_runs_and_saves():
    eager = nn.Sequential(LAYERS["4 bits"]()).to("cpu").eval().requires_grad_(False)
    expected = eager(*ROWS[0])
    model = optimize(eager, ROWS[0], infer=True)
    assert_same_values(model.state_dict(), eager.state_dict())
    assert_close(model(*ROWS[0]), expected)


def test_evaluation_on_the_cpu_leaves_4_bit_weights_trainable():
    eager, original = stack(LAYERS["4 bits"]), stack(LAYERS["4 bits"])
    for layer in original[2]:
        layer.support_avx512bf16_for_cpu = True
    model = optimize(original, ROWS[0])
    assert_close(*([evaluate(one, "cpu", ROWS[0]), train(one, ROWS)] for one in (model, eager)))


@pytest.mark.parametrize("name", ["8 bits", "torchao int8"])
def test_a_static_model_trains(name, device):
    model = optimize(stack(LAYERS[name], device), ROWS[0], device, static=True)
    assert_close(train(model, ROWS, device), train(stack(LAYERS[name], device), ROWS, device))


def test_a_static_model_generates_only_without_a_cache(device):
    eager = quantized.llama().to(device).eval()
    model, prompt = optimize(eager, None, device, static=True), DATA[0]["input_ids"].to(device)
    with pytest.raises(memopt.Error, match="use_cache=False"):
        model.generate(prompt, max_new_tokens=2)
    assert_close(*(one.generate(prompt, max_new_tokens=2, use_cache=False) for one in (model, eager)))


def test_a_quantized_tensor_cannot_be_trained():
    module = stack(LAYERS["torchao nf4"])
    model = optimize(module, ROWS[0])
    for one in (module, model):
        one[2][0].weight.requires_grad_()
    with pytest.raises(memopt.Error, match=r"2\.0\.weight, a NF4Tensor, requires a gradient"):
        optimize(module, ROWS[0])
    with pytest.raises(memopt.Error, match="NF4Tensor requires a gradient"):
        model(*ROWS[0])


class Scaled(torch.Tensor):
    """A quantized tensor that acts in `__torch_dispatch__` alone. Its values may be such a tensor again."""

    @staticmethod
    def __new__(cls, values, scale):
        made = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=scale.dtype, device=scale.device
        )
        made.packed, made.scale = values, scale
        return made

    def __tensor_flatten__(self):
        return ["packed", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["packed"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op.is_view:
            return Scaled(op(args[0].packed, *args[1:]), args[0].scale)
        return op(*tree_map_only(Scaled, lambda each: each.packed * each.scale, args), **kwargs or {})


@MODES
def test_a_subclass_that_dispatches_runs_within_the_budget(mode, device):
    def make():
        values = torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8).to(device)
        weight = Scaled(Scaled(values, torch.tensor(0.1, device=device)), torch.tensor(0.05, device=device))
        return Body(lambda self, x: x @ self.weight.t(), weight=nn.Parameter(weight, requires_grad=False))

    def build():
        seed()
        return (
            nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))
            .to(device)
            .extend(make() for _ in range(24))
        )

    budget = 20 * WIDTH * WIDTH
    model = optimize(build(), ROWS[0], device, mode=mode, budget=budget)
    assert_close(train(model, ROWS, device), train(build(), ROWS, device))
    assert 0 < model.report().peak_bytes <= budget
    assert mode == "paged" or "output1" not in model.ir()  # No weight leaves the plan as a result.


def test_torchao_quantizes_embeddings_and_activations(device):
    seed()
    eager = nn.Sequential(nn.Embedding(64, WIDTH), nn.Linear(WIDTH, WIDTH)).to(device)
    ao.quantize_(eager, TORCHAO["int4"](), lambda layer, _: isinstance(layer, nn.Embedding))
    ao.quantize_(eager, ao.Int8DynamicActivationInt8WeightConfig())
    tokens = (DATA[0]["input_ids"],)
    model = optimize(eager, tokens, device, infer=True)
    assert_close(evaluate(model, device, tokens), evaluate(eager, device, tokens))
    # On a GPU, torchao searches the text of its input's `repr`.
    assert model.report().mode == ("planned" if device == "cpu" else "paged")


def test_two_ranks_gather_the_scales(child_environment, tmp_path):
    script, environment = Path(__file__).with_name("sharded_quantized.py"), {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, script, str(rank), tmp_path / "meeting"] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, env=child_environment | environment) for command in commands]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_a_pretrained_quantized_model_trains_in_half_of_eagers_peak(name):
    path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(path)(text)["input_ids"])
    data = [{"input_ids": each, "labels": each} for each in tokens[: 3 * 128].view(3, 2, 64)]

    def make():
        base = quantized.quantized(name, path, dtype=torch.float32)
        return with_lora(base, target_modules="all-linear", init_lora_weights=True)

    with memopt.MemoryTracker(eager := make()) as tracker:
        expected = train(eager, data, lr=1e-3)
    peak = tracker.peak()["cpu"].total_bytes
    model = optimize(make(), data[0], budget=140 << 20)
    assert_close(train(model, data, lr=1e-3), expected)
    print(f"{name}: eager {peak >> 20} MiB, mem-opt {model.report().peak_bytes >> 20} MiB")
    assert model.report().mode == "planned" and 2 * model.report().peak_bytes < peak
