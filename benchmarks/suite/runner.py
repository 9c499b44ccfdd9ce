"""Prepares a wave of runs, times each one alone, and turns what it printed into a row."""

import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import schedule
from machine import Machine
from processes import Failure, Process
from results import Row
from runs import COMMAND, Input, Run
from targets import TARGETS

HERE = Path(__file__).resolve().parent
PREPARING_LIMIT_S = 300
WRITTEN = ".written"  # marks the folder of an input that is whole
COPIED_FROM_COMMAND = (
    "mode",
    "losses",
    "predicted_step_seconds",
    "lower_bound_seconds",
    "bound_by",
    "capture_seconds",
    "plan_seconds",
    "arena_bytes",
    "live_peak_bytes",
    "parameter_count",
)


def figures_of_command(run: Run, result: Row, seconds_to_result: float) -> Row:
    seconds = result["step_seconds"]
    return {
        # From a cold start every step counts, with whatever planning it needs.
        "step_s": round(statistics.mean(seconds) if run.starts_cold else statistics.median(seconds[2:-1]), 5),
        # The result follows the last step, so this errs on the long side.
        "first_step_s": round(seconds_to_result - sum(seconds[1:]), 1),
        "host_gib": round(result["host_bytes"] / 2**30, 2),
        "seconds": [round(each, 4) for each in seconds],
    } | {key: result[key] for key in COPIED_FROM_COMMAND}


class Runner:
    def __init__(self, options: Namespace, machine: Machine, scratch: Path) -> None:
        self.options, self.machine, self.scratch = options, machine, scratch
        self.work: Path = (options.work_dir or scratch) / ("tiny" if options.tiny else "inputs")
        self.logs: Path = options.log_dir or scratch
        self.asleep: dict[Run, Process] = {}
        self.failures: dict[Run | Input, str] = {}
        self.started: list[Process] = []
        self.idle_gib = 0.0  # the driver's reading while the whole wave sleeps

    def prepare(self, wave: list[Run]) -> None:
        inputs = [
            each for each in schedule.inputs_of(wave) if not self.has(each) and each not in self.failures
        ]
        self.make_room(wave)
        writers = {each: self.start_writing(each) for each in inputs}
        self.asleep = {run: self.start(run) for run in wave if run.program != COMMAND}
        for each, writer in writers.items():
            with suppress(Failure):
                self.finish_writing(each, writer)
        deadline = time.monotonic() + PREPARING_LIMIT_S
        for run, process in self.asleep.items():
            try:
                process.await_ready(max(deadline - time.monotonic(), 0))
            except Failure as failure:
                self.failures[run] = f"while importing: {failure}"
        # The writers may have lacked memory beside one another, so those that failed get a try alone.
        for each in inputs:
            try:
                if not self.has(each):
                    self.finish_writing(each, self.start_writing(each))
            except Failure as failure:
                self.failures[each] = f"while preparing {each.name}: {failure}"
        if any(each.size_gb for each in inputs) and not self.options.tiny:
            os.sync()  # Writing the files back would take memory bandwidth from a timed run.
        self.idle_gib = self.machine.used_gib()

    def measure(self, run: Run) -> Row:
        start = time.monotonic()
        try:
            figures = self.figures(run)
        except Failure as failure:
            figures = {"error": str(failure)}
        except Exception as error:  # Output that cannot be read must not cost the other runs' results.
            figures = {"error": f"{type(error).__name__}: {error}"}
        self.dismiss(run)
        head = {"run": run.name, "tiny": self.options.tiny, **self.machine.description()}
        head["time"] = datetime.now(UTC).isoformat(timespec="seconds")
        return head | {"wall_s": round(time.monotonic() - start, 1)} | figures

    def dismiss(self, run: Run) -> None:
        if run in self.asleep:
            self.asleep.pop(run).stop()

    def close(self) -> None:
        for process in self.started:
            process.stop()

    def figures(self, run: Run) -> Row:
        for needed in (run, *run.inputs):
            if needed in self.failures:
                raise Failure(self.failures[needed])
        readings, start, silent_until = [self.machine.used_gib()], time.monotonic(), 0.0
        process = self.asleep.get(run) or self.start(run)

        def watch_command() -> None:
            nonlocal silent_until
            readings.append(self.machine.used_gib())
            if not process.output.stat().st_size:
                silent_until = time.monotonic()

        process.release()
        limit_s = self.options.time_limit or run.limit_s
        process.wait(limit_s, watch_command if run.program == COMMAND else lambda: None)
        figures = process.result()
        if run.program == COMMAND:
            figures = figures_of_command(run, figures, silent_until - start) | {"driver_gib": max(readings)}
        if "driver_gib" in figures:
            # Some imports make a CUDA context. What was there both before and after is not this run's.
            others = min(self.idle_gib, readings[0], self.machine.used_gib())
            figures |= {
                "driver_gib": round(figures["driver_gib"] - others, 2),
                "others_gib": round(others, 2),
            }
        return figures

    def start(self, run: Run) -> Process:
        name = re.sub(r"[^A-Za-z0-9]+", "-", run.name)
        flags = ["--device", "cuda", "--json"] if run.program == COMMAND else ["--wait"]
        if run.program == COMMAND and self.options.timeline_dir:
            target = next((key for key, each in TARGETS.items() if each.ours == run), name)
            flags += ["--timeline", str(self.options.timeline_dir / f"{target}.json")]
        settings = {}
        if run.starts_cold:
            settings["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=self.scratch)
        if run.system == "unsloth" and self.options.unsloth_dir:
            settings["PYTHONPATH"] = str(self.options.unsloth_dir)
        return self.launch(name, f"{run.program} {run.arguments}", flags, settings)

    def launch(self, name: str, line: str, flags: list[str], settings: dict[str, str]) -> Process:
        program, *words = (word.replace("{work}", str(self.work)) for word in line.split())
        head = [str(self.options.mem_opt)] if program == COMMAND else [sys.executable, str(HERE / program)]
        tiny = ["--tiny", "--budget", "64MiB"] if self.options.tiny and program == "jobs.py" else []
        environment = os.environ | {
            "XDG_CACHE_HOME": str(
                self.scratch / "cache"
            ),  # Plans of earlier invocations would hide planning.
            "TORCH_EXTENSIONS_DIR": str(self.work / "deepspeed"),
            **({"CUDA_VISIBLE_DEVICES": ""} if self.options.tiny else {}),
            **settings,
        }
        # Each process has a folder of its own, since some peers write into the current one.
        paths = [settings.get("PYTHONPATH", ""), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        self.started.append(
            Process([*head, *words, *flags, *tiny], environment, folder, self.logs / f"{name}.log")
        )
        return self.started[-1]

    def has(self, each: Input) -> bool:
        return (self.work / each.name / WRITTEN).exists()

    def start_writing(self, each: Input) -> Process:
        (self.work / each.name).mkdir(parents=True, exist_ok=True)
        return self.launch(f"prepare-{each.name}", each.command, [], {})

    def finish_writing(self, each: Input, writer: Process) -> None:
        writer.wait(PREPARING_LIMIT_S)
        (self.work / each.name / WRITTEN).touch()

    def make_room(self, wave: list[Run]) -> None:
        """Deletes the inputs of earlier waves, the largest first, until this wave's fit beside the rest."""
        needed = schedule.inputs_of(wave)
        known = schedule.inputs_of([run for target in TARGETS.values() for run in target.runs])
        spare = sorted(filter(self.has, set(known) - set(needed)), key=lambda each: each.size_gb)
        while spare and sum(each.size_gb for each in needed + spare) > schedule.DISK_GB:
            shutil.rmtree(self.work / spare.pop().name)
