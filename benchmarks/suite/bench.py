"""Runs benchmark targets beside their peers on one GPU, and prints a verdict for each.

Each run adds a row to the results file, so the same command resumes after an interruption.
The exit status is 1 if a target missed or a run failed, and otherwise 3 if --stop-after left runs out.
"""

import argparse
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import results
import schedule
from machine import Machine
from runner import Runner
from runs import COMMAND, Run
from targets import GROUPS, TARGETS, Target
from verdicts import latest, outcome, verdict


def absolute(text: str) -> Path:
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    groups = "\n".join(f"  {name}: {' '.join(targets)}" for name, targets in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups, and their targets:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="target", help="targets or groups, in the order to run; default: all")
    add("--results", type=absolute, default="results.jsonl", help="default: %(default)s")
    add("--list", action="store_true", help="print the targets' runs and their usual times, and run nothing")
    add("--skip-peer", action="store_true", help="run mem-opt alone")
    add("--again", action="store_true", help="run mem-opt even if it has results; reuse this machine's peers")
    add(
        "--stop-after",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="start no later run; 0 only judges",
    )
    add("--time-limit", type=float, metavar="SECONDS", help="for each run; default: twice its usual, plus 60")
    add("--tiny", action="store_true", help="shrink the jobs, and run them on the CPU")
    add("--mem-opt", default=os.environ.get("MEM_OPT", COMMAND), help="default: $MEM_OPT, or from PATH")
    add("--unsloth-dir", type=absolute, help="Unsloth's packages, which only its own runs then see")
    add("--work-dir", type=absolute, help="keep traced models and weights here for the next invocation")
    add("--log-dir", type=absolute, help="keep each run's standard error here")
    add("--timeline-dir", type=absolute, help="write the timelines of the mem-opt command's runs here")
    options = parser.parse_intermixed_args()
    names = [each for name in options.names or TARGETS for each in GROUPS.get(name, [name])]
    if unknown := [name for name in names if name not in TARGETS]:
        parser.error(f"unknown targets: {', '.join(unknown)}; --help lists the targets")
    options.targets = {name: TARGETS[name] for name in names}
    programs = {name: target.ours.program for name, target in options.targets.items()}
    if options.tiny and (large := [name for name, program in programs.items() if program != "jobs.py"]):
        parser.error(f"only jobs can be shrunk by --tiny, and not {', '.join(large)}")
    if COMMAND in programs.values() and not options.list and options.stop_after > 0:
        if not (program := shutil.which(options.mem_opt)):
            parser.error(f"{options.mem_opt} is not a program; name the mem-opt command with --mem-opt")
        options.mem_opt = absolute(program)
    return options


def print_runs(targets: dict[str, Target], skip_peer: bool) -> None:
    seen: list[Run] = []
    for name, target in targets.items():
        print(name)
        for run in [target.ours] if skip_peer else target.runs:
            print(f"  {'shared' if run in seen else f'{run.seconds} s':>6}  {run.name}")
            seen += [run] * (run not in seen)
    seconds, waves = sum(run.seconds for run in seen), 0
    while seen:
        seen, waves = seen[len(schedule.next_wave(seen, math.inf)) :], waves + 1
    print(f"The runs take about {seconds} s. Waves, which each import and write their inputs first: {waves}.")


def run_all(runs: list[Run], runner: Runner, options: argparse.Namespace) -> bool:
    """Returns whether the time sufficed."""
    start, failed = time.monotonic(), set[Run]()

    def seconds_left() -> float:
        return options.stop_after - (time.monotonic() - start)

    def log(text: str) -> None:
        print(f"{time.monotonic() - start:5.0f} s  {text}", file=sys.stderr, flush=True)

    def is_useful(run: Run) -> bool:
        """A peer is of no use once mem-opt has failed on all its targets."""
        return any(run in target.runs and target.ours not in failed for target in options.targets.values())

    while runs := list(filter(is_useful, runs)):
        if seconds_left() <= 0:
            return False
        wave = schedule.next_wave(runs, seconds_left())
        runs = runs[len(wave) :]
        runner.prepare(wave)
        log(f"prepared {len(wave)} runs")
        for run in wave:
            if not is_useful(run):
                runner.dismiss(run)
                continue
            if seconds_left() <= 0:
                return False
            row = runner.measure(run)
            results.append(options.results, row)
            log(f"{run.name}: " + (row.get("error") or f"a step in {row['step_s']} s"))
            if "error" in row:
                failed.add(run)
    return True


def print_verdicts(options: argparse.Namespace) -> Counter[str]:
    rows, counts = results.load(options.results, options.tiny), Counter[str]()
    choose = latest if options.again or options.skip_peer else outcome
    for name, target in options.targets.items():
        word, reasons = verdict(choose(target, rows))
        counts[word] += 1
        print(f"{name}: {word}" + f" ({'; '.join(reasons)})" * bool(reasons))
    print(", ".join(f"{word}: {count}" for word, count in counts.items()))
    return counts


def main() -> int:
    options = parse_arguments()
    if options.list:
        print_runs(options.targets, options.skip_peer)
        return 0
    machine = Machine(with_gpu=not options.tiny and options.stop_after > 0)
    try:
        for folder in (options.work_dir, options.log_dir, options.timeline_dir, options.results.parent):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        options.results.touch()
        rows = results.load(options.results, options.tiny)
        targets, here = list(options.targets.values()), machine.description()["machine"]
        runs = schedule.needed(targets, rows, here, options.again, options.skip_peer)
        with (
            tempfile.TemporaryDirectory() as scratch,
            closing(Runner(options, machine, Path(scratch))) as runner,
        ):
            is_finished = run_all(runs, runner, options)
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        print_verdicts(options)
        return 130
    counts = print_verdicts(options)
    return 1 if counts["misses"] or counts["failed"] else 0 if is_finished else 3


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
