"""The kernel's reading of this process's memory, in bytes."""

import re
from pathlib import Path


def reading(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def forget_peak():
    """Returns what the process has now."""
    before = reading("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    return before
