"""A child process that never outlasts its time limit, and whose failure has a cause that fits in a row."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from results import Row

POLL_S = 0.02


class Failure(Exception):
    pass


def await_turn() -> None:
    """The child's side of `await_ready` and `release`. It ends the process if no line ever comes."""
    print("ready", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


class Process:
    """Its output goes to files, so it never waits for a reader."""

    def __init__(self, command: list[str], environment: dict[str, str], folder: Path, log: Path) -> None:
        self.output, self.log = folder / "stdout", log
        with self.output.open("w") as output, log.open("w") as errors:
            self.child = subprocess.Popen(
                command, 0, stdin=subprocess.PIPE, stdout=output, stderr=errors, cwd=folder, env=environment
            )

    def lines(self) -> list[str]:
        return self.output.read_text(errors="replace").splitlines()

    def await_ready(self, limit_s: float) -> None:
        """Until a script that was given --wait has done its imports."""
        self.wait(limit_s, until=lambda: "ready" in self.lines())

    def release(self) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):  # `wait` tells why it has ended.
            self.child.stdin.write(b"\n")

    def wait(self, limit_s: float, until: Callable[[], bool | None] = lambda: False) -> None:
        deadline = time.monotonic() + limit_s
        while self.child.poll() is None and not until():
            if time.monotonic() > deadline:
                self.stop()
                raise Failure(f"stopped at its time limit of {limit_s:.0f} s: {self.last_words()}")
            time.sleep(POLL_S)
        if status := self.child.returncode:
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise Failure(f"{ending}: {self.last_words()}")

    def result(self) -> Row:
        """The last JSON object that it printed. Libraries print other things around it."""
        lines = self.lines()
        for index in reversed(range(len(lines))):
            if lines[index].startswith("{"):
                with suppress(json.JSONDecodeError):
                    return json.JSONDecoder().raw_decode("\n".join(lines[index:]))[0]
        raise Failure(f"it printed no result: {self.last_words()}")

    def last_words(self) -> str:
        """A traceback's frames are indented, and are left out."""
        lines = self.log.read_text(errors="replace").splitlines() or self.lines()
        words = [line[:300] for line in lines if line[:1].strip() and not line.startswith("Traceback")]
        return " | ".join(words[-4:])

    def stop(self) -> None:
        self.child.kill()
        self.child.wait()
        assert self.child.stdin
        self.child.stdin.close()
