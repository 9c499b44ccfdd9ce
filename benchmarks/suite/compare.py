"""Runs mem-opt and a peer back to back on one GPU and holds the ratio against its target.

Prints a JSON line per target, then a Markdown table on stderr. With --results, an interrupted run resumes.
Device memory is read from the driver, not from mem-opt.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pynvml
import results
import runs
from results import Row

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
CONTEXT_GIB = 1.0  # allowance outside the budget, for the CUDA context and library handles
TRAIN = ["--steps", "8", "--lr", "1e-5", "--weight-decay", "0.01"]
CLIP = ["--clip", "1.0"]
COLUMNS = {
    "target": "Target",
    "holds": "Holds",
    "step_s": "Step (s)",
    "peer_name": "Peer",
    "peer_step_s": "Peer's step (s)",
    "peer_gib": "Peer's memory (GiB)",
    "speedup": "Speed-up",
    "wanted": "Wanted",
    "predicted_s": "Predicted (s)",
    "lower_bound_s": "Lower bound (s)",
    "plan_s": "Planning (s)",
    "first_step_s": "To first step (s)",
    "driver_gib": "Driver (GiB)",
    "arena_over_live": "Arena / live peak",
    "host_gib": "Host (GiB)",
    "host_bytes_per_parameter": "Host bytes per parameter",
}


@dataclass(frozen=True)
class Target:
    workload: str
    budget_gib: int
    peer: str
    speedup: float | None  # the peer's step time over mem-opt's; None only reports it
    mode: str = "auto"
    others: tuple[str, ...] = ()  # peers that are only reported
    optimizer_state: str | None = None
    host_gib: float = math.inf  # the process's peak must stay under it

    @property
    def peers(self) -> tuple[str, ...]:
        return self.peer, *self.others


TARGETS = {
    "medium-16": Target("gpt2-medium", 16, "resident", 2.5),
    "medium-2": Target("gpt2-medium", 2, "zero2-offload", 2.0),
    "xl-8": Target("gpt2-xl", 8, "zero2-offload", 1.5),
    "xl-30": Target("gpt2-xl", 30, "checkpointed", 1.1),
    "3b-16": Target("llama-3b", 16, "zero2-offload", 1.5),
    "7b-24": Target("llama-7b", 24, "floor", 0.4),
    "7b-24-8bit": Target("llama-7b", 24, "floor", 0.9, optimizer_state="8bit", host_gib=50),
    "7b-infer-8": Target("llama-7b", 8, "infer-resident", 0.8),
    "xl-8-paged": Target("gpt2-xl", 8, "zero3-offload", 1.0, mode="paged"),
    "xl-20": Target("gpt2-xl", 20, "resident", 1.0),
    "xl-48": Target("gpt2-xl", 48, "compiled", 0.85),
    "3b-6": Target("llama-3b", 6, "zero2-offload", 1.5),
    "3b-27": Target("llama-3b", 27, "zero2-offload", 2.3, others=("checkpointed",)),
    # Nothing is tuned on these two.
    "vit-8": Target("vit-large", 8, "resident", None, others=("checkpointed",)),
    "bert-8": Target("bert-large", 8, "resident", None, others=("checkpointed",)),
}


def learns_alike(ours: list[float], theirs: list[float]) -> bool:
    """Both start from the same weights and batch, so ours must start level and fall about as far."""
    last = len(theirs) - 1
    return abs(ours[0] - theirs[0]) < 0.15 and ours[0] - ours[last] >= 0.8 * (theirs[0] - theirs[last]) - 0.01


def command_for(name: str, options: argparse.Namespace) -> list[str]:
    target = TARGETS[name]
    model = runs.traced(target.workload, options.work_dir)
    if target.peer.startswith("infer"):
        verb, flags = "run", ["--steps", "8"]
    else:
        verb, flags = "train", TRAIN + ([] if options.no_clip else CLIP)
    flags += ["--mode", target.mode]
    if target.optimizer_state:
        flags += ["--optimizer-state", target.optimizer_state]
    if target.host_gib:
        flags += ["--host-budget", f"{target.host_gib}GiB"]
    if options.timeline_dir:
        flags += ["--timeline", str(options.timeline_dir / f"{name}.json")]
    files = [f"{model}.pt", "--inputs", f"{model}.batches.pt"]
    settings = ["--budget", f"{target.budget_gib}GiB", "--device", "cuda", "--amp", "bf16", "--json"]
    return [options.mem_opt, verb, *files, *settings, *flags]


def conditions(options: argparse.Namespace) -> Row:
    return {"clip": not options.no_clip, "with_peers": not options.skip_peer}


def compare(name: str, options: argparse.Namespace, peers: runs.Peers) -> Row:
    """`holds` is None where the target or the options ask only for a report. Over a limit, it is False."""
    target = TARGETS[name]
    ours = runs.watched(*command_for(name, options))
    step = statistics.median(ours["step_seconds"][2:-1])
    fits = ours["driver_gib"] <= target.budget_gib + CONTEXT_GIB
    fits = fits and ours["host_bytes"] < target.host_gib * 2**30
    row: Row = {
        "target": name,
        "workload": target.workload,
        "mode": ours["mode"],
        **conditions(options),
        "boot": BOOT_ID.read_text().strip(),
        "holds": None if fits else False,
        "speedup": None,
        "wanted": target.speedup,
        "step_s": round(step, 4),
        "first_step_s": round(ours["first_step_s"], 1),
        "predicted_s": ours["predicted_step_seconds"],
        "lower_bound_s": ours["lower_bound_seconds"],
        "bound_by": ours["bound_by"],
        "capture_s": round(ours["capture_seconds"], 2),
        "plan_s": round(ours["plan_seconds"], 2),
        "driver_gib": round(ours["driver_gib"], 2),
        "arena_over_live": round(ours["arena_bytes"] / ours["live_peak_bytes"], 4),
        "host_gib": round(ours["host_bytes"] / 2**30, 1),
        "host_bytes_per_parameter": round(ours["host_bytes"] / ours["parameter_count"], 1),
        "losses": ours["losses"],
        "peers": [],
    }
    if options.skip_peer:
        return row
    try:
        for peer in target.peers:
            row["peers"].append(peers.result(target.workload, peer))
            if peer == target.peer:
                row |= judge(target, row, fits and not options.no_clip)
    except subprocess.CalledProcessError as error:
        row |= failure(name, error)  # mem-opt's own figures are still worth having
    return row


def judge(target: Target, row: Row, judged: bool) -> Row:
    peer = row["peers"][0]
    speedup = peer["step_s"] / row["step_s"]
    verdict: Row = {"speedup": round(speedup, 2), "learns_alike": learns_alike(row["losses"], peer["losses"])}
    if judged and target.speedup is not None:
        verdict["holds"] = speedup >= target.speedup and verdict["learns_alike"]
    return verdict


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
        peers: list[runs.Result] = row.get("peers") or [{}]
        for index, peer in enumerate(peers):
            values = {"speedup": peer["step_s"] / row["step_s"]} if index else dict(row)
            values |= {"peer_name": peer.get("peer"), "peer_step_s": peer.get("step_s")}
            values["peer_gib"] = peer.get("reserved_gib")
            lines.append([cell(values.get(key)) for key in COLUMNS])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mem_opt", help="the mem-opt program")
    parser.add_argument("targets", nargs="*", metavar="target", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--no-clip", action="store_true", help="run mem-opt unclipped; report, do not judge")
    parser.add_argument("--skip-peer", action="store_true", help="run mem-opt alone; report, do not judge")
    parser.add_argument(
        "--results", type=Path, help="add each result here, and skip the targets that have one"
    )
    parser.add_argument("--work-dir", type=Path, help="keep traced models here for the next invocation")
    parser.add_argument("--timeline-dir", type=Path, help="write each target's timeline here")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.targets if name not in TARGETS]:
        parser.error(f"unknown targets: {', '.join(unknown)}; choose from {', '.join(TARGETS)}")
    return options


def run_missing(names: list[str], options: argparse.Namespace) -> None:
    saved = results.load(options.results)

    def is_done(name: str) -> bool:
        return (
            name in saved
            and "error" not in saved[name]
            and conditions(options).items() <= saved[name].items()
        )

    missing = {name: TARGETS[name] for name in names if not is_done(name)}
    wanted = [(target.workload, peer) for target in missing.values() for peer in target.peers]
    # Hosts differ widely, so a ratio is only taken between runs on one.
    here = [row for row in saved.values() if row.get("boot") == BOOT_ID.read_text().strip()]
    peers = runs.Peers([] if options.skip_peer else wanted, [peer for row in here for peer in row["peers"]])
    started = time.perf_counter()
    runs.prepare([target.workload for target in missing.values()], peers, options.work_dir)
    print(f"prepared in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    for name in missing:
        started = time.perf_counter()
        try:
            row = compare(name, options, peers)
        except Exception as error:  # one target's failure must not cost the others' results
            row = failure(name, error)
        row["wall_s"] = round(time.perf_counter() - started)
        results.append(options.results, row)
        print(json.dumps(row), flush=True)
    peers.dismiss()


def main() -> int:
    options = parse_arguments()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        sys.exit(f"error: the benchmarks need an NVIDIA GPU and its driver ({error})")
    names = list(dict.fromkeys(options.targets or TARGETS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # plans and times of earlier runs would hide the planning
        options.work_dir = options.work_dir or Path(scratch)
        options.results = options.results or Path(scratch) / "results.jsonl"
        try:
            for folder in filter(None, (options.work_dir, options.timeline_dir, options.results.parent)):
                folder.mkdir(parents=True, exist_ok=True)
            options.results.touch()
        except OSError as error:
            sys.exit(f"error: {error}")
        run_missing(names, options)
        rows = [results.load(options.results)[name] for name in names]
    print(table(rows), file=sys.stderr)
    return 1 if any(row["holds"] is False for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
