"""Times one system on one job that people really run, from Python on one GPU, and prints a JSON line.

Models are stock architectures with random weights. To load them from files, as people do, write those first:

    python jobs.py lora --write --folder DIR
    python jobs.py lora memopt --folder DIR --budget 8GiB
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import transformers as hf
import weight_files
from job_definitions import IMAGE_JOBS, LANGUAGE_JOBS
from measuring import measure
from processes import await_turn
from results import Row
from systems import SYSTEMS


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("job", choices=[*LANGUAGE_JOBS, *IMAGE_JOBS])
    add("system", nargs="?", choices=SYSTEMS)
    add("--folder", type=Path, help="load the weights from here")
    add("--write", action="store_true", help="write the weights to --folder, and run nothing")
    add("--budget", default="8GiB")
    add("--steps", type=int, default=8, help="updates, calls or new tokens")
    add("--prompts", type=int, default=2, help="for generate; the first warms up")
    add("--length", type=int, help="tokens in a row, for the jobs with LoRA on a Llama")
    add("--patience", type=float, default=120, help="start no step this many seconds after the first")
    add("--offload-layers", type=int, help="how many layers Unsloth streams from the host")
    add("--no-cudnn-attention", action="store_true", help="cuDNN plans each new shape slowly")
    add("--tiny", action="store_true", help="shrink the job, so that it runs on a CPU")
    add("--wait", action="store_true", help="import, print `ready`, and wait for a line on stdin")
    add = parser.add_argument_group("mem-opt's options").add_argument
    add("--mode", default="auto")
    add("--static", action="store_true")
    add("--host-budget", help="with --folder, the disk is timed before the run")
    add("--skip-disk-rate", action="store_true", help="do not time it")
    add("--offload-dir")
    add("--optimizer-state", choices=["full", "8bit"])
    add("--quantize", choices=["nf4", "int8", "fp8"])
    add("--timeline", type=Path, help="trace the last step to this file; from 3 steps on, step_s omits it")
    add("--ir", type=Path, help="write the plan to this file")
    options = parser.parse_intermixed_args(words)
    if options.write == bool(options.system) or (options.write and not options.folder):
        parser.error("name a system, or give --write and --folder")
    if min(options.steps, options.prompts) < 1:
        parser.error("--steps and --prompts must be at least 1")
    if options.folder and options.job in IMAGE_JOBS:
        parser.error("only the language models can come from a folder")
    if options.system == "trainer" and options.job in ("generate", *IMAGE_JOBS):
        parser.error("Trainer only runs the jobs that train a language model")
    for name in ("host_budget", "offload_dir", "optimizer_state", "quantize", "timeline", "ir"):
        if getattr(options, name) and (options.write or not SYSTEMS[options.system].is_memopt):
            parser.error(f"only mem-opt takes --{name.replace('_', '-')}")
    return options


def import_all(options: argparse.Namespace) -> None:
    """So that no time includes an import."""
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    names = [] if options.write else [*SYSTEMS[options.system].imports, "peft"]
    if importlib.util.find_spec("bitsandbytes"):  # PEFT would import it with the first adapter.
        names.append("bitsandbytes")
    if options.job in IMAGE_JOBS:
        names.append("diffusers.models.transformers")
    else:
        architecture, _ = LANGUAGE_JOBS[options.job]
        names.append(f"transformers.models.{architecture.family}.modeling_{architecture.family}")
        names.append("transformers.models.auto.modeling_auto")
    for name in names:
        importlib.import_module(name)
    hf.logging.disable_progress_bar()


def write(options: argparse.Namespace) -> Row:
    start = time.perf_counter()
    size = weight_files.write(LANGUAGE_JOBS[options.job][0], options.folder, options.tiny)
    return {"job": options.job, "written_bytes": size, "write_s": round(time.perf_counter() - start, 1)}


def run(options: argparse.Namespace) -> Row:
    if options.write:
        return write(options)
    if options.folder and not (options.folder / weight_files.INDEX).exists():
        sys.exit(f"error: {options.folder} has no weights; write them with --write")
    head = {name: getattr(options, name) for name in ("job", "system", "budget", "host_budget", "length")}
    if options.folder or options.job in IMAGE_JOBS or not LANGUAGE_JOBS[options.job][0].is_nf4:
        return head | measure(options)
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        write(options)
        return head | measure(options)


def main() -> None:
    options = parse_arguments(sys.argv[1:])
    import_all(options)
    if options.wait:
        await_turn()
    print(json.dumps(run(options)), flush=True)
    os._exit(0)  # Tearing down pinned memory takes longer than the measurement.


if __name__ == "__main__":
    main()
