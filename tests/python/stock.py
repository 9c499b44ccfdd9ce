"""Stock transformers models, and batches for them."""

import pytest
import torch
import transformers as hf

TEXT = {"vocab_size": 120}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# The class, the pretrained model, and a tiny configuration.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", "openai-community/gpt2", TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "bert": ("BertForMaskedLM", "google-bert/bert-base-uncased", TEXT | SMALL),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        TEXT | {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "resnet": (
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224", SMALL | {"image_size": 32}),
    "whisper": (
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        TEXT
        | {
            "d_model": 24,
            "encoder_layers": 2,
            "decoder_layers": 1,
            "max_source_positions": 10,
            "dropout": 0.1,
        }
        | {"pad_token_id": 0, "decoder_start_token_id": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    ),
    "llama": ("LlamaForCausalLM", None, TEXT | SMALL | {"num_key_value_heads": 1}),
}


def tiny(name):
    kind = getattr(hf, MODELS[name][0])
    torch.manual_seed(0)
    return kind(kind.config_class(**MODELS[name][2])).train()


def download(load, name):
    try:
        return load(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")


def pretrained(name):
    return download(getattr(hf, MODELS[name][0]).from_pretrained, MODELS[name][1]).train()


def batch_for(model, step, rows=2, length=12):
    """The first batch has no padding, and each later one has more."""
    config, generator = model.config, torch.Generator().manual_seed(step)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 96)
        pixels = torch.randn(rows, 3, size, size, generator=generator)
        return {"pixel_values": pixels, "labels": torch.arange(rows) % 2}
    tokens = torch.randint(2, 100, (rows, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[0, length - 3 * step :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    if model.main_input_name == "input_features":
        sound = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)
        return {"input_features": sound, "decoder_attention_mask": mask, "labels": labels}
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}
