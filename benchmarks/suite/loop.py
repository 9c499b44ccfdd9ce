"""Times a workload in the ordinary Python loop, with the settings and the measure that bench.py uses for
`mem-opt train`. Prints one JSON object."""

import argparse
import json
import os
import statistics
import time
from itertools import pairwise

import torch
from measuring import driver_readings, host_gib, reported
from processes import await_turn
from workloads import WORKLOADS, build

import memopt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt2-xl", choices=WORKLOADS)
    parser.add_argument("--budget", default="8GiB")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--scheduler", action="store_true", help="change the learning rate at every step")
    parser.add_argument("--static", action="store_true", help="skip the module's Python")
    parser.add_argument("--wait", action="store_true", help="as for jobs.py")
    args = parser.parse_args()
    if args.steps < 5:
        parser.error("--steps must be 5 or more, since the first and the last ones are not counted")

    WORKLOADS[args.workload].model_class()  # So that no time includes its import.
    if args.wait:
        await_turn()

    started = time.perf_counter()
    module, tokens = build(args.workload, "cuda" if torch.cuda.is_available() else "cpu")
    module, tokens = module.cpu(), tokens.cpu()
    torch.cuda.empty_cache()
    model = memopt.optimize(module, (tokens,), budget=args.budget, static=args.static)
    del module
    optimizer = memopt.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, clip=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps) if args.scheduler else None

    losses, times = [], [time.perf_counter()]
    with driver_readings() as readings:
        for _ in range(args.steps):
            loss = model(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
            losses.append(loss.item())
            times.append(time.perf_counter())

    seconds = [round(end - start, 4) for start, end in pairwise(times)]
    result = {
        "step_s": statistics.median(seconds[2:-1]),
        "first_step_s": round(times[1] - started, 1),
        "driver_gib": round(max(readings), 2),
        "host_gib": host_gib(),
        "seconds": seconds,
        "losses": losses,
    }
    print(json.dumps(result | reported(model.report())), flush=True)
    os._exit(0)  # Tearing down pinned memory takes longer than the measurement.


if __name__ == "__main__":
    main()
