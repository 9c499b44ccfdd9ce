"""Trains a model with mem-opt and holds the result against another training."""

import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import eager
import torch
from tool import Run, squeezed


@dataclass(frozen=True)
class Tolerance:
    """Relative errors: a few times what last-place noise in the weights grows to in a few steps."""

    loss: float
    norm: float
    matrix: float  # Of the change that training made to it.
    vectors: float  # Wider: attention's key biases get only noise, which Adam turns into full steps.


FIRST_STEP = 2e-3  # No update has amplified the noise yet.
FP32 = Tolerance(loss=2e-5, norm=1e-3, matrix=0.01, vectors=0.03)
COARSE = Tolerance(loss=4e-3, norm=3e-2, matrix=0.2, vectors=0.7)
CHAOTIC = Tolerance(loss=4e-2, norm=0.1, matrix=0.7, vectors=0.7)
CONVOLUTIONAL = ("resnet_batchnorm", "channels_last", "vit")  # On CUDA, convolutions round to TF32.


def tolerance_for(model, settings):
    if model.name == "resnet18":
        return CHAOTIC
    if settings.amp != "off" or (settings.device == "cuda" and model.name in CONVOLUTIONAL):
        return COARSE
    return FP32


@dataclass(frozen=True, repr=False)
class Result(eager.Training):
    run: Run


def train(model, settings, *flags, budget=None):
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch) / "trained.pt"
        run = squeezed("train", model, *settings.flags(), "--save", saved, *flags, budget=budget)
        state = dict(torch.jit.load(saved).state_dict())
    result = run.json
    norms = [math.inf if norm is None else norm for norm in result["grad_norms"]]
    return Result(result["losses"], norms, result["skipped_steps"], state, run)


def reference(model, settings, criterion=None):
    return eager.train(model.load(settings.device), model.batches(settings.device), settings, criterion)


def series_differences(what, ours, theirs, tolerance):
    def close(step, a, b):
        limit = min(tolerance, FIRST_STEP) if step == 0 else tolerance
        return abs(a - b) <= limit * abs(b) if math.isfinite(b) else not math.isfinite(a)

    if len(ours) != len(theirs):
        return [f"{len(ours)} values of {what}, not {len(theirs)}"]
    pairs = enumerate(zip(ours, theirs, strict=True))
    return [f"{what} {step}: {a:.8g}, not {b:.8g}" for step, (a, b) in pairs if not close(step, a, b)][:3]


def state_differences(ours, theirs, initial, tolerance):
    """Trained vectors are too short to judge alone, so those with the same last name are taken together."""

    def layout(state):
        return {(name, tuple(value.shape), str(value.dtype)) for name, value in state.items()}

    if mismatched := layout(ours) ^ layout(theirs):
        return [f"only one state has {sorted(mismatched)[:4]}"]
    groups = defaultdict(list)
    for name, value in theirs.items():
        alone = value.dim() >= 2 or not value.is_floating_point() or torch.equal(value, initial[name])
        groups[name if alone else f"*.{name.rpartition('.')[2]}"].append(name)

    def distance(state, names):
        return math.hypot(*((state[name].double() - theirs[name].double()).norm().item() for name in names))

    found = []
    for group, names in groups.items():
        error, change = distance(ours, names), distance(initial, names)
        share = tolerance.vectors if group.startswith("*") else tolerance.matrix
        if not error <= (share * change if theirs[names[0]].is_floating_point() else 0):
            found.append((error, f"{group} is off by {error:.3g}; training moved it by {change:.3g}"))
    worst = [text for _, text in sorted(found, reverse=True)[:4]]
    return [*worst, f"({len(found)} of {len(groups)} tensors or groups differ)"] if found else []


def differences(ours, theirs, initial, tolerance):
    return [
        *([f"{ours.skipped} steps skipped, not {theirs.skipped}"] if ours.skipped != theirs.skipped else []),
        *series_differences("loss", ours.losses, theirs.losses, tolerance.loss),
        *series_differences("gradient norm", ours.grad_norms, theirs.grad_norms, tolerance.norm),
        *state_differences(ours.state, theirs.state, initial, tolerance),
    ]


def require_same(ours, theirs, model, settings):
    found = differences(ours, theirs, model.load().state_dict(), tolerance_for(model, settings))
    ours.run.require(not found, "\n".join(found))


def trains_as_eager(model, settings, *flags, budget=None, criterion=None):
    ours = train(model, settings, *flags, budget=budget)
    require_same(ours, reference(model, settings, criterion), model, settings)
    return ours
