"""The kernel's reading of host memory for LoRA from files: `python host_peaks.py FOLDER`."""

import multiprocessing
import sys
from pathlib import Path

import torch
from adapters import from_files, llama, lora, text, tune
from process_memory import forget_peak, reading
from twins import optimize

MIB = 2**20
FOLDER = Path(sys.argv[1])
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
WEIGHTS = 384 * MIB
OVERHEAD = 128 * MIB  # What mem-opt allows for plans, threads and the like.
SLACK = 64 * MIB  # Without a host budget, the arena and any offloads come on top.


def run(name, room, load, **options):
    llama().save_pretrained(FOLDER / name)
    tune(optimize(lora(from_files(FOLDER / name)), text()[0]), text(1))  # This loads the libraries' code.
    before = forget_peak()
    if name == "disk":
        options["host_budget"] = before + room + OVERHEAD
    model = optimize(
        lora(from_files(FOLDER / "large", **load)),
        options.pop("example", text()[0]),
        budget="16MiB",
        **options,
    )
    tune(model, text(1))
    model.save_checkpoint(FOLDER / name / "run")
    peak = reading("VmHWM") - before
    print(f"{name} peaks at {peak // MIB} MiB", flush=True)
    assert peak < room + OVERHEAD + (0 if name == "disk" else SLACK)


def in_child(work, *args, **kwargs):
    child = multiprocessing.get_context("fork").Process(target=work, args=args, kwargs=kwargs)
    child.start()
    child.join()
    assert child.exitcode == 0


in_child(lambda: llama(**SIZES).save_pretrained(FOLDER / "large", max_shard_size="100MB"))
in_child(run, "plain", WEIGHTS, {})
in_child(run, "no_example", WEIGHTS, {}, example=None)
in_child(run, "converted", WEIGHTS // 2, {"dtype": torch.bfloat16})
in_child(run, "nf4", WEIGHTS // 7, {}, quantize="nf4")
in_child(run, "disk", WEIGHTS // 2, {})
