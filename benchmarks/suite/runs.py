"""The processes of a benchmark. All that is not timed happens at once, before anything that is."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

HERE = Path(__file__).parent
Result = dict[str, Any]


def start(script: str, *arguments: str | Path) -> subprocess.Popen[str]:
    command = [sys.executable, HERE / script, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str], request: str = "") -> str:
    output, _ = process.communicate(request)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args, output)
    return output


def traced(workload: str, directory: Path) -> Path:
    if not is_traced(workload, directory):
        finish(start("workloads.py", workload, directory))
        os.sync()
    return directory / workload


def is_traced(workload: str, directory: Path) -> bool:
    return (directory / f"{workload}.batches.pt").exists()  # written last, so the model is whole


class Peers:
    """Times each peer once. Its process has done its imports by then, and sleeps until its turn."""

    def __init__(self, wanted: Iterable[tuple[str, str]], known: Iterable[Result]) -> None:
        self.results = {(result["workload"], result["peer"]): result for result in known}
        self.waiting = {key: start("peers.py", *key, "--wait") for key in set(wanted) - set(self.results)}

    def result(self, workload: str, peer: str) -> Result:
        key = workload, peer
        if key not in self.results:
            process = self.waiting.pop(key, None) or start("peers.py", *key)
            lines = finish(process, "go\n").splitlines()
            self.results[key] = json.loads(next(line for line in lines if line.startswith('{"workload"')))
        return self.results[key]

    def await_imports(self) -> None:
        for process in self.waiting.values():
            assert process.stdout
            while process.stdout.readline() not in ("ready\n", ""):
                pass

    def dismiss(self) -> None:
        for process in self.waiting.values():
            process.communicate()


def prepare(workloads: Iterable[str], peers: Peers, directory: Path) -> None:
    """What fails here, as for want of memory, is tried again alone by the run that needs it."""
    jobs = [
        start("workloads.py", name, directory) for name in set(workloads) if not is_traced(name, directory)
    ]
    if any(peer.startswith("zero") for _, peer in peers.waiting):
        jobs.append(start("peers.py", "--build-deepspeed"))
    for job in jobs:
        with suppress(subprocess.CalledProcessError):
            finish(job)
    peers.await_imports()
    os.sync()  # writing the traces back would take memory bandwidth from a timed run


def watched(*command: str) -> Result:
    """mem-opt's result, with the most GiB that the driver saw it add, and when its first step ended."""
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    samples, done = [pynvml.nvmlDeviceGetMemoryInfo(gpu).used], threading.Event()

    def poll() -> None:
        while not done.wait(0.02):
            samples.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)

    threading.Thread(target=poll, daemon=True).start()
    try:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            output = process.stdout.read(1)
            elapsed = time.perf_counter() - started
            output += process.stdout.read()
    finally:
        done.set()
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    result = json.loads(output)
    # The result follows the last step, so this errs on the long side.
    first_step = elapsed - sum(result["step_seconds"][1:])
    return result | {"driver_gib": (max(samples) - samples[0]) / 2**30, "first_step_s": first_step}
