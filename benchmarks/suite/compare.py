"""Runs mem-opt and a peer back to back on one GPU and holds the ratio against its target.

Prints a JSON line per target, then a Markdown table on stderr.
Device memory is read from the driver, not from mem-opt.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

HERE = Path(__file__).parent
CONTEXT_GIB = 1.0  # allowance outside the budget, for the CUDA context and library handles
TRAIN = ["--steps", "8", "--lr", "1e-5", "--weight-decay", "0.01"]
CLIP = ["--clip", "1.0"]
COLUMNS = {
    "target": "Target",
    "holds": "Holds",
    "step_s": "Step (s)",
    "peer_name": "Peer",
    "peer_step_s": "Peer's step (s)",
    "speedup": "Speed-up",
    "wanted": "Wanted",
    "predicted_s": "Predicted (s)",
    "lower_bound_s": "Lower bound (s)",
    "plan_s": "Planning (s)",
    "driver_gib": "Driver (GiB)",
    "arena_over_live": "Arena / live peak",
    "host_bytes_per_parameter": "Host bytes per parameter",
}
Row = dict[str, Any]


@dataclass(frozen=True)
class Target:
    workload: str
    budget_gib: int
    peer: str
    speedup: float  # the peer's step time over mem-opt's
    mode: str = "auto"


TARGETS = {
    "medium-16": Target("gpt2-medium", 16, "resident", 2.5),
    "medium-2": Target("gpt2-medium", 2, "zero2-offload", 2.0),
    "xl-8": Target("gpt2-xl", 8, "zero2-offload", 1.5),
    "xl-30": Target("gpt2-xl", 30, "checkpointed", 1.1),
    "3b-16": Target("llama-3b", 16, "zero2-offload", 1.5),
    "7b-24": Target("llama-7b", 24, "floor", 0.4),
    "7b-infer-8": Target("llama-7b", 8, "infer-resident", 0.8),
    "xl-8-paged": Target("gpt2-xl", 8, "zero3-offload", 1.0, mode="paged"),
    "xl-20": Target("gpt2-xl", 20, "resident", 1.0),
    "xl-48": Target("gpt2-xl", 48, "compiled", 0.85),
    "3b-6": Target("llama-3b", 6, "zero2-offload", 1.5),
    "3b-27": Target("llama-3b", 27, "zero2-offload", 2.3),
}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def traced(workload: str, directory: Path) -> Path:
    if not (directory / f"{workload}.batches.pt").exists():  # written last, so the model is whole
        output_of(sys.executable, HERE / "workloads.py", workload, directory)
    return directory / workload


@cache
def peer_result(workload: str, peer: str) -> dict[str, Any]:
    lines = output_of(sys.executable, HERE / "peers.py", workload, peer).splitlines()
    return json.loads(next(line for line in lines if line.startswith('{"workload"')))


def watched(*command: str) -> tuple[dict[str, Any], float]:
    """mem-opt's JSON result, and the most GiB that the driver saw it add."""
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    samples, done = [pynvml.nvmlDeviceGetMemoryInfo(gpu).used], threading.Event()

    def poll() -> None:
        while not done.wait(0.02):
            samples.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)

    threading.Thread(target=poll, daemon=True).start()
    try:
        return json.loads(output_of(*command)), (max(samples) - samples[0]) / 2**30
    finally:
        done.set()


def learns_alike(ours: list[float], theirs: list[float]) -> bool:
    """Both start from the same weights and batch, so ours must start level and fall about as far."""
    last = len(theirs) - 1
    return abs(ours[0] - theirs[0]) < 0.15 and ours[0] - ours[last] >= 0.8 * (theirs[0] - theirs[last]) - 0.01


def command_for(name: str, options: argparse.Namespace) -> list[str]:
    target = TARGETS[name]
    model = traced(target.workload, options.work_dir)
    if target.peer.startswith("infer"):
        verb, flags = "run", ["--steps", "8"]
    else:
        verb, flags = "train", TRAIN + ([] if options.no_clip else CLIP)
    flags += ["--mode", target.mode]
    if options.timeline_dir:
        flags += ["--timeline", str(options.timeline_dir / f"{name}.json")]
    files = [f"{model}.pt", "--inputs", f"{model}.batches.pt"]
    settings = ["--budget", f"{target.budget_gib}GiB", "--device", "cuda", "--amp", "bf16", "--json"]
    return [options.mem_opt, verb, *files, *settings, *flags]


def compare(name: str, options: argparse.Namespace) -> Row:
    """`holds` is None where the options leave the target unjudged. Going over the budget always fails."""
    target = TARGETS[name]
    ours, driver_gib = watched(*command_for(name, options))
    step = statistics.median(ours["step_seconds"][2:-1])
    fits = driver_gib <= target.budget_gib + CONTEXT_GIB
    row: Row = {
        "target": name,
        "holds": None if fits else False,
        "speedup": None,
        "wanted": target.speedup,
        "step_s": round(step, 4),
        "predicted_s": ours["predicted_step_seconds"],
        "lower_bound_s": ours["lower_bound_seconds"],
        "bound_by": ours["bound_by"],
        "plan_s": round(ours["plan_seconds"], 2),
        "driver_gib": round(driver_gib, 2),
        "arena_over_live": round(ours["arena_bytes"] / ours["live_peak_bytes"], 4),
        "host_gib": round(ours["host_bytes"] / 2**30, 1),
        "host_bytes_per_parameter": round(ours["host_bytes"] / ours["parameter_count"], 1),
        "losses": ours["losses"],
    }
    if options.skip_peer:
        return row
    try:
        peer = peer_result(target.workload, target.peer)
    except subprocess.CalledProcessError as error:
        return row | failure(name, error)  # mem-opt's own figures are still worth having
    speedup = peer["step_s"] / step
    row |= {"speedup": round(speedup, 2), "peer": peer}
    if not options.no_clip:
        row["holds"] = speedup >= target.speedup and fits and learns_alike(ours["losses"], peer["losses"])
    return row


def failure(name: str, error: Exception) -> Row:
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, subprocess.CalledProcessError):
        message += f" {error.stdout.strip()[-500:]}"
    return {"target": name, "holds": False, "error": message.strip()}


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)


def table(rows: list[Row]) -> str:
    lines = [list(COLUMNS.values()), ["---"] * len(COLUMNS)]
    for row in rows:
        peer = row.get("peer", {})
        values = row | {"peer_name": peer.get("peer"), "peer_step_s": peer.get("step_s")}
        lines.append([cell(values.get(key)) for key in COLUMNS])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mem_opt", help="the mem-opt program")
    parser.add_argument("targets", nargs="*", metavar="target", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--no-clip", action="store_true", help="run mem-opt unclipped; report, do not judge")
    parser.add_argument("--skip-peer", action="store_true", help="run mem-opt alone; report, do not judge")
    parser.add_argument("--work-dir", type=Path, help="keep traced models here for the next invocation")
    parser.add_argument("--timeline-dir", type=Path, help="write each target's timeline here")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"unknown targets: {', '.join(unknown)}; choose from {', '.join(TARGETS)}")
    return options


def main() -> int:
    options = parse_arguments()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        sys.exit(f"error: the benchmarks need an NVIDIA GPU and its driver ({error})")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        options.work_dir = options.work_dir or Path(scratch)
        for folder in filter(None, (options.work_dir, options.timeline_dir)):
            folder.mkdir(parents=True, exist_ok=True)
        for name in options.targets or TARGETS:
            try:
                row = compare(name, options)
            except Exception as error:  # one target's failure must not cost the others' results
                row = failure(name, error)
            print(json.dumps(row), flush=True)
            rows.append(row)
    print(table(rows), file=sys.stderr)
    return 1 if any(row["holds"] is False for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
