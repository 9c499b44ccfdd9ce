"""Runs the mem-opt program."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

MEM_OPT = Path(os.environ.get("MEM_OPT") or Path(__file__).resolve().parents[2] / "build/bin/mem-opt")
FAILED, USAGE, TOO_SMALL = 1, 2, 3
AMPLE = 2**30  # Every test model fits in this many bytes.
SIGNS_OF_A_CRASH = ("Traceback", "frame #", "Exception raised from", "terminate called", "Stack dump")


@dataclass(frozen=True)
class Run:
    command: list[str]
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"exit status {self.status} from {shlex.join(self.command)}\n{self.stderr[-1500:]}"

    @property
    def json(self):
        return json.loads(self.stdout)

    def require(self, condition, complaint):
        __tracebackhide__ = True
        if not condition:
            pytest.fail(f"{complaint}\n{self}", pytrace=False)

    def succeeded(self):
        self.require(self.status == 0, "mem-opt failed")
        return self

    def refused(self, status):
        """Requires this exit status and a short message, and returns the message."""
        self.require(self.status == status, f"expected exit status {status}")
        self.require(
            not any(sign in self.stderr for sign in SIGNS_OF_A_CRASH), "a traceback reached the user"
        )
        start = self.stderr.find("error")
        self.require(start >= 0, "no error message")
        message = self.stderr[start:]
        self.require(len(message.splitlines()) <= 6 and len(message) <= 800, "the message is not short")
        return message


def mem_opt(*arguments, under=()):
    command = [str(word) for word in (*under, MEM_OPT, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    return Run(command, done.returncode, done.stdout, done.stderr)


def on_cpu(verb, model, budget, *flags):
    return mem_opt(verb, *model.arguments, "--budget", budget, "--device", "cpu", "--json", *flags)


def squeezed(verb, model, *flags, budget=None):
    """Runs in a third of eager's memory, unless `budget` is given.

    On a GPU the kernels' workspaces alone can exceed that. Then it runs a little above the smallest budget.
    """
    budget = budget or model.eager_bytes // 3
    run = mem_opt(verb, *model.arguments, "--budget", budget, "--json", *flags)
    if run.status == TOO_SMALL and "cuda" in flags:
        budget = run.json["min_budget_bytes"] + budget // 4
        run = mem_opt(verb, *model.arguments, "--budget", budget, "--json", *flags)
    peak = run.succeeded().json["peak_bytes"]
    run.require(0 < peak <= budget, f"the peak is {peak} bytes")
    return run


def require_offloading(run):
    result = run.json
    moved = result["to_device_bytes"] + result["to_host_bytes"]
    run.require(
        result["budget_bytes"] < result["resident_bytes"] and moved >= result["parameter_bytes"] // 4,
        f"too little is offloaded: {moved} bytes move, and {result['resident_bytes']} would be resident",
    )
