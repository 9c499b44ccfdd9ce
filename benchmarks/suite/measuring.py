"""Times a system on a job, and reads its memory from the driver and the kernel."""

import contextlib
import gc
import resource
import statistics
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise

import torch
import weight_files
from architectures import DEVICE
from job_definitions import make_job
from results import Row
from systems import SYSTEMS, Norm, Runner

REPORTED = (
    "mode",
    "paged_because",
    "min_budget_bytes",
    "planned_host_bytes",
    "to_device_bytes",
    "to_host_bytes",
    "from_disk_bytes",
    "predicted_step_seconds",
    "lower_bound_seconds",
    "bound_by",
    "capture_seconds",
    "plan_seconds",
)
# Tearing down pinned memory takes longer than a measurement, so the process ends without it.
KEPT: list[Runner] = []


def host_gib() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)


def reported(report: object) -> Row:
    return {key: getattr(report, key) for key in REPORTED}


@contextlib.contextmanager
def driver_readings() -> Iterator[list[float]]:
    """In GiB, of the whole GPU."""
    readings, done = [0.0], threading.Event()

    def poll() -> None:
        import pynvml

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not done.wait(0.02):
            readings.append(pynvml.nvmlDeviceGetMemoryInfo(gpu, version=pynvml.nvmlMemory_v2).used / 2**30)

    if DEVICE == "cuda":
        threading.Thread(target=poll, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


def progress(start: float, text: str) -> None:
    print(f"{time.perf_counter() - start:6.1f} s, host {host_gib()} GiB: {text}", file=sys.stderr, flush=True)


def step_seconds(seconds: list[float], options: Namespace) -> float:
    """The first step warms up. Any later planning or compiling counts."""
    later = seconds[1:] or seconds
    if options.job == "chat":
        return statistics.mean(later)
    return statistics.median(later) / (options.steps if options.job == "generate" else 1)


def timed_run(options: Namespace) -> Row:
    system, start = SYSTEMS[options.system], time.perf_counter()
    job = make_job(options, system.is_memopt)
    loaded = time.perf_counter()
    progress(start, "loaded")
    runner = system.set_up(job, options)
    gc.collect()  # The original module may be on the GPU.
    torch.cuda.empty_cache()
    progress(start, "set up")
    times, losses, norms = [time.perf_counter()], [], []

    def trace_if_last() -> None:
        if options.timeline and len(times) == job.steps:
            runner.model.trace_next_step()

    def after_step(loss: float, norm: Norm) -> bool:
        losses.append(round(loss, 4))
        if norm is not None:
            norms.append(float(f"{float(norm):.4g}"))
        times.append(time.perf_counter())
        took = times[-1] - times[-2]
        progress(start, f"step {len(losses)} in {took:.3f} s, loss {loss:.4f}, GPU {max(readings):.2f} GiB")
        trace_if_last()
        return times[-1] - times[1] <= options.patience

    with driver_readings() as readings:
        trace_if_last()
        runner.run(job, options, after_step)
    seconds = [round(end - begin, 3) for begin, end in pairwise(times)]
    leaves_traced_out = options.timeline and len(seconds) == job.steps > 2
    result = {
        "step_s": round(step_seconds(seconds[:-1] if leaves_traced_out else seconds, options), 4),
        "first_step_s": round(times[1] - start, 1),
        "driver_gib": round(max(readings), 2),
        "host_gib": host_gib(),
        "load_s": round(loaded - start, 1),
        "setup_s": round(times[0] - loaded, 1),
        "seconds": seconds,
        "losses": losses,
        "grad_norms": norms,
    }
    if system.is_memopt:
        result |= reported(runner.model.report())
    if options.timeline:
        options.timeline.write_text(runner.model.timeline())
    if options.ir:
        options.ir.write_text(runner.model.ir())
    KEPT.append(runner)
    return result


def measure(options: Namespace) -> Row:
    torch.backends.cuda.enable_cudnn_sdp(not options.no_cudnn_attention)
    if not (options.host_budget and options.folder) or options.skip_disk_rate:
        return timed_run(options)
    start = time.perf_counter()
    rate = weight_files.disk_rate(options.folder)
    progress(start, f"the disk reads {rate / 1e9:.2f} GB/s" if rate else "the disk has no direct reads")
    result = timed_run(options)
    result["disk_gb_per_s"] = rate and round(rate / 1e9, 3)
    result["disk_bound_s"] = rate and round(result["from_disk_bytes"] / rate, 4)
    return result
