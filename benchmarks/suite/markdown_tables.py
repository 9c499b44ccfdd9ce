"""Prints Markdown tables from a results file of bench.py, or puts them into documents.

In a document, the line `<!-- table: NAME -->` marks where a table stands.
"""

# ruff: noqa: RUF001

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import results
from results import Row
from runs import Run
from targets import GROUPS, TARGETS
from verdicts import Outcome, latest, outcome, planning_seconds, prediction_error

SYSTEMS = {
    "memopt": "mem-opt in a hand-written loop",
    "static": "mem-opt with `static=True`",
    "padded": "mem-opt, padded to 1,024",
    "resident": "Eager",
    "eager": "Eager",
    "infer-resident": "Eager inference",
    "checkpointed": "Eager with checkpointing",
    "compiled": "`torch.compile` on each block",
    "floor": "Forward and backward alone",
    "zero-offload": "DeepSpeed ZeRO-Offload",
    "zero2-offload": "DeepSpeed ZeRO-Offload",
    "zero3-offload": "DeepSpeed ZeRO-3 with offload",
    "liger": "Liger with checkpointing",
    "liger-resident": "Liger",
    "unsloth": "Unsloth",
    "device-map": "accelerate's `device_map`",
    "group-offload": "diffusers' group offloading",
}
MARKED_TABLE = re.compile(r"^(<!-- table: (\S+) -->)\n*(?:\|.*\n?)*", re.MULTILINE)


@dataclass(frozen=True)
class Line:
    """A target beside one of its peers."""

    name: str
    found: Outcome
    peer: Run | None

    @property
    def ours(self) -> Row:
        return self.found.ours

    @property
    def theirs(self) -> Row:
        return self.found.of(self.peer)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value, unit = (1000 * seconds, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"


def formatted(pattern: str, value: float | None) -> str:
    return "" if value is None else pattern.format(value).replace("-", "−")


def gib(value: float | None) -> str:
    return formatted("{:.1f} GiB", value)


def step(line: Line, run: Run | None) -> str:
    if run is None:
        return ""
    return duration(line.found.of(run).get("step_s")) or ("Failed" if run in line.found.rows else "Not run")


def peer_name(line: Line) -> str:
    if line.peer is None:
        return ""
    return SYSTEMS[line.peer.system] + ", streaming layers" * ("--offload-layers" in line.peer.arguments)


Columns = dict[str, Callable[[Line], str]]
OUR_COLUMNS: Columns = {
    "Target": lambda line: f"`{line.name}`",
    "Job": lambda line: line.found.target.title,
    "Step": lambda line: step(line, line.found.target.ours),
    "GPU": lambda line: gib(line.ours.get("driver_gib")),
    "Host": lambda line: gib(line.ours.get("host_gib")),
    "Predicted": lambda line: duration(line.ours.get("predicted_step_seconds")),
    "Against measured": lambda line: formatted("{:+.1%}", prediction_error(line.ours)),
    "Lower bound": lambda line: duration(line.ours.get("lower_bound_seconds")),
    "Planning": lambda line: formatted("{:.1f} s", planning_seconds(line.ours) if line.ours else None),
    "To the first step": lambda line: formatted("{:.1f} s", line.ours.get("first_step_s")),
    "Wanted": lambda line: formatted("{:.3g}×", line.found.target.speedup),
}
PEER_COLUMNS: Columns = {
    "Peer": peer_name,
    "Its step": lambda line: step(line, line.peer),
    # For the peers of fixed shape, this is what PyTorch's allocator reserved, without the CUDA context.
    "Its GPU": lambda line: gib(line.theirs.get("driver_gib", line.theirs.get("reserved_gib"))),
    "Its host": lambda line: gib(line.theirs.get("host_gib")),
    "Speed-up": lambda line: formatted("{:.2f}×", line.found.speedup(line.peer)),
}

BESIDE_PEER = "Peer, Its step, Its GPU, Speed-up, Wanted"
JOB = "Target, Job, Step, GPU, Host"
PLANNED = [
    name
    for group in ("fixed", "untuned", "adapters", "small-hosts")
    for name in GROUPS[group]
    if TARGETS[name].is_predicted
]
TABLES = {
    "readme": (GROUPS["readme"], "Job, Step, GPU, Host, Peer, Its step, Its GPU, Its host, Speed-up"),
    "fixed": (GROUPS["fixed"], f"Target, Step, GPU, Host, {BESIDE_PEER}"),
    "untuned": (GROUPS["untuned"], "Target, Step, GPU, Host, Peer, Its step, Its GPU, Speed-up"),
    "no-clip": (GROUPS["no-clip"], "Target, Step, Predicted, Lower bound"),
    "adapters": (GROUPS["adapters"], f"{JOB}, {BESIDE_PEER}"),
    "python": (GROUPS["python"], "Target, Job, Step, Peer, Its step, Speed-up, Wanted"),
    "shapes": (GROUPS["shapes"], f"{JOB}, To the first step, {BESIDE_PEER}"),
    "generating": (GROUPS["generating"], f"Target, Step, GPU, Host, {BESIDE_PEER}"),
    "small-hosts": (GROUPS["small-hosts"], f"{JOB}, To the first step, {BESIDE_PEER}"),
    "prediction": (
        PLANNED,
        "Target, Predicted, Against measured, Lower bound, Planning",
    ),
}
NAMES = [*TABLES, "machines"]


def target_cells(names: list[str], headings: list[str], rows: list[Row]) -> list[list[str]]:
    """A target that was not run has no line. Each further peer has one, with mem-opt's cells left empty."""
    cells = []
    for name in names:
        if not (found := outcome(TARGETS[name], rows)).rows:
            continue
        if found != latest(found.target, rows):
            print(f"note: {name} shows an earlier run, since the last one lacks a peer", file=sys.stderr)
        first, *others = [Line(name, found, peer) for peer in found.target.peers] or [Line(name, found, None)]
        cells.append([(OUR_COLUMNS | PEER_COLUMNS)[heading](first) for heading in headings])
        for line in others if "Peer" in headings else []:
            cells.append([PEER_COLUMNS[each](line) if each in PEER_COLUMNS else "" for each in headings])
    return cells


def machine_cells(rows: list[Row]) -> list[list[str]]:
    machines: dict[tuple[str, ...], list[str]] = {}
    for name, target in TARGETS.items():
        if row := outcome(target, rows).rows.get(target.ours):
            key = row["machine"], row["gpu"] or "None", str(row["cores"]), row["torch"]
            machines.setdefault(key, []).append(f"`{name}`")
    return [[*key, ", ".join(names)] for key, names in machines.items()]


def table(name: str, rows: list[Row]) -> str:
    if name == "machines":
        headings, cells = ["Machine", "GPU", "Cores", "torch", "Targets"], machine_cells(rows)
    else:
        headings = TABLES[name][1].split(", ")
        cells = target_cells(TABLES[name][0], headings, rows)
    head, *lines = (f"| {' | '.join(line)} |\n" for line in [headings, *cells])
    return "".join([head, "|---" * len(headings) + "|\n", *lines]) if lines else ""


def update(document: Path, rows: list[Row]) -> None:
    def replacement(match: re.Match[str]) -> str:
        marker, name = match.groups()
        if name not in NAMES:
            sys.exit(f"error: {document} marks an unknown table, {name}; the tables are {', '.join(NAMES)}")
        if not (text := table(name, rows)):
            print(f"note: no results for the table {name}, so it stays as it is", file=sys.stderr)
            return match[0]
        has_text_after = "|" not in match[0] and match.end() < len(match.string)
        return f"{marker}\n{text}" + "\n" * has_text_after

    text, count = MARKED_TABLE.subn(replacement, document.read_text())
    if not count:
        sys.exit(f"error: {document} marks no table; put `<!-- table: NAME -->` on the line above each")
    document.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--update", nargs="+", type=Path, default=[], help="rewrite these documents' tables")
    parser.add_argument("--tiny", action="store_true", help="use the rows that `bench.py --tiny` wrote")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.tables if name not in NAMES]:
        parser.error(f"unknown tables: {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    try:
        rows = results.load(options.results, options.tiny)
        for document in options.update:
            update(document, rows)
    except OSError as error:
        sys.exit(f"error: {error}")
    for name in options.tables or ([] if options.update else NAMES):
        if text := table(name, rows):
            print(f"<!-- table: {name} -->\n{text}")


if __name__ == "__main__":
    main()
