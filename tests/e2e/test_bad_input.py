"""Bad input gets one short message that names the cause, and the right exit status."""

import re
import shutil
import zipfile
from dataclasses import replace

import pytest
import torch
from catalog import case, classifier
from tool import AMPLE, FAILED, USAGE, mem_opt, on_cpu


def write_foreign_archive(path, _):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes/readme.txt", "no model here")


BAD_FILES = {
    "missing": lambda path, good: None,
    "empty": lambda path, good: path.touch(),
    "folder": lambda path, good: path.mkdir(),
    "truncated": lambda path, good: path.write_bytes(good.read_bytes()[: good.stat().st_size // 2]),
    "text": lambda path, good: path.write_text("These are not the weights.\n" * 20),
    "foreign_archive": write_foreign_archive,
}


def refusal(model, *flags):
    run = on_cpu("train", model, AMPLE, "--steps", 2, *flags)
    message = run.refused(FAILED)
    assert run.json["error"]
    return message


@pytest.mark.parametrize("kind", BAD_FILES)
@pytest.mark.parametrize("role", ["path", "inputs"])
def test_bad_file_is_named(role, kind, tmp_path):
    model, bad = case("dropout"), tmp_path / "bad.pt"
    BAD_FILES[kind](bad, getattr(model, role))
    assert "bad.pt" in refusal(replace(model, **{role: bad}))


def test_state_dict_is_not_taken_for_a_model(tmp_path):
    model, weights = case("dropout"), tmp_path / "weights.pt"
    torch.save(dict(model.load().state_dict()), weights)
    assert "TorchScript" in refusal(replace(model, path=weights))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        pytest.param(lambda x, y: [(x,)], "input|argument", id="too_few"),
        pytest.param(lambda x, y: [(x, y, y)], "input|argument", id="too_many"),
        pytest.param(lambda x, y: [(x[:, :100], y)], "100", id="wrong_shape"),
        pytest.param(lambda x, y: [(x, y), (x[:, :100], y)], "100", id="wrong_shape_later"),
        pytest.param(lambda x, y: [(x.long(), y)], "type", id="wrong_type"),
        pytest.param(lambda x, y: [{"x": x, "labels": y}], r"labels|\by\b", id="wrong_name"),
        pytest.param(lambda x, y: [], "empty|no batch", id="no_batches"),
    ],
)
def test_inputs_that_do_not_fit_the_model_are_refused(spoil, cause, tmp_path):
    model, inputs = case("dropout"), tmp_path / "spoiled.pt"
    torch.save(spoil(*model.batches("cpu")[0]), inputs)
    assert re.search(cause, refusal(replace(model, inputs=inputs)).replace(str(inputs), ""))


def test_training_needs_a_scalar_loss(tmp_path):
    assert "loss" in refusal(classifier(tmp_path, labelled=False)).replace(str(tmp_path), "")


def test_too_little_host_memory_is_reported():
    model = case("llama")
    run = on_cpu("train", model, model.eager_bytes // 3, "--steps", 1, "--host-budget", "64KiB")
    assert "host" in run.refused(FAILED)


def test_unwritable_destination_is_named(tmp_path):
    assert "absent" in refusal(case("dropout"), "--save", tmp_path / "absent" / "trained.pt")


def copied(model, folder):
    return replace(
        model,
        path=shutil.copy(model.path, folder / "model.pt"),
        inputs=shutil.copy(model.inputs, folder / "batches.pt"),
    )


@pytest.mark.parametrize(
    "words",
    [
        "train --steps=1 --save new.pt --report new.pt",
        "train --steps=1 --save new.pt --timeline link/new.pt",
        "train --steps=1 --save new --checkpoint new/",
        "train --steps=1 --save batches.pt",
        "train --steps=1 --report link/model.pt",
        "optimize -o new.pt --emit-ir ./new.pt",
        "optimize --emit-ir new.mir --emit-logical-ir new.mir",
        "run -o model.pt",
    ],
)
def test_no_file_is_written_over_another(words, tmp_path, monkeypatch):
    model = copied(case("dropout"), tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    command, *flags = words.split()

    assert f"and {flags[-2]} both name" in on_cpu(command, model, AMPLE, *flags).refused(USAGE)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_a_model_may_be_trained_in_place_and_devices_may_be_shared(tmp_path):
    original = case("dropout")
    model = copied(original, tmp_path)
    discarded = ("--report", "/dev/null", "--timeline", "/dev/null")
    on_cpu("train", model, AMPLE, "--steps", 2, "--save", model.path, *discarded).succeeded()
    assert not torch.equal(next(model.load().parameters()), next(original.load().parameters()))


@pytest.mark.parametrize(
    "flags",
    ["--budget lots", "--budget -1GiB", "--amp fp8", "--solver best", "--accumulate 0", "--no-such-flag"],
)
def test_bad_flag_is_a_usage_error(flags):
    flag, *_ = words = flags.split()
    budget = [] if flag == "--budget" else ["--budget", AMPLE]
    assert flag in mem_opt("train", *case("dropout").arguments, "--steps", 1, *budget, *words).refused(USAGE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused():
    run = mem_opt("train", *case("dropout").arguments, "--budget", AMPLE, "--steps", 1, "--device", "cuda")
    assert re.search("CUDA|GPU", run.refused(FAILED))


def test_a_bad_later_batch_does_not_lose_the_finished_steps(tmp_path):
    model = case("tied_weights")
    batches = torch.load(model.inputs)
    batches[2][0][0, 0] = 10**6
    torch.save(batches, tmp_path / "batches.pt")
    flags = ("--budget", model.eager_bytes // 3, "--device", "cpu", "--solver", "sync")
    broken = (model.path, "--inputs", tmp_path / "batches.pt", *flags, "--steps", 4)

    run = mem_opt("train", *broken, "--save", tmp_path / "kept.pt", "--checkpoint", tmp_path / "run")
    mem_opt("train", *model.arguments, *flags, "--steps", 2, "--save", tmp_path / "two.pt").succeeded()

    assert "out of range" in run.refused(FAILED)
    assert any((tmp_path / "run").iterdir())
    kept, two = (dict(torch.jit.load(tmp_path / name).state_dict()) for name in ("kept.pt", "two.pt"))
    torch.testing.assert_close(kept, two)
