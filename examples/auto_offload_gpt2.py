"""The experiment of ColossalAI's GPT-2 auto-offload demo, with its flags and its figures, run by mem-opt."""

import argparse
import statistics
import sys
import time

import torch
import transformers
from torch import Tensor, nn

import memopt

# Width, layers and heads. The last is for trying the script without a GPU.
SHAPES = {"gpt2_medium": (1024, 24, 16), "gpt2_xl": (1600, 48, 32), "gpt2_tiny": (32, 2, 4)}
LENGTH, STEPS, MB = 8, 10, 2**20


class Logits(nn.Module):
    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        config = transformers.GPT2Config(n_embd=width, n_layer=layers, n_head=heads, use_cache=False)
        self.gpt2 = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.gpt2(input_ids=tokens, attention_mask=mask).logits


def fastest_half(seconds: list[float]) -> float:
    return statistics.mean(sorted(seconds)[: len(seconds) // 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_type", choices=SHAPES, default="gpt2_medium")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--solver_type", choices=["asyn", "syn"], default="asyn")
    parser.add_argument("--memory_budget", type=float, default=16, help="in GiB")
    args = parser.parse_args()

    torch.manual_seed(42)
    on_gpu = torch.cuda.is_available()
    start = time.perf_counter()
    module = Logits(*SHAPES[args.model_type])
    weight_bytes = 2 * sum(parameter.numel() for parameter in module.parameters())
    print(f"init_param_size={weight_bytes / MB:.3f} MB | init_model_time={time.perf_counter() - start:.3f} s")
    tokens = torch.randint(1024, (args.batch_size, LENGTH))
    batch = (tokens, torch.ones_like(tokens))

    start = time.perf_counter()
    model = memopt.optimize(
        module,
        batch,
        budget=int(args.memory_budget * 2**30),
        amp="fp16" if on_gpu else "off",
        solver="async" if args.solver_type == "asyn" else "sync",
    )
    print(f"solver_time={time.perf_counter() - start:.3f} s")
    optimizer = memopt.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    labels = torch.randint(128, tokens.shape, device=model.device)

    passes, steps = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        logits = model(*batch)
        nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).backward()
        if on_gpu:
            torch.cuda.synchronize()
        passes.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.perf_counter() - start)

    # The loss is this script's own code, so its tensors come from PyTorch's allocator, beside the arena.
    report = model.report()
    allocated = report.live_peak_bytes + (torch.cuda.max_memory_allocated() if on_gpu else 0)
    reserved = report.arena_bytes + (torch.cuda.max_memory_reserved() if on_gpu else 0)
    figures = {
        "exec_time": f"{fastest_half(passes):.3f} s",
        "param_size": f"{weight_bytes / MB:.3f} MB",
        "runtime_peak_mem_alc": f"{allocated / MB:.3f} MB",
        "runtime_peak_mem_res": f"{reserved / MB:.3f} MB",
        "with_optimizer": f"{fastest_half(steps):.3f} s",
    }
    print(f"solver_type: {args.solver_type} | model_type: {args.model_type}")
    print("|", *(f"{name}={value} |" for name, value in figures.items()))
    print(passes)


if __name__ == "__main__":
    try:
        main()
    except memopt.Error as error:
        sys.exit(f"error: {error}")
