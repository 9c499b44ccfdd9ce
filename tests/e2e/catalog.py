"""The test models, each generated on first use and kept under build/ until its source changes."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import make_cases
import torch
from filelock import FileLock

HERE = Path(__file__).resolve().parent

# These must train as eager does with every solver, with and without recomputation, on every device.
CORE = [
    "repeated_computed_layers",
    "no_leaf_module",
    "hanging_param",
    "tied_weights",
    "unused_parameters",
    "frozen_parameters",
    "dropout",
    "resnet_batchnorm",
    "resnet18",
    "gpt2",
    "bert",
    "llama",
    "vit",
]


@cache
def cache_folder():
    sources = [(HERE / name).read_text() for name in ("make_cases.py", "make_zoo.py")]
    versions = [torch.__version__, version("torchvision"), version("transformers")]
    kernels = torch.backends.cpu.get_cpu_capability()  # The expected results depend on their rounding.
    key = hashlib.sha256("\0".join([*sources, *versions, kernels]).encode()).hexdigest()[:16]
    folder = HERE.parents[1] / "build" / "cases" / key
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def definition(name):
    if name in make_cases.CASES:
        return make_cases.CASES[name]
    import make_zoo  # Takes seconds.

    return make_zoo.CASES[name]


def once(name, make):
    """Calls `make` unless some process has already finished doing so."""
    done = cache_folder() / f"{name}.done"
    with FileLock(done.with_suffix(".lock")):
        if not done.exists():
            make()
            done.touch()


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    inputs: Path
    eager_bytes: int
    traced: bool = True

    @property
    def arguments(self):
        return [self.path, "--inputs", self.inputs]

    def batches(self, device):
        return [tuple(tensor.to(device) for tensor in batch) for batch in torch.load(self.inputs)]

    def load(self, device="cpu"):
        """A trace bakes in its device, so each device has its own, with the same weights."""
        if device == "cpu" or not self.traced:
            return torch.jit.load(self.path, map_location=device)
        path = self.path.with_suffix(f".{device}.pt")
        once(path.stem, lambda: make_cases.export(definition(self.name), device).save(str(path)))
        return torch.jit.load(path)


@cache
def case(name):
    folder = cache_folder()
    once(name, lambda: make_cases.write(name, definition(name), folder))
    eager_bytes = torch.load(folder / f"{name}.expected.pt")["eager_bytes"]
    return Model(name, folder / f"{name}.pt", folder / f"{name}.batches.pt", eager_bytes)


def classifier(folder, labelled):
    """A module that returns logits. If `labelled`, each batch ends in their labels."""
    torch.manual_seed(1)
    module = torch.jit.script(make_cases.stack())
    features = [make_cases.rows(seed)[0] for seed in range(make_cases.STEPS)]
    eager_bytes = make_cases.eager_bytes(module, (features[0],))
    model = Model(
        "classifier", folder / "classifier.pt", folder / "classifier.batches.pt", eager_bytes, traced=False
    )
    module.save(str(model.path))
    torch.save([(x, x.argmax(1)) if labelled else (x,) for x in features], model.inputs)
    return model
