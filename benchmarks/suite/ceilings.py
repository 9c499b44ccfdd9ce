"""Measures the limits that bound any offload plan: the host link, host memory and Adam on the CPU.

Run it with THP_MEM_ALLOC_ENABLE=1 to put the host buffers on huge pages.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

GIB = 2**30


def seconds(work: Callable[[], object], runs: int = 3) -> float:
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / runs


def main() -> None:
    device = [torch.empty(2 * GIB, dtype=torch.uint8, device="cuda") for _ in range(2)]
    start = time.perf_counter()
    torch.empty(2 * GIB, dtype=torch.uint8, pin_memory=True)
    print(f"cudaHostAlloc       {2 * GIB / (time.perf_counter() - start) / 1e9:6.1f} GB/s")
    start = time.perf_counter()
    host = [torch.ones(2 * GIB, dtype=torch.uint8) for _ in range(2)]
    for buffer in host:
        torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.numel(), 0)
    print(f"touch and register  {4 * GIB / (time.perf_counter() - start) / 1e9:6.1f} GB/s")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def copy(up: bool, down: bool, times: int = 1) -> None:
        for _ in range(times):
            if up:
                with torch.cuda.stream(streams[0]):
                    device[0].copy_(host[0], non_blocking=True)
            if down:
                with torch.cuda.stream(streams[1]):
                    host[1].copy_(device[1], non_blocking=True)

    for name, up, down in (
        ("host to device", True, False),
        ("device to host", False, True),
        ("both, each way", True, True),
    ):
        print(f"{name:19} {2 * GIB / seconds(partial(copy, up, down)) / 1e9:6.1f} GB/s")

    count = 2**29
    weights = torch.nn.Parameter(torch.rand(count))
    weights.grad = torch.rand(count)
    adam = torch.optim.AdamW([weights], fused=True)
    for threads in (16, 8):
        torch.set_num_threads(threads)
        took = seconds(adam.step)
        rate = count / took / 1e9
        print(f"CPU AdamW, {threads:2} threads {rate:5.2f} G parameters/s ({28 * rate:.0f} GB/s of memory)")
    torch.set_num_threads(16)
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record(streams[0])
    copy(True, True, times=20)
    end.record(streams[0])
    start, steps = time.perf_counter(), 0
    while not end.query():
        adam.step()
        steps += 1
    took = time.perf_counter() - start
    rate, link = steps * count / took / 1e9, 40 * GIB / begin.elapsed_time(end) / 1e6
    print(f"together: AdamW {rate:.2f} G parameters/s, link {link:.1f} GB/s each way")


if __name__ == "__main__":
    main()
