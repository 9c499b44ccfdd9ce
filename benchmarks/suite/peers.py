"""Times one peer on one workload on one GPU and prints a JSON line.

Usage: python peers.py WORKLOAD PEER [--wait]
       python peers.py --build-deepspeed
With --wait it prints `ready` after its imports, and goes on when it has read a line.
A training peer takes a whole step: bf16 compute, fp32 AdamW state, gradient norm clipped to 1.
`floor` is eager forward + backward alone, everything resident in bf16: no optimizer, no recomputation.
The `infer-` peers run the forward pass alone, in bf16.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from processes import await_turn
from torch import Tensor
from workloads import WORKLOADS, WithLoss, build

Step = Callable[[Tensor], Tensor]
LR, WARMUP, STEPS = 1e-5, 2, 4


def checkpointed(model: WithLoss) -> WithLoss:
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def blocks(model: WithLoss) -> list[torch.nn.Module]:
    return [m for m in model.modules() if type(m).__name__ in model.model._no_split_modules]


def compiled(model: WithLoss) -> WithLoss:
    for block in blocks(model):
        block.compile()
    return model


def single_rank() -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29517", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl")


def floor(model: WithLoss) -> Step:
    model.bfloat16()
    too_big = sum(p.numel() for p in model.parameters()) > 5e9  # a whole batch's activations exceed 80 GB

    def step(tokens: Tensor) -> Tensor:
        model.zero_grad()
        for part in tokens.split(1 if too_big else len(tokens)):
            loss = model(part)
            loss.backward()
        return loss

    return step


def plain(model: WithLoss, autocast: bool = True) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def step(tokens: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def fsdp2(model: WithLoss) -> Step:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    single_rank()
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(),
    }
    for block in blocks(checkpointed(model)):
        fully_shard(block, **options)
    fully_shard(model, **options)
    return plain(model, autocast=False)


def import_deepspeed() -> ModuleType:
    # DeepSpeed compiles its CPU Adam on first use, and cannot parse an inherited list such as "9.0a".
    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    import deepspeed

    return deepspeed


def deepspeed_zero(model: WithLoss, stage: int) -> Step:
    deepspeed = import_deepspeed()
    single_rank()
    host = {"device": "cpu", "pin_memory": True}
    zero = {"stage": stage, "offload_optimizer": host, "overlap_comm": True} | (
        {"offload_param": host} if stage == 3 else {}
    )
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LR}},
        "zero_optimization": zero,
    }
    engine, *_ = deepspeed.initialize(
        model=checkpointed(model), model_parameters=model.parameters(), config=config
    )

    def step(tokens: Tensor) -> Tensor:
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def infer(model: WithLoss, offload: bool) -> Step:
    model.bfloat16().eval()
    if offload:
        import accelerate

        accelerate.cpu_offload(model.cpu(), torch.device("cuda"))
    return torch.no_grad()(model.forward)


PEERS: dict[str, Callable[[WithLoss], Step]] = {
    "floor": floor,
    "resident": plain,
    "compiled": lambda model: plain(compiled(model)),
    "checkpointed": lambda model: plain(checkpointed(model)),
    "fsdp2-offload": fsdp2,
    "zero2-offload": lambda model: deepspeed_zero(model, 2),
    "zero3-offload": lambda model: deepspeed_zero(model, 3),
    "infer-resident": lambda model: infer(model, offload=False),
    "infer-accelerate": lambda model: infer(model, offload=True),
}


def process_age() -> float:
    started = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")


def import_and_wait(workload: str) -> float:
    """Returns the seconds that it waited, which it does without a CUDA context."""
    WORKLOADS[workload].model_class()
    start = time.perf_counter()
    await_turn()
    return time.perf_counter() - start


def main(workload: str, peer: str, waited: float) -> None:
    model, tokens = build(workload, "cuda")
    step = PEERS[peer](model)
    seconds, losses = [], []
    for index in range(WARMUP + STEPS):
        if index == WARMUP - 1:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses.append(round(step(tokens).item(), 3))
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if index == 0:
            first_step = process_age() - waited
    print(
        json.dumps(
            {
                "workload": workload,
                "peer": peer,
                "step_s": round(statistics.median(seconds[WARMUP:]), 4),
                "first_step_s": round(first_step, 1),
                "allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
                "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
                "host_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
                "losses": losses,
            }
        ),
        flush=True,
    )
    os._exit(0)  # tearing down tens of GiB of pinned memory takes longer than the measurement


if __name__ == "__main__":
    if sys.argv[1:] == ["--build-deepspeed"]:
        import_deepspeed()
        from deepspeed.ops.op_builder import CPUAdamBuilder

        CPUAdamBuilder().load()
    else:
        main(sys.argv[1], sys.argv[2], import_and_wait(sys.argv[1]) if "--wait" in sys.argv else 0)
