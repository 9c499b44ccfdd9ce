"""The targets: a run of mem-opt, the runs that it is compared with, and what it must reach.

A target's name is its model or job, and its budget in GiB.
"""
# ruff: noqa: RUF001

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from runs import Run, command, job, loop, on_lengths, peer


class Agreement(Enum):
    """What must be as the peer's."""

    FALL = auto()  # Dropout differs, so only the first loss and how far the loss falls.
    LOSSES = auto()
    LOSSES_AND_NORMS = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Target:
    title: str
    ours: Run
    peer: Run | None = None
    speedup: float | None = None  # the peer's step over mem-opt's; None only reports it
    others: tuple[Run, ...] = ()  # peers that are only reported
    agreement: Agreement = Agreement.LOSSES_AND_NORMS
    norms_from: Run | None = None  # where the peer's own gradient norms cannot be compared
    is_predicted: bool = True  # A step is one execution of one plan.
    host_gib: float | None = None  # The process's peak must stay under it.
    first_step_s: float | None = None
    disk_share: float | None = None  # the least share of the speed that the disk's rate allows

    @property
    def budget_gib(self) -> int:
        return int(re.findall(r"--budget (\d+)GiB", self.ours.arguments)[0])

    @property
    def peers(self) -> list[Run]:
        return [run for run in (self.peer, *self.others) if run]

    @property
    def runs(self) -> list[Run]:
        return [run for run in (self.ours, *self.peers, self.norms_from) if run]


# The title of each workload of fixed shape, and the seconds that a run of it takes.
WORKLOADS = {
    "gpt2-medium": ("gpt2-medium, 64 × 8 tokens", 8),
    "gpt2-xl": ("gpt2-xl, 8 × 1024 tokens", 16),
    "llama-3b": ("llama-3b, 4 × 2048 tokens", 26),
    "llama-7b": ("llama-7b, 4 × 4096 tokens", 40),
    "vit-large": ("vit-large, 64 images", 8),
    "bert-large": ("bert-large, 32 × 512 tokens", 10),
}


def fixed(workload: str, budget_gib: int, peers: str, speedup: float | None, flags: str = "") -> Target:
    title, seconds = WORKLOADS[workload]
    ours = command(workload, budget_gib, seconds, f"--clip 1.0 {flags}", infer=peers.startswith("infer"))
    first, *others = (peer(workload, system, seconds) for system in peers.split())
    return Target(title, ours, first, speedup, tuple(others), Agreement.FALL)


def unclipped(workload: str, budget_gib: int) -> Target:
    title, seconds = WORKLOADS[workload]
    return Target(f"{title}, unclipped", command(workload, budget_gib, seconds, flags=""))


FIXED = {
    "medium-2": fixed("gpt2-medium", 2, "zero2-offload", 2.0),
    "medium-16": fixed("gpt2-medium", 16, "resident", 2.5),
    "xl-8": fixed("gpt2-xl", 8, "zero2-offload", 1.5),
    "xl-20": fixed("gpt2-xl", 20, "resident", 1.0),
    "xl-30": fixed("gpt2-xl", 30, "checkpointed", 1.1),
    "xl-48": fixed("gpt2-xl", 48, "compiled", 0.85),
    "3b-6": fixed("llama-3b", 6, "zero2-offload", 1.5),
    "3b-16": fixed("llama-3b", 16, "zero2-offload", 1.5),
    "3b-27": fixed("llama-3b", 27, "zero2-offload checkpointed", 2.3),
    "7b-24": fixed("llama-7b", 24, "floor", 0.4),
    "7b-24-8bit": replace(
        fixed("llama-7b", 24, "floor", 0.9, "--optimizer-state 8bit --host-budget 50GiB"), host_gib=50
    ),
    "7b-infer-8": fixed("llama-7b", 8, "infer-resident", 0.8),
    "xl-8-paged": replace(fixed("gpt2-xl", 8, "zero3-offload", 1.0, "--mode paged"), is_predicted=False),
}

BERT = fixed("bert-large", 8, "resident checkpointed", None)
UNTUNED = {
    "vit-8": fixed("vit-large", 8, "resident checkpointed", None),
    "bert-8": BERT,
    "bert-8-loop": replace(BERT, ours=loop("bert-large --budget 8GiB", 15)),
}

UNCLIPPED = {
    "xl-8-no-clip": unclipped("gpt2-xl", 8),
    "xl-30-no-clip": unclipped("gpt2-xl", 30),
    "3b-16-no-clip": unclipped("llama-3b", 16),
    "7b-24-no-clip": unclipped("llama-7b", 24),
}

LORA = "LoRA on Llama 8B, 2 × 2048 tokens"
LORA_8 = job("lora memopt --budget 8GiB", 25)
LORA_LIGER = job("lora liger", 12)  # Unsloth draws other adapters, so the gradient norms are Liger's.
LONG = "LoRA on Llama 8B, 65,536 tokens"
LONG_12 = job("long memopt --budget 12GiB --steps 2", 70, fills_host=True)
LONG_LIGER = job("long liger --steps 2", 40)
ADAPTERS = {
    "lora-8": Target(LORA, LORA_8, job("lora unsloth --offload-layers 24", 80), 1.5, norms_from=LORA_LIGER),
    "lora-17": Target(
        LORA, job("lora memopt --budget 17GiB", 20), job("lora unsloth", 80), 1.3, norms_from=LORA_LIGER
    ),
    "long-12": Target(LONG, LONG_12, LONG_LIGER, 1.15),
    "experts-24": Target(
        "All of 4 layers of Qwen3 30B-A3B, 4 × 2048 tokens",
        job("experts memopt --budget 24GiB --steps 6", 35),
        job("experts checkpointed --steps 6", 10),
        1.0,
    ),
    "flux-lora-8": Target(
        "LoRA on FLUX.1, one image of 1024 × 1024",
        job("flux-lora memopt --budget 8GiB --steps 7 --no-cudnn-attention", 30),
        job("flux-lora checkpointed --steps 4 --no-cudnn-attention", 10),
        1.2,
    ),
    "flux-infer-4": Target(
        "FLUX.1, one denoising step of 1024 × 1024",
        job("flux-infer memopt --budget 4GiB", 25),
        job("flux-infer group-offload --steps 4", 40),
        2.0,
        agreement=Agreement.LOSSES,
    ),
    "experts-lora-16": Target(
        "LoRA on Qwen3 30B-A3B, 8 × 4096 tokens",
        job("experts-lora memopt --budget 16GiB --steps 4", 70, fills_host=True),
        job("experts-lora liger --steps 3", 420),  # Nearly all of that tunes its kernels for experts.
        0.7,
    ),
    "long-131k-16": Target(
        "LoRA on Llama 8B, 131,072 tokens",
        job(
            "long memopt --budget 16GiB --host-budget 104GiB --length 131072 --steps 1", 115, fills_host=True
        ),
    ),
    "wan-lora-16": Target(
        "LoRA on Wan 14B, 81 frames of 720p",
        job("wan-lora memopt --budget 16GiB --host-budget 104GiB --steps 1", 115, fills_host=True),
    ),
}

CHAT = "All of Qwen3 1.7B, on chats of every length"
CHAT_FLAGS = "--steps 40 --no-cudnn-attention"
CHAT_24 = job(f"chat memopt --budget 24GiB {CHAT_FLAGS}", 60, cold=True)
SHAPES = {
    "chat-24": Target(
        CHAT, CHAT_24, job(f"chat liger-resident {CHAT_FLAGS}", 60), 1.25, is_predicted=False, first_step_s=25
    ),
    # Trainer weighs an update's batches by their tokens, so its gradients are not the loop's.
    "trainer-24": Target(
        "The same under Trainer",
        job(f"chat trainer --budget 24GiB {CHAT_FLAGS}", 65, cold=True),
        CHAT_24,
        1 / 1.1,
        agreement=Agreement.LOSSES,
        is_predicted=False,
    ),
    # The updates differ in length, so both systems take the same ones. DeepSpeed's norms are not read.
    "chat-24-zero": Target(
        CHAT,
        job("chat memopt --budget 24GiB --steps 10 --no-cudnn-attention", 30, cold=True),
        job("chat zero-offload --steps 10 --no-cudnn-attention", 60),
        agreement=Agreement.LOSSES,
        is_predicted=False,
    ),
    "chat-24-cudnn": Target(
        f"{CHAT}, with cuDNN's attention",
        job("chat memopt --budget 24GiB --steps 20", 60, cold=True),
        is_predicted=False,
    ),
    "lengths-4": Target(
        "Traced gpt2-medium, 8 rows of 64 to 1,024 tokens",
        on_lengths("as-they-come", "memopt"),
        on_lengths("padded", "padded"),
        1.0,
        agreement=Agreement.NOTHING,
        is_predicted=False,
    ),
}


def generating(ours: Run, theirs: Run, speedup: float) -> Target:
    """With random weights the likeliest tokens are nearly tied, so rounding decides between them."""
    title = "Llama 8B, one generated token"
    return Target(title, ours, theirs, speedup, agreement=Agreement.NOTHING, is_predicted=False)


RESIDENT_FLAGS = "--prompts 5 --steps 32 --no-cudnn-attention"
GENERATING = {
    "generate-8": generating(
        job("generate memopt --budget 8GiB", 25), job("generate device-map --budget 8GiB --steps 3", 35), 7.0
    ),
    "generate-17": generating(
        job(f"generate memopt --budget 17GiB {RESIDENT_FLAGS}", 20),
        job(f"generate eager {RESIDENT_FLAGS}", 12),
        0.9,
    ),
}

QLORA_FLAGS = "--budget 12GiB --host-budget 48GiB --skip-disk-rate --steps 5"
SMALL_HOSTS = {
    # The limit on the first step is for a warm cache, which `lora-8` leaves.
    "lora-8-files": Target(
        f"{LORA}, from files",
        job("lora memopt --budget 8GiB", 25, from_files=True),
        host_gib=18,
        first_step_s=15,
    ),
    "lora-8-disk": Target(
        f"{LORA}, with a host budget of 8 GiB",
        job("lora memopt --budget 8GiB --host-budget 8GiB --steps 3", 30, from_files=True),
        host_gib=8,
        disk_share=0.8,
    ),
    "qlora-12": Target(
        "QLoRA on Llama 70B, 4 × 2048 tokens",
        job(f"qlora memopt {QLORA_FLAGS}", 80, from_files=True),
        job("qlora liger --steps 3", 35, from_files=True),
        1.0,
        host_gib=48,
    ),
    "full-14b-24": Target(
        "All of Qwen3 14B with 8-bit state, 4 × 2048 tokens",
        job("full-14b memopt --budget 24GiB --optimizer-state 8bit --steps 4", 50, True, fills_host=True),
    ),
}

# What it costs to run the model's Python in every call. The peer is mem-opt with `static=True`.
PYTHON = {
    "lora-8-python": Target(LORA, LORA_8, job("lora memopt --budget 8GiB --static", 20), 1 / 1.05),
    "lora-24-python": Target(
        LORA, job("lora memopt --budget 24GiB", 20), job("lora memopt --budget 24GiB --static", 15), 1 / 1.05
    ),
    "xl-8-python": Target(
        "gpt2-xl, 8 × 1024 tokens, with a scheduler",
        loop("gpt2-xl --budget 8GiB --scheduler", 25),
        loop("gpt2-xl --budget 8GiB --scheduler --static", 20),
        1 / 1.05,
        agreement=Agreement.FALL,
    ),
}

SECTIONS = {
    "fixed": FIXED,
    "untuned": UNTUNED,
    "no-clip": UNCLIPPED,
    "adapters": ADAPTERS,
    "python": PYTHON,
    "shapes": SHAPES,
    "generating": GENERATING,
    "small-hosts": SMALL_HOSTS,
}
TARGETS = {name: target for section in SECTIONS.values() for name, target in section.items()}
README = (
    "chat-24 chat-24-zero lora-8 lora-17 long-12 qlora-12 experts-24 experts-lora-16 "
    "flux-lora-8 flux-infer-4 generate-8"
)
GROUPS = {name: list(section) for name, section in SECTIONS.items()} | {"readme": README.split()}
