"""The bookkeeping of benchmarks/suite/compare.py, with scripts in place of the GPU's programs."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

SUITE = Path(__file__).resolve().parents[2] / "benchmarks" / "suite"
LOG = "import json, sys\nlog = lambda *words: print(*words, file=open(sys.path[0] + '/log', 'a'))\n"
SCRIPTS = {
    "workloads.py": "log('trace', sys.argv[1]); open(f'{sys.argv[2]}/{sys.argv[1]}.batches.pt', 'w')",
    "peers.py": """
if sys.argv[1] == '--build-deepspeed':
    sys.exit(log('build'))
print('ready', flush=True)
if sys.stdin.readline():
    log('time', sys.argv[2])
    print(json.dumps({'workload': sys.argv[1], 'peer': sys.argv[2], 'step_s': 0.02, 'losses': [9, 8]}))
""",
    "mem-opt": """
log('time mem-opt')
keys = 'predicted_step lower_bound capture plan'.split(), 'arena live_peak host'.split()
print(json.dumps({f'{key}_{unit}': 1 for unit, names in zip(('seconds', 'bytes'), keys) for key in names}
    | {'mode': 'planned', 'bound_by': '', 'parameter_count': 1}
    | {'step_seconds': [0.01] * 4, 'losses': [9, 8]}))
""",
}


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs compare.py, and returns its exit status and what the scripts did."""
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\n{LOG}{text}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.syspath_prepend(SUITE)
    compare = importlib.import_module("compare")
    monkeypatch.setattr(compare.runs, "HERE", tmp_path)
    monkeypatch.setattr(compare.runs.os, "sync", lambda: None)
    for name in ("nvmlInit", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"):
        monkeypatch.setattr(compare.pynvml, name, lambda *_: SimpleNamespace(used=0))

    def run(*targets):
        (tmp_path / "log").write_text("")
        flags = ["--results", tmp_path / "results.jsonl", "--work-dir", tmp_path]
        monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, [tmp_path / "mem-opt", *targets, *flags])])
        return compare.main(), (tmp_path / "log").read_text().splitlines()

    return run


def test_preparation_precedes_timing_and_a_second_invocation_resumes(invoke, tmp_path):
    status, log = invoke("3b-6", "vit-8")
    assert status == 0
    assert sorted(log[:3]) == ["build", "trace llama-3b", "trace vit-large"]
    assert [line.split()[1] for line in log[3:]] == [
        "mem-opt",
        "zero2-offload",
        "mem-opt",
        "resident",
        "checkpointed",
    ]

    results = tmp_path / "results.jsonl"
    judged, reported = map(json.loads, results.read_text().splitlines())
    assert (judged["holds"], judged["speedup"], reported["holds"]) == (True, 2, None)
    results.write_text(results.read_text() + '{"version": 1, "target": "3b-2')

    status, log = invoke("3b-6", "vit-8", "3b-27")
    assert status == 1  # It wants 2.3 times the peer's speed.
    assert log == ["time mem-opt", "time checkpointed"]


@pytest.mark.parametrize(("host_gib", "status"), [(49, 0), (50, 1)])
def test_the_8_bit_target_holds_only_on_a_small_host(invoke, tmp_path, host_gib, status):
    program = tmp_path / "mem-opt"
    text = program.read_text().replace("'time mem-opt'", "*sys.argv")
    program.write_text(text.replace("'bound_by'", f"'host_bytes': {host_gib << 30}, 'bound_by'"))
    found, log = invoke("7b-24-8bit")
    assert found == status
    assert "--optimizer-state 8bit" in log[1]


def test_another_file_is_not_taken_for_results(invoke, tmp_path):
    (tmp_path / "results.jsonl").write_text("notes\n")
    with pytest.raises(SystemExit, match="holds no results"):
        invoke("vit-8")
    assert (tmp_path / "results.jsonl").read_text() == "notes\n"
