"""benchmarks/suite/jobs.py, with its jobs shrunk for the CPU."""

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
import jobs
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


def weights_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def test_the_jobs_follow_eager_from_the_files_that_transformers_would_save(tmp_path):
    pytest.importorskip("bitsandbytes")
    command = [sys.executable, "-c", DRIVER, *RUNS.values()]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    done = subprocess.run(command, input="\n", capture_output=True, text=True, cwd=tmp_path, env=environment)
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
