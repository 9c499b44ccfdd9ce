"""Times `mem-opt train` on batches of every length, and on the same batches padded to the longest.

Prints a JSON line for each. A time covers all steps and whatever planning they need, from an empty cache.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import runs
import torch
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mem_opt", help="the mem-opt program")
    parser.add_argument("--workload", default="gpt2-medium", choices=WORKLOADS)
    parser.add_argument("--budget", default="4GiB")
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs=2, default=[64, 1024], metavar=("LEAST", "MOST"))
    parser.add_argument("--work-dir", type=Path, help="keep the traced model here for the next invocation")
    parser.add_argument("--attention", help="as for mem-opt; cuDNN builds a kernel for each new length")
    args = parser.parse_args()

    torch.manual_seed(0)
    least, most = args.lengths
    lengths = [most, *torch.randint(least, most + 1, (args.batches - 1,)).tolist()]
    tokens = torch.randint(WORKLOADS[args.workload].config.vocab_size, (args.batches, args.rows, most))
    kinds = {
        "as_they_come": [(rows[:, :length].clone(),) for rows, length in zip(tokens, lengths, strict=True)],
        "padded": [(rows.clone(),) for rows in tokens],
    }
    with tempfile.TemporaryDirectory() as scratch:
        model = runs.traced(args.workload, args.work_dir or Path(scratch))
        for kind, batches in kinds.items():
            torch.save(batches, inputs := Path(scratch) / f"{kind}.pt")
            command = [args.mem_opt, "train", f"{model}.pt", "--inputs", inputs, "--budget", args.budget]
            command += ["--steps", str(args.batches), "--lr", "1e-5", "--clip", "1", "--json"]
            command += ["--attention", args.attention] if args.attention else []
            environment = os.environ | {"XDG_CACHE_HOME": f"{scratch}/{kind}"}
            run = json.loads(subprocess.check_output(command, env=environment))
            seconds = run["step_seconds"]
            result = {
                "batches": kind,
                "seconds": round(sum(seconds), 2),
                "steps": [round(each, 3) for each in seconds],
            }
            print(
                json.dumps(result | {key: run[key] for key in ("solver_runs", "plans_from_templates")}),
                flush=True,
            )


if __name__ == "__main__":
    main()
