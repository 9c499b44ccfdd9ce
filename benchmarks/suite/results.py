"""The results file: one line of JSON for each run of one system, in the order in which they ended.

Every row has `version`, `run` (the run's name), `tiny`, `time`, `wall_s` and the keys of
`Machine.description`. It also has either `error`, or `step_s`, `losses` and the run's other figures.
Speed-ups and verdicts are not stored. They follow from the rows.
"""

import json
from pathlib import Path
from typing import Any

VERSION = 2
Row = dict[str, Any]


def load(path: Path, tiny: bool = False) -> list[Row]:
    """A line that an interrupted run left unfinished is passed over."""
    rows = []
    for line in path.read_text(errors="replace").splitlines():
        try:
            row = json.loads(line)
        except json.JSONDecodeError:
            if line.startswith("{") or not line:
                continue
            row = None
        if not isinstance(row, dict) or row.get("version") != VERSION or "run" not in row:
            raise SystemExit(f"error: {path} holds no results of format {VERSION}; name another file")
        rows.append(row)
    return [row for row in rows if row["tiny"] == tiny]


def append(path: Path, row: Row) -> None:
    unfinished = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write("\n" * unfinished + json.dumps({"version": VERSION} | row) + "\n")


def succeeded(row: Row | None) -> bool:
    return row is not None and "error" not in row


def latest_on(machine: str, rows: list[Row]) -> dict[str, Row]:
    """The last row of each run on one machine, by the run's name."""
    return {row["run"]: row for row in rows if row["machine"] == machine}
