"""The bookkeeping of benchmarks/suite/bench.py, with a script in place of the GPU's programs."""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

SUITE = Path(__file__).resolve().parents[2] / "benchmarks" / "suite"
# changes.json maps a part of a command line to the figures that it gives, or to what goes wrong.
PROGRAM = """
import json, os, sys, time
folder, name = os.path.split(sys.argv[0])
line = " ".join([name, *sys.argv[1:]])
log = lambda event: print(event, line, file=open(folder + "/log", "a"))
changes = {}
for part, change in json.load(open(folder + "/changes.json")).items():
    changes |= change if part in line else {}
if name != "mem-opt":
    log("prepare")
    if "unprepared" in changes:
        sys.exit(changes["unprepared"])
    if "--wait" not in line:
        sys.exit()
    print("ready", flush=True)
    sys.stdin.readline() or sys.exit()
log("time")
time.sleep(changes.get("sleep", 0))
if "error" in changes:
    raise MemoryError(changes["error"])
step = 0.01 if "memopt" in line or name == "mem-opt" else 0.02
result = dict.fromkeys(["lower_bound_seconds", "capture_seconds", "plan_seconds"], 1)
result |= {"arena_bytes": 1, "live_peak_bytes": 1}
result |= {"mode": "planned", "bound_by": "link", "parameter_count": 1, "host_bytes": 1, "host_gib": 20}
result |= {"step_s": step, "step_seconds": [step] * 4, "predicted_step_seconds": step, "first_step_s": 1}
result |= {"losses": [9, 8], "grad_norms": [1, 1], "reserved_gib" if name == "peers.py" else "driver_gib": 4}
print("{a library's banner}", json.dumps(result | changes), sep="\\n")
"""


@pytest.fixture
def suite(tmp_path, monkeypatch, capsys):
    for name in ("mem-opt", "jobs.py", "peers.py", "workloads.py"):
        (tmp_path / name).write_text(f"#!{sys.executable}{PROGRAM}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.syspath_prepend(SUITE)
    bench, machine, runner, tables = map(
        importlib.import_module, ["bench", "machine", "runner", "markdown_tables"]
    )
    monkeypatch.setattr(runner, "HERE", tmp_path)
    monkeypatch.setattr(runner.os, "sync", lambda: None)
    gpu = SimpleNamespace(used=0, uuid="first")
    answers = {"GetHandleByIndex": gpu, "GetMemoryInfo": gpu, "GetName": "H200"}
    for name, answer in answers.items():
        monkeypatch.setattr(machine.pynvml, f"nvmlDevice{name}", lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetUUID", lambda gpu: gpu.uuid)
    monkeypatch.setattr(machine.pynvml, "nvmlInit", lambda: None)
    results = tmp_path / "results.jsonl"

    def run(words, changes=None):
        (tmp_path / "log").write_text("")
        (tmp_path / "changes.json").write_text(json.dumps(changes or {}))
        flags = f"--results {results} --work-dir {tmp_path} --mem-opt {tmp_path}/mem-opt"
        monkeypatch.setattr(sys, "argv", f"bench.py {words} {flags}".split())
        status = bench.main()
        log = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
        timed = [words[1] if words[1] == "mem-opt" else words[3] for words in log if words[0] == "time"]
        return SimpleNamespace(status=status, log=log, timed=timed, output=capsys.readouterr().out)

    def print_tables(words):
        monkeypatch.setattr(sys, "argv", f"markdown_tables.py {results} {words}".split())
        tables.main()
        return capsys.readouterr().out

    return SimpleNamespace(run=run, print_tables=print_tables, results=results, gpu=gpu, bench=bench)


def test_preparation_precedes_timing_and_peers_are_shared(suite):
    done = suite.run("3b-6 lora-8 3b-16 lora-17")
    assert done.status == 0
    assert [words[0] for words in done.log] == ["prepare"] * 8 + ["time"] * 8
    assert " ".join(done.timed) == "mem-opt zero2-offload memopt unsloth liger mem-opt memopt unsloth"
    assert done.output.endswith("holds: 4\n")
    rows = [json.loads(line) for line in suite.results.read_text().splitlines()]
    assert len({(row["version"], row["machine"], row["gpu"], row["torch"]) for row in rows}) == 1


def test_a_second_invocation_resumes(suite):
    suite.run("3b-6")
    suite.results.write_text(suite.results.read_text() + '{"version": 2, "run": "mem-')
    done = suite.run("3b-6 3b-27")
    assert done.timed == ["mem-opt", "checkpointed"]
    assert done.status == 1
    assert "MISSED 2.00x zero2-offload, wanted 2.3x" in done.output
    assert suite.run("3b-6 --again").timed == ["mem-opt"]


def test_no_ratio_is_taken_between_machines(suite):
    done = suite.run("long-12 --skip-peer")
    assert (done.status, done.timed) == (0, ["memopt"])
    assert "long-12: incomplete" in done.output
    suite.gpu.uuid = "second"
    assert suite.run("long-12").timed == ["memopt", "liger"]
    suite.gpu.uuid = "third"
    assert suite.run("long-12").timed == []
    assert "long-12: incomplete" in suite.run("long-12 --again --skip-peer").output
    assert "2.00" in suite.print_tables("readme")
    suite.run("long-12 --again", {"memopt": {"error": "no room"}})
    assert "Failed" in suite.print_tables("readme")


@pytest.mark.parametrize(
    ("target", "changes", "miss"),
    [
        ("lora-8", {"memopt": {"driver_gib": 9}, "unsloth": {"grad_norms": [2, 2]}}, None),
        ("lora-8", {"liger": {"grad_norms": [1, 1.04]}}, "gradient norms"),
        ("long-12", {"liger": {"grad_norms": []}}, "gradient norms cannot"),
        ("long-12", {"memopt": {"losses": [9, 8.3]}}, "losses"),
        ("wan-lora-16", {"memopt": {"losses": [float("nan")]}}, "a loss"),
        ("wan-lora-16", {"memopt": {"driver_gib": 17.01}}, "driver"),
        ("wan-lora-16", {"memopt": {"predicted_step_seconds": 0.0111}}, "prediction +11.0%"),
        ("wan-lora-16", {"memopt": {"mode": "paged", "predicted_step_seconds": None}}, "no prediction"),
        ("wan-lora-16", {"memopt": {"plan_seconds": 29}}, "planning"),
        ("7b-24-8bit", {"--optimizer-state 8bit": {"host_bytes": 49 << 30}}, None),
        ("7b-24-8bit", {"--optimizer-state 8bit": {"host_bytes": 50 << 30}}, "host"),
        ("7b-24", {"mem-opt": {"losses": [9, 8.5]}}, "loss 9.00 to 8.50"),
    ],
)
def test_a_target_holds_only_within_every_limit(suite, target, changes, miss):
    done = suite.run(target, changes)
    assert done.status == done.output.count("MISSED") == bool(miss)
    assert not miss or f"MISSED {miss}" in done.output


def test_the_contexts_of_sleeping_processes_are_not_counted(suite):
    suite.gpu.used = 2**29
    assert "driver 3.50 GiB" in suite.run("wan-lora-16").output


def test_a_failed_run_gives_its_cause_and_the_rest_go_on(suite):
    changes = {
        "long memopt": {"error": "no room"},
        "unsloth": {"unprepared": "not installed"},
        "workloads.py": {"unprepared": "disk full"},
    }
    done = suite.run("long-12 lora-8 vit-8 experts-24", changes)
    assert done.status == 1
    assert done.timed == ["memopt", "memopt", "liger", "memopt", "checkpointed"]  # No peer of a failed run.
    for cause in ("MemoryError: no room", "importing: exit status 1: not installed", "disk full"):
        assert cause in done.output
    assert done.output.endswith("failed: 3, holds: 1\n")
    assert suite.run("lora-8").timed == ["unsloth"]


def test_time_limits_stop_a_run_and_start_no_other(suite):
    done = suite.run("wan-lora-16 --time-limit 0.1", {"memopt": {"sleep": 60}})
    assert "time limit" in done.output
    done = suite.run("experts-24 --stop-after 1", {"memopt": {"sleep": 1}})
    assert done.status == 3
    assert "checkpointed" not in done.timed


def test_a_wave_fits_the_disk_and_the_host(suite):
    targets, next_wave = suite.bench.TARGETS, suite.bench.schedule.next_wave
    assert len(next_wave([*targets["qlora-12"].runs, targets["full-14b-24"].ours], 1000)) == 2
    small = [replace(targets["lora-8"].ours, arguments=str(number)) for number in range(20)]
    assert len(next_wave(small, 1000)) == 16
    assert len(next_wave([targets["wan-lora-16"].ours, *small], 1000)) == 7


def test_inputs_make_way_for_the_next_wave(suite, tmp_path):
    suite.run("qlora-12 full-14b-24")
    assert [folder.name for folder in (tmp_path / "inputs").iterdir()] == ["full-14b"]


def test_tables_come_from_the_results(suite, tmp_path):
    suite.run("long-12 3b-27")
    assert "| `3b-27` | 10.0 ms |" in suite.print_tables("")
    document = tmp_path / "README.md"
    for old in ("", "| Old |\n|---|\n| 1 |\n"):
        document.write_text(f"Before.\n\n<!-- table: readme -->\n{old}\nAfter.\n")
        suite.print_tables(f"--update {document}")
        assert document.read_text() == f"Before.\n\n{suite.print_tables('readme')}After.\n"
    cells = "10.0 ms | 4.0 GiB | 20.0 GiB | Liger with checkpointing | 20.0 ms | 4.0 GiB | 20.0 GiB | 2.00"
    assert cells in document.read_text()


def test_the_plot_comes_from_the_results(suite, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    suite.run("xl-8 3b-27 long-12")
    monkeypatch.setattr(sys, "argv", ["plot.py", str(suite.results), str(tmp_path / "speed.svg")])
    importlib.import_module("plot").main()
    assert "ZeRO-Offload" in (tmp_path / "speed.svg").read_text()


def test_another_file_is_not_taken_for_results(suite):
    suite.results.write_text("notes\n")
    with pytest.raises(SystemExit, match="holds no results"):
        suite.run("vit-8")
    assert suite.results.read_text() == "notes\n"
