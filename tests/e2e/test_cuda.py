"""What only a GPU can show: streams, CUDA graphs and CUDA's own kernels and random numbers."""

import shutil
from statistics import fmean

import pytest
from catalog import CORE, case
from comparison import reference, require_same, train
from eager import Settings
from tool import mem_opt, require_offloading, squeezed

pytestmark = pytest.mark.gpu


def budget_of(result):
    return result.run.json["budget_bytes"]


def test_compute_sanitizer_finds_no_bad_access():
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        pytest.skip("needs compute-sanitizer")
    model, flags = case("dropout"), Settings("cuda", amp="bf16", clip=1.0, steps=3).flags()
    plain = squeezed("train", model, *flags)
    require_offloading(plain)

    memcheck = (sanitizer, "--tool", "memcheck", "--error-exitcode", 99, "--print-limit", 3)
    run = mem_opt("train", *model.arguments, "--budget", plain.json["budget_bytes"], *flags, under=memcheck)
    run.require(run.status == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout[:2000])


@pytest.mark.parametrize(("amp", "loss_scale"), [("bf16", None), ("fp16", 2**24)])
def test_gpt2_follows_eagers_loss_curve(amp, loss_scale):
    model = case("gpt2")
    settings = Settings("cuda", amp, steps=200, lr=3e-4, weight_decay=0.01, clip=1.0, loss_scale=loss_scale)
    ours, theirs = train(model, settings), reference(model, settings)
    require_offloading(ours.run)

    def curve(training):
        return [round(fmean(training.losses[start : start + 20]), 4) for start in range(0, 200, 20)]

    assert curve(ours) == pytest.approx(curve(theirs), rel=0.02)
    assert curve(ours)[-1] < curve(ours)[0] / 2
    if amp == "fp16":
        assert ours.skipped > 0
        assert abs(ours.skipped - theirs.skipped) <= 1  # Rounding can decide an overflow at the very limit.


@pytest.mark.parametrize("name", CORE)
def test_core_case_trains_as_eager_does_while_offloading(name):
    model, settings = case(name), Settings("cuda")
    expected, budget = reference(model, settings), None
    for recompute in ("never", "auto"):
        ours = train(model, settings, "--recompute", recompute, budget=budget)
        require_same(ours, expected, model, settings)
        require_offloading(ours.run)
        budget = budget_of(ours)


@pytest.mark.parametrize("amp", ["off", "bf16"])
@pytest.mark.parametrize("name", ["dropout", "attention", "gpt2", "resnet_batchnorm"])
def test_recomputation_changes_nothing(name, amp):
    model, settings = case(name), Settings("cuda", amp)
    never = train(model, settings, "--recompute", "never")
    always = train(model, settings, "--recompute", "always", budget=budget_of(never))
    never.run.require(never.run.json["recomputed_bytes"] == 0, "something is recomputed")
    always.run.require(always.run.json["recomputed_bytes"] > 0, "nothing is recomputed")
    require_same(always, never, model, settings)


@pytest.mark.parametrize("flags", ["--no-cuda-graphs", "--solver sync", "--solver async"])
def test_later_steps_draw_eagers_random_numbers_however_they_are_launched(flags):
    model, settings = case("gpt2"), Settings("cuda", steps=8, clip=1.0)
    ours = train(model, settings, *flags.split())
    require_same(ours, reference(model, settings), model, settings)
