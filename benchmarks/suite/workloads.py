"""The benchmark workloads: stock transformers models with random weights and a fixed batch.

`python workloads.py NAME OUTDIR` traces one to OUTDIR/NAME.pt and writes OUTDIR/NAME.batches.pt.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn
from torch.jit._trace import trace  # torch 2.16 no longer exports it.


@dataclass(frozen=True)
class Workload:
    config: hf.PretrainedConfig
    batch: int
    length: int  # tokens, or the side of an image
    head: str = "CAUSAL_LM"  # as in the names of transformers' tables

    def model_class(self) -> type[hf.PreTrainedModel]:
        return getattr(hf, f"MODEL_FOR_{self.head}_MAPPING")[type(self.config)]


def gpt2(width: int, layers: int, heads: int) -> hf.PretrainedConfig:
    return hf.GPT2Config(n_embd=width, n_layer=layers, n_head=heads, use_cache=False)


def llama(
    width: int, ffn: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool
) -> hf.PretrainedConfig:
    return hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
        use_cache=False,
    )


LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
WORKLOADS = {
    "gpt2-medium": Workload(gpt2(1024, 24, 16), batch=64, length=8),
    "gpt2-xl": Workload(gpt2(1600, 48, 25), batch=8, length=1024),
    "llama-3b": Workload(llama(3072, 8192, 28, 24, 8, 128256, tied=True), batch=4, length=2048),
    "llama-7b": Workload(llama(4096, 11008, 32, 32, 32, 32000, tied=False), batch=4, length=4096),
    "vit-large": Workload(hf.ViTConfig(**LARGE, num_labels=1000), 64, 224, "IMAGE_CLASSIFICATION"),
    "bert-large": Workload(hf.BertConfig(**LARGE, use_cache=False), 32, 512, "MASKED_LM"),
}


class WithLoss(nn.Module):
    def __init__(self, model: hf.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss


class ClassifierWithLoss(WithLoss):
    def __init__(self, model: hf.PreTrainedModel, labels: Tensor) -> None:
        super().__init__(model)
        self.labels = nn.Buffer(labels)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, labels=self.labels).loss


def build(name: str, device: str) -> tuple[WithLoss, Tensor]:
    """The fp32 model in train mode, and one batch."""
    work = WORKLOADS[name]
    torch.manual_seed(0)
    with torch.device(device):
        model = work.model_class()._from_config(work.config, attn_implementation="sdpa", dtype=torch.float32)
        if work.head == "IMAGE_CLASSIFICATION":
            labels = torch.randint(work.config.num_labels, (work.batch,))
            return ClassifierWithLoss(model, labels).train(), torch.randn(
                work.batch, 3, work.length, work.length
            )
        return WithLoss(model).train(), torch.randint(work.config.vocab_size, (work.batch, work.length))


if __name__ == "__main__":
    name, out = sys.argv[1], Path(sys.argv[2])
    model, tokens = build(name, "cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        module = trace(model, (tokens,), check_trace=False)
    torch.cuda.empty_cache()  # other workloads may be tracing
    module.save(str(out / f"{name}.pt"))
    torch.save([(tokens.cpu(),)], out / f"{name}.batches.pt")
