"""Trains each case with mem-opt in a third of eager's memory and compares the result with eager PyTorch.

Usage: python check.py MEM_OPT CASEDIR [NAME ...] [-- FLAG ...]

CASEDIR is what make_cases.py or make_zoo.py wrote. Flags after `--` go to `mem-opt train`.
The references hold for the CPU; on a GPU, compare with eager on that GPU.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchscript

TRAIN = [
    "--device",
    "cpu",
    "--amp",
    "off",
    "--steps",
    "4",
    "--seed",
    "0",
    "--lr",
    "1e-3",
    "--weight-decay",
    "1.0",
    "--json",
]
# Loss (absolute), gradient norm (relative) and state (absolute): a few times what last-place rounding
# noise causes. Training amplifies that noise in resnet18, so there only the first step says much.
TOLERANCE = {"resnet18": (4e-2, 5e-2, 0.3)}
DEFAULT_TOLERANCE = (2e-5, 1e-3, 6e-4)
STRAY_SHARE = 1e-3  # Adam turns a gradient that is all noise into a full step, so a few weights may stray.


def check(mem_opt: str, cases: Path, name: str, flags: list[str]) -> str:
    """Returns a summary of the run, or raises AssertionError."""
    expected = torch.load(cases / f"{name}.expected.pt")
    budget = expected["eager_bytes"] // 3
    loss_tolerance, norm_tolerance, state_tolerance = TOLERANCE.get(name, DEFAULT_TOLERANCE)
    with tempfile.TemporaryDirectory() as scratch:
        trained = f"{scratch}/trained.pt"
        files = [f"{cases / name}.pt", "--inputs", f"{cases / name}.batches.pt", "--save", trained]
        run = subprocess.run(
            [mem_opt, "train", *files, "--budget", str(budget), *TRAIN, *flags],
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert run.returncode == 0, f"exit status {run.returncode}: {run.stderr.strip()[-300:]}"
        state = dict(torch.jit.load(trained).state_dict())
    result = json.loads(run.stdout)
    assert 0 < result["peak_bytes"] <= budget, f"peak {result['peak_bytes']} with a budget of {budget}"
    for key in ("losses", "grad_norms"):
        torch.testing.assert_close(result[key][0], expected[key][0], rtol=2e-3, atol=0)
    torch.testing.assert_close(result["losses"], expected["losses"], rtol=0, atol=loss_tolerance)
    torch.testing.assert_close(result["grad_norms"], expected["grad_norms"], rtol=norm_tolerance, atol=0)
    torch.testing.assert_close(state, expected["state_dict"], rtol=0, atol=10 * state_tolerance)
    for key, value in expected["state_dict"].items():
        strays = int(((state[key].double() - value.double()).abs() > state_tolerance).sum())
        assert strays <= STRAY_SHARE * value.numel(), f"{strays} values of {key} differ"
    return f"{result['mode']}, peak {result['peak_bytes'] / expected['eager_bytes']:.0%} of eager"


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    (mem_opt, directory, *names), flags = argv[:split], argv[split + 1 :]
    cases = Path(directory)
    names = names or sorted(path.name.split(".")[0] for path in cases.glob("*.expected.pt"))
    failed = []
    for name in names:
        try:
            print(f"{name:26}ok    {check(mem_opt, cases, name, flags)}")
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            print(f"{name:26}FAIL  {' '.join(str(error).split())[:300]}")
            failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} train as eager does", *failed)
    return 1 if failed or not names else 0


if __name__ == "__main__":
    torchscript.restore()
    sys.exit(main(sys.argv[1:]))
