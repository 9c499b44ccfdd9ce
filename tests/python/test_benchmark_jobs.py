"""jobs.py and bench.py of benchmarks/suite, with the jobs shrunk for the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

SUITE = Path(__file__).resolve().parents[2] / "benchmarks" / "suite"
# One process runs them all, and the last as the command does.
DRIVER = f"""
import json, sys
sys.path.insert(0, {str(SUITE)!r})
import jobs, targets
for run in {{run for target in targets.TARGETS.values() for run in target.runs if run.program == "jobs.py"}}:
    jobs.parse_arguments(run.arguments.split())
*lines, last = (f"{{line}} --tiny --steps 3 --budget 64MiB".split() for line in sys.argv[1:])
for words in lines:
    print(json.dumps(jobs.run(jobs.parse_arguments(words))))
sys.argv[1:] = last
jobs.main()
"""
RUNS = {
    "write qlora": "qlora --write --folder nf4",
    "write lora": "lora --write --folder plain",
    "write full": "full-14b --write --folder bf16",
    "qlora": "qlora memopt --folder nf4 --host-budget 4GiB --timeline timeline.json",
    "eager qlora": "qlora eager",
    "full": "full-14b memopt --folder bf16 --optimizer-state 8bit",
    "eager full": "full-14b eager --folder bf16",
    "eager chat": "chat eager",
    "chat": "chat trainer --wait",
}


def run_on_cpu(command, folder):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    return subprocess.run(command, input="\n", capture_output=True, text=True, cwd=folder, env=environment)


def weights_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def test_the_jobs_follow_eager_from_the_files_that_transformers_would_save(tmp_path):
    pytest.importorskip("bitsandbytes")
    command = [sys.executable, "-c", DRIVER, *RUNS.values()]
    done = run_on_cpu(command, tmp_path)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines.pop(-2) == "ready"
    rows = dict(zip(RUNS, map(json.loads, lines), strict=True))

    # Trainer weighs the batches by their tokens, and eager's bf16 weights lose most of a small update.
    for job, tolerance in ("qlora", 0.002), ("full", 0.02), ("chat", 0.02):
        assert rows[job]["mode"] == "planned"
        assert rows[job]["losses"] == pytest.approx(rows[f"eager {job}"]["losses"], abs=tolerance)
        assert rows[job]["grad_norms"] == pytest.approx(
            rows[f"eager {job}"]["grad_norms"], rel=10 * tolerance
        )
    assert done.stderr.count("step 3 in") == 6
    assert {"disk_gb_per_s", "disk_bound_s"} <= rows["qlora"].keys()
    assert json.loads((tmp_path / "timeline.json").read_text())

    # The tiny Llamas have the same weights.
    config = json.loads((tmp_path / "nf4" / "config.json").read_text())["quantization_config"]
    hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=hf.BitsAndBytesConfig.from_dict(config), device_map="cpu"
    ).save_pretrained(tmp_path / "new")
    written = weights_in(tmp_path / "nf4")
    torch.testing.assert_close(written, weights_in(tmp_path / "new"), rtol=0, atol=0)
    assert written["model.norm.weight"].eq(1).all()
    assert written["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.05)


def test_the_suite_runs_a_job_beside_its_peer(tmp_path):
    done = run_on_cpu([sys.executable, SUITE / "bench.py", "experts-24", "--tiny"], tmp_path)
    # Times on a busy CPU say nothing, so the speed-up and the prediction may miss.
    assert "; losses within" in done.stdout, done.stdout + done.stderr
    assert "; gradient norms within" in done.stdout
    done = run_on_cpu([sys.executable, SUITE / "markdown_tables.py", "results.jsonl", "--tiny"], tmp_path)
    assert "| Eager with checkpointing |" in done.stdout
