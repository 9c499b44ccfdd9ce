"""The benchmarks' results file: one line of JSON for each finished target."""

import json
from pathlib import Path
from typing import Any

VERSION = 1
Row = dict[str, Any]


def load(path: Path) -> dict[str, Row]:
    """The last row of each target. A line that an interrupted run left unfinished is passed over."""
    rows = {}
    for line in path.read_text(errors="replace").splitlines():
        try:
            row = json.loads(line)
        except json.JSONDecodeError:
            if line.startswith("{") or not line:
                continue
            row = None
        if not isinstance(row, dict) or row.get("version") != VERSION or "target" not in row:
            raise SystemExit(
                f"error: {path} holds no results of this version of compare.py; name another file"
            )
        rows[row["target"]] = row
    return rows


def append(path: Path, row: Row) -> None:
    unfinished = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write("\n" * unfinished + json.dumps({"version": VERSION} | row) + "\n")
