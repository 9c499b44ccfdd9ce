"""State that exceeds the host budget, and lives on the disk."""

import contextlib
import copy
import gc
import os
import re
import resource
import signal
import stat
from pathlib import Path

import pytest
import torch
from adapters import from_files, llama, lora, text, trained, tune
from process_memory import reading
from quantized import quantized, without_repacking
from twins import Body, adamw, assert_close, batches, call, mlp, optimize, train

import memopt
from memopt._host_memory import in_file, trim_heap

MIB = 2**20
DATA = text()
WIDE = batches(4, width=512)


def host_budget(room):
    """mem-opt keeps 128 MiB for itself. What planning takes before it measures the process varies."""
    gc.collect()
    trim_heap()
    return reading("VmRSS") + (128 + room) * MIB


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights take 128 MiB."""
    folder = tmp_path_factory.mktemp("base")
    llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=8).save_pretrained(
        folder, max_shard_size="50MB"
    )
    return folder


def from_disk(base, device="cpu", example=DATA[0], **options):
    module = lora(from_files(base))
    return optimize(module, example, device, **{"budget": "24MiB", "host_budget": host_budget(90)} | options)


@pytest.fixture(scope="module")
def expected(base):
    return tune(optimize(lora(from_files(base)), DATA[0]), DATA)


@pytest.fixture
def device(device, base):
    """A host budget counts the whole process, so CUDA's libraries must be loaded before one is chosen."""
    if device == "cuda":
        tune(optimize(lora(from_files(base)), DATA[0], device), DATA[:1], device)
    return device


@pytest.mark.parametrize("options", [{}, {"solver": "sync"}, {"example": None}], ids=str)
def test_frozen_weights_are_read_from_their_own_files(base, expected, device, options):
    model = from_disk(base, device, **options)
    assert_close(tune(model, DATA, device), expected)
    report = model.report()
    assert report.from_disk_bytes > 32 * MIB and report.to_disk_bytes == 0
    assert "home=disk" in model.ir()
    original = from_files(base).model.layers
    for layer, own in zip(original, model.base_model.model.model.layers, strict=True):
        assert own.mlp.up_proj.base_layer.weight.cpu().equal(layer.mlp.up_proj.weight)


def test_other_shapes_and_evaluation(base, device):
    models = from_disk(base, device), optimize(lora(from_files(base)), DATA[0], device)
    shorter = [{name: value[:, :length] for name, value in DATA[0].items()} for length in (5, 9)]
    with torch.no_grad():
        assert_close(*(call(model, shorter[0], device).logits for model in models))
    assert_close(*(tune(model, shorter, device) for model in models))


@pytest.mark.parametrize("room", [90, 200])
def test_generating_after_training_needs_no_more_of_the_host(base, room, device):
    """The cache is tiny, but it is on the host since the arena has the whole budget."""

    def logits_of(model):
        tune(model, DATA[:1], device)
        prompt = DATA[0]["input_ids"][:1].to(device)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.eval().generate(input_ids=prompt, **options).logits

    expected = logits_of(lora(llama().from_pretrained(base)).to(device))
    assert_close(logits_of(from_disk(base, device, host_budget=host_budget(room))), expected, 1e-3)


@pytest.mark.parametrize("has_folder", [False, True])
def test_more_weights_go_to_the_disk_when_a_batch_needs_the_host(base, has_folder, tmp_path):
    """With no recomputation, its activations take about 100 MiB. A changed weight is not its file's."""
    tokens = torch.randint(64, (6, 48), generator=torch.Generator().manual_seed(0))
    data = [DATA[0], DATA[1], DATA[2], {"input_ids": tokens, "labels": tokens}]
    options = {"recompute": "never"} | ({"offload_dir": tmp_path} if has_folder else {})
    if not has_folder:
        in_memory = copy.deepcopy(lora(from_files(base)))
        limited = optimize(in_memory, DATA[0], budget="24MiB", host_budget=host_budget(240), **options)
        with pytest.raises(memopt.Error, match="too little host memory"):
            call(limited, data[-1])
    model = from_disk(base, host_budget=host_budget(240), **options)
    assert model.report().from_disk_bytes == 0
    losses = []
    for each in model, optimize(lora(from_files(base)), DATA[0]):
        each.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.data.mul_(2)
        optimizer = adamw(each)
        for index, batch in enumerate(data * 2):
            (loss := call(each, batch).loss).backward()
            losses.append(loss.item())
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_close(losses[:8], losses[8:])


def test_converted_weights_need_a_folder_and_the_message_comes_first(base, device, tmp_path):
    """At the usual rate, this model amplifies bf16's rounding until eager's own third loss varies by 2%."""
    options = {"amp": "bf16", "budget": "12MiB"}
    with pytest.raises(
        memopt.Error, match=r"too little host memory(.|\n)*offload_dir(.|\n)*raise host_budget to"
    ):
        from_disk(base, device, host_budget=host_budget(40), **options)
    model = from_disk(base, device, host_budget=host_budget(50), offload_dir=tmp_path, **options)
    losses = train(model, DATA[:1] * 3, device, parameters=trained(model), lr=1e-4)
    eager = lora(llama().from_pretrained(base)).to(device)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        expected = train(eager, DATA[:1] * 3, device, parameters=trained(eager), lr=1e-4)
    assert_close(losses, expected, 5e-3)
    assert losses[2] < 0.95 * losses[0]
    assert model.report().from_disk_bytes > 0


def test_the_size_that_a_refusal_names_is_enough(base, expected):
    module = copy.deepcopy(lora(from_files(base)))
    with pytest.raises(memopt.Error, match="too little host memory") as refusal:
        optimize(module, DATA[0], budget="24MiB", host_budget=host_budget(20))
    size = re.search(r"more than (\S+),", str(refusal.value))[1]
    del refusal
    host_budget(0)
    assert_close(tune(optimize(module, DATA[0], budget="24MiB", host_budget=size), DATA), expected)


def test_doubly_quantized_weights_are_read_from_their_own_files(base, tmp_path):
    quantized("fp4, twice", base).save_pretrained(tmp_path)
    models = [without_repacking(lora(from_files(tmp_path, device_map="cpu"))) for _ in range(2)]
    expected = tune(optimize(models.pop(), DATA[0]), DATA)
    model = optimize(models.pop(), DATA[0], budget="10MiB", host_budget=host_budget(56))
    assert model.report().from_disk_bytes > 0
    assert_close(tune(model, DATA), expected)


def test_old_plans_give_way_to_the_host_budget():
    module = lora(llama(num_hidden_layers=24))
    tune(optimize(module, DATA[0]), DATA)
    budget = host_budget(100)
    model = optimize(module, DATA[0], budget="8MiB", host_budget=budget)
    optimizer = adamw(model, trained(model))
    for length in range(3, 36):
        tokens = torch.arange(length)[None]
        tune(model, [{"input_ids": tokens, "labels": tokens}], optimizer=optimizer)
        assert reading("VmRSS") <= budget


def test_a_weight_in_its_own_file_changes_only_with_a_folder(base, tmp_path):
    def double_weights(model):
        for parameter in model.parameters():
            parameter.data.mul_(1 if parameter.requires_grad else 2)
        return tune(model, DATA)

    before = {file: file.stat().st_mtime_ns for file in base.iterdir()}
    model = from_disk(base)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.raises(memopt.Error, match=r"read from the model's own files\nhint: give offload_dir"):
        double_weights(model)
    assert_close(
        double_weights(from_disk(base, offload_dir=tmp_path)), double_weights(lora(from_files(base))), 1e-3
    )
    assert {file: file.stat().st_mtime_ns for file in base.iterdir()} == before


def test_a_file_that_changes_ends_the_run_and_leaves_the_checkpoint(base, device, tmp_path):
    def start():
        model = from_disk(base, device)
        return model, adamw(model, trained(model))

    model, optimizer = start()
    tune(model, DATA[:1], device, optimizer)
    model.save_checkpoint(tmp_path)
    expected = tune(model, DATA[1:], device, optimizer)
    for shard in base.glob("*.safetensors"):
        os.utime(shard, ns=(0, shard.stat().st_mtime_ns + 10**9))
    with pytest.raises(memopt.Error, match=r"safetensors was changed while(.|\n)*last checkpoint"):
        tune(model, DATA, device, optimizer)
    with pytest.raises(memopt.Error, match="was changed while"):
        model.save_checkpoint(tmp_path)
    model, optimizer = start()
    model.load_checkpoint(tmp_path)
    assert_close(tune(model, DATA[1:], device, optimizer), expected, 1e-6)


def with_state_on_disk(folder, device="cpu", **options):
    """Weights and gradients take 32 MiB each, and the moments twice that."""
    module = mlp(depth=32, width=512)
    limits = {"host_budget": host_budget(100), "offload_dir": folder} if folder else {}
    return optimize(module, WIDE[0], device, budget="12MiB", exact=True, **limits | options)


@pytest.mark.parametrize("options", [{}, {"solver": "sync"}], ids=str)
def test_optimizer_state_on_the_disk_gives_the_same_bits(device, tmp_path, options):
    in_memory = with_state_on_disk(None, device)
    expected = train(in_memory, WIDE, device)
    model = with_state_on_disk(tmp_path / "offload", device, **options)
    optimizer = adamw(model)
    assert train(model, WIDE[:2], device, optimizer=optimizer) == expected[:2]
    assert model.report().to_disk_bytes > 8 * MIB
    model.save_checkpoint(tmp_path / "run")
    assert train(model, WIDE[2:], device, optimizer=optimizer) == expected[2:]
    resumed = with_state_on_disk(tmp_path / "offload", device, **options)
    optimizer = adamw(resumed)
    resumed.load_checkpoint(tmp_path / "run")
    assert train(resumed, WIDE[2:], device, optimizer=optimizer) == expected[2:]
    for each in model, resumed:
        assert_close(each.state_dict(), in_memory.state_dict(), 0)


@pytest.mark.parametrize("state", ["full", "8bit"])
def test_unfreezing_and_resuming_with_no_example_carry_the_state_over(tmp_path, state):
    def start(example, **limits):
        module = mlp(depth=32, width=512)
        module[0].requires_grad_(False)
        model = optimize(module, example, budget="12MiB", exact=True, optimizer_state=state, **limits)
        return model, adamw(model)

    def run(limits):
        model, optimizer = start(WIDE[0], **limits())
        losses = train(model, WIDE[:2], optimizer=optimizer)
        model.requires_grad_()
        losses += train(model, WIDE[2:3], optimizer=optimizer)
        model.save_checkpoint(tmp_path / "run")
        del model, optimizer
        model, optimizer = start(None, **limits())
        assert model[1][0].weight.isfinite().all()
        model.requires_grad_().load_checkpoint(tmp_path / "run")
        return losses + train(model, WIDE[2:], optimizer=optimizer)

    assert run(lambda: {"host_budget": host_budget(130), "offload_dir": tmp_path / "offload"}) == run(dict)


def test_weights_give_way_to_activations_that_need_more_of_the_host(base):
    batch = {name: value.repeat(20, 1) for name, value in DATA[0].items()}
    options = {"example": batch, "recompute": "never"}
    ample = from_disk(base, host_budget=None, **options).report()
    assert ample.offloaded_bytes > 80 * MIB
    model = from_disk(base, host_budget=host_budget(ample.offloaded_bytes // MIB + 100), **options)
    assert model.report().from_disk_bytes > 0


def test_the_file_is_private_and_has_no_name(tmp_path):
    def open_files():
        return [link for link in Path("/proc/self/fd").iterdir() if str(tmp_path) in str(link.resolve())]

    model = with_state_on_disk(tmp_path)
    assert not list(tmp_path.iterdir())
    assert {stat.S_IMODE(link.stat().st_mode) for link in open_files()} == {0o600}
    del model
    gc.collect()
    assert not open_files()


def test_a_full_disk_and_a_bad_folder_are_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(memopt.Error, match=r"cannot write .*file: .*\nhint: choose another folder"):
        with_state_on_disk(tmp_path / "file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, limits[1]))
    try:
        with pytest.raises(memopt.Error, match="hint: free some space"):
            with_state_on_disk(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_paged_mode_needs_the_state_on_the_host(tmp_path):
    module = Body(
        lambda m, x, reads: m.net(x) * (m.net[0][0].bias.sum().item() if reads.item() else 1),
        net=mlp(32, 512),
    )
    example = (*WIDE[0], torch.tensor(False))
    model = optimize(module, example, budget="12MiB", host_budget=host_budget(100), offload_dir=tmp_path)
    expected = train(module, [example] * 2)
    optimizer = adamw(model)
    assert_close(train(model, [example], optimizer=optimizer), expected[:1])
    with pytest.raises(memopt.Error, match="too little host memory"):
        model(*WIDE[0], torch.tensor(True))
    assert_close(train(model, [example], optimizer=optimizer), expected[1:])


def test_the_file_of_a_copy_never_has_a_name(tmp_path):
    eager = mlp(depth=1, width=1024)
    os.utime(tmp_path, ns=(0, 0))
    values = in_file(eager[0][0].weight.detach().t(), str(tmp_path))
    assert values.equal(eager[0][0].weight.t())
    assert tmp_path.stat().st_mtime_ns == 0  # A name would have changed the folder.


def test_a_tilde_is_the_home_folder(base, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    from_files(base, dtype=torch.bfloat16, offload_dir="~/loaded")
    with_state_on_disk(Path("~/state"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["loaded", "state"]


@contextlib.contextmanager
def copying_within(budget):
    """A whole copy of `base` would take most of the 128 MiB that mem-opt leaves for other things."""
    trim_heap()
    room = max(budget - 128 * MIB - reading("VmRSS"), 0)
    before = reading("RssAnon")
    yield
    assert reading("RssAnon") - before < room + 32 * MIB


def test_saving_needs_no_copy_in_memory(base, tmp_path):
    budget = host_budget(80)
    model = optimize(from_files(base), DATA[0], infer=True, budget="24MiB", host_budget=budget)
    with copying_within(budget):
        model.save_pretrained(tmp_path)
    assert_close(from_files(tmp_path).state_dict(), from_files(base).state_dict(), 0)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_static_module_that_does_not_fit_lies_in_files_and_merges(base, quantize):
    original = lora(from_files(base))
    budget = host_budget(150)
    model = optimize(original, DATA[0], budget="24MiB", quantize=quantize, host_budget=budget)
    with copying_within(budget):
        module = model.static_module()
    merged = module.merge_and_unload()
    expected = (
        optimize(lora(from_files(base)), None, quantize=quantize).static_module()
        if quantize
        else lora(from_files(base))
    )
    assert_close(merged.state_dict(), expected.merge_and_unload().state_dict(), 0)
