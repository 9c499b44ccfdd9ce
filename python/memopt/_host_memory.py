"""Keeps copies of a model's tensors from exceeding the host budget, by moving them to files."""

import contextlib
import ctypes
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt._errors import Error

SMALLEST_IN_FILE = 64 << 10
OVERHEAD = 128 << 20  # The runtime leaves as much for plans, threads and the like.
LIBC = ctypes.CDLL(None)


class CopySpill:
    def __init__(self, host_budget: object, offload_dir: str) -> None:
        self._budget, self._folder = str(host_budget).lower().strip(), offload_dir

    def has_room_for(self, size: int) -> bool:
        if self._budget == "auto":
            return size + OVERHEAD <= available_memory() * 0.97
        return size + OVERHEAD <= bytes_in(self._budget) - number_in("/proc/self/status", "VmRSS:") * 1024

    def keep(self, copy: Tensor) -> Tensor:
        """Comes after each new copy, and gives the one to use."""
        if copy.nbytes < SMALLEST_IN_FILE or self.has_room_for(copy.nbytes):
            return copy
        trim_heap()  # Of the earlier copies.
        return in_file(copy, self._folder or cache_folder())


def in_file(values: Tensor, folder: str) -> Tensor:
    """A copy whose pages the system can drop. Its file has no name, and goes with the last use of it."""
    size = values.untyped_storage().nbytes()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # A write through the mapping would count towards the process, and a full disk would end that.
            file.write((ctypes.c_char * size).from_address(values.untyped_storage().data_ptr()))
            file.flush()
            path = f"/proc/self/fd/{file.fileno()}"
            storage: Any = torch.UntypedStorage.from_file(path, shared=True, nbytes=size)
    except OSError as error:
        raise Error(
            f"the host has no room for a copy of the weights, and neither has {folder}: {error.strerror}\n"
            "hint: free some space, choose another offload_dir, or raise host_budget"
        ) from None
    return values.new_empty(0).set_(storage, values.storage_offset(), values.shape, values.stride())


def trim_heap() -> None:
    """Small objects between freed tensors keep `malloc` from using their room again, or giving it back."""
    LIBC.malloc_trim(0)


def cache_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "mem-opt/weights")


def bytes_in(size: str) -> float:
    """The runtime has accepted `size`. A rare spelling counts as zero, which only sends more to files."""
    if not (found := re.fullmatch(r"([\d.e+]+)\s*(?:(%)|([kmgt]?)(i?b?))", size)):
        return 0
    number, percent, prefix, rest = found.groups()
    if percent:
        total = min(number_in("/proc/meminfo", "MemTotal:") * 1024, *map(limit_of, cgroups()))
        return total * float(number) / 100
    return float(number) * (1000 if rest == "b" else 1024) ** " kmgt".index(prefix or " ")


def anonymous_memory() -> float:
    return number_in("/proc/self/status", "RssAnon:") * 1024


def available_memory() -> float:
    """The kernel can reclaim a cgroup's file cache, but not its shared memory."""
    available = number_in("/proc/meminfo", "MemAvailable:") * 1024
    for group in cgroups():
        if (limit := limit_of(group)) < math.inf:
            kinds = "anon ", "total_rss ", "shmem "
            available = min(available, limit - sum(number_in(group / "memory.stat", each) for each in kinds))
    return available


def cgroups() -> Iterator[Path]:
    """The folders of those that can limit the process's memory. Some may not exist."""
    yield Path("/sys/fs/cgroup")
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", text_of("/proc/self/cgroup"), re.MULTILINE):
        yield from (Path("/sys/fs/cgroup", controller, each) for each in (path, *Path(path).parents))


def limit_of(group: Path) -> float:
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    return min(number_in(group / file) or math.inf for file in files)


def number_in(file: str | Path, key: str = "") -> float:
    """The one after `key` at the start of a line, or zero."""
    found = re.search(rf"^{key}\s*(\d+)", text_of(file), re.MULTILINE)
    return int(found[1]) if found else 0


def text_of(file: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(file).read_text()
    return ""
