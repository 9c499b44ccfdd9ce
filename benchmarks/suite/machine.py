"""The machine that the benchmarks run on, read without importing torch or making a CUDA context."""

import hashlib
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pynvml
from results import Row

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Machine:
    def __init__(self, with_gpu: bool) -> None:
        self.gpu = None
        if with_gpu:
            try:
                pynvml.nvmlInit()
                self.gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
            except pynvml.NVMLError as error:
                sys.exit(
                    f"error: the benchmarks need an NVIDIA GPU and its driver ({error})\n"
                    "hint: --tiny runs shrunken jobs on the CPU"
                )

    def description(self) -> Row:
        """Rows have the same `machine` if they are from one GPU, and the host has not restarted."""
        identity = BOOT_ID.read_text() + (str(pynvml.nvmlDeviceGetUUID(self.gpu)) if self.gpu else "")
        return {
            "machine": hashlib.sha256(identity.encode()).hexdigest()[:8],
            "gpu": pynvml.nvmlDeviceGetName(self.gpu) if self.gpu else None,
            "cores": len(os.sched_getaffinity(0)),
            "torch": version("torch"),
        }

    def used_gib(self) -> float:
        """The driver's reading for the whole GPU."""
        if not self.gpu:
            return 0
        return pynvml.nvmlDeviceGetMemoryInfo(self.gpu, version=pynvml.nvmlMemory_v2).used / 2**30
