"""Traced, randomly initialised miniatures of well-known architectures.

Usage: python make_zoo.py OUTDIR [NAME ...]

Writes the same three files per model as make_cases.py, which must sit next to this file.
Needs transformers 5.x and torchvision; nothing is downloaded.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from make_cases import Batch, Case, main, traced
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, VOCAB, POSITIONS, BATCH, SEQ, CLASSES = 128, 4, 4, 256, 64, 4, 16, 10
TEXT = ("input_ids", "attention_mask", "labels")
COMMON: dict[str, Any] = {"attn_implementation": "sdpa", "use_cache": False}
TOKENS: dict[str, Any] = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES: dict[str, Any] = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}


class WithLoss(nn.Module):
    """Gives a transformers model positional tensor arguments and a plain tensor result."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model.train(), names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).loss


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(pixels), labels)


def gpt2(dropout: float = 0.1) -> nn.Module:
    config = hf.GPT2Config(
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        n_positions=POSITIONS,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        **TOKENS,
        **COMMON,
    )
    return WithLoss(hf.GPT2LMHeadModel(config), TEXT)


def bert() -> nn.Module:
    config = hf.BertConfig(max_position_embeddings=POSITIONS, **SIZES, **TOKENS, **COMMON)
    return WithLoss(hf.BertForMaskedLM(config), TEXT)


def llama() -> nn.Module:
    config = hf.LlamaConfig(
        num_key_value_heads=2, max_position_embeddings=POSITIONS, **SIZES, **TOKENS, **COMMON
    )
    return WithLoss(hf.LlamaForCausalLM(config), TEXT)


def vit() -> nn.Module:
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=CLASSES, **SIZES, **COMMON)
    return WithLoss(hf.ViTForImageClassification(config), ("pixel_values", "labels"))


def resnet18() -> nn.Module:
    return Classifier(torchvision.models.resnet18(weights=None, num_classes=CLASSES))


def text(seed: int, batch: int = BATCH, length: int = SEQ) -> Batch:
    """Right-padded rows whose padding differs from step to step."""
    generator = torch.Generator().manual_seed(1000 + seed)
    ids = torch.randint(3, VOCAB, (batch, length), generator=generator)
    lengths = torch.randint(length // 2, length + 1, (batch, 1), generator=generator)
    padding = torch.arange(length) >= lengths
    return ids.masked_fill(padding, 0), (~padding).long(), ids.masked_fill(padding, -100)


def unpadded_text(seed: int) -> Batch:
    ids = torch.randint(3, VOCAB, (12, SEQ), generator=torch.Generator().manual_seed(1000 + seed))
    return ids, torch.ones_like(ids), ids.clone()


def masked_text(seed: int, batch: int = BATCH, length: int = SEQ) -> Batch:
    ids, mask, labels = text(seed, batch, length)
    hidden = ((torch.arange(length) + seed) % 4 == 0) & mask.bool()
    return ids.masked_fill(hidden, 1), mask, labels.masked_fill(~hidden, -100)


def images(seed: int, batch: int = BATCH, size: int = 32) -> Batch:
    generator = torch.Generator().manual_seed(1000 + seed)
    pixels = torch.randn(batch, 3, size, size, generator=generator)
    return pixels, torch.randint(CLASSES, (batch,), generator=generator)


CASES: dict[str, Case] = {
    "gpt2": traced(gpt2, "tied head, dropout, addmm-based projections", text),
    "gpt2_plain": traced(
        lambda: gpt2(0.0), "no dropout or padding, so it splits exactly over ranks", unpadded_text
    ),
    "bert": traced(bert, "masked language model with tied head weight and bias", masked_text),
    "llama": traced(llama, "rotary positions, RMS norm, grouped key/value heads", text),
    "vit": traced(vit, "patch convolution, class token and position parameters", images),
    # Smaller batches leave the last BatchNorm so few values that rounding changes the losses visibly.
    "resnet18": traced(resnet18, "BatchNorm, in-place ReLU and additions", lambda seed: images(seed, 8, 64)),
}

if __name__ == "__main__":
    main(CASES)
