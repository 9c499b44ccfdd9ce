"""Keeps copies of a model's tensors from exceeding the host budget, by moving them to files."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt import _C
from memopt._errors import Error

SMALLEST_IN_FILE = 64 << 10
LIBC = ctypes.CDLL(None)


class CopySpill:
    def __init__(self, options: _C.Options, offload_dir: str) -> None:
        self._options, self._folder = options, offload_dir

    def has_room_for(self, size: int) -> bool:
        return size <= self._options.free_host_memory()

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


def anonymous_memory() -> int:
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * mmap.PAGESIZE
