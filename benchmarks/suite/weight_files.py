"""A model's random weights as a transformers folder: writing it, loading it, and timing its disk."""

import errno
import json
import mmap
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from architectures import DEVICE, Architecture
from torch import Tensor, nn

INDEX = "model.safetensors.index.json"
SHARD_BYTES, TINY_SHARD_BYTES = 4 * 10**9, 10**5
NF4_BYTES = 0.516  # of an element, with its share of the scales
HEADER_BYTES = 2048  # room for the entries of one weight, of which a quantized one has six
TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}
STAGING_BYTES = 32 << 20
READERS, READ_BYTES, SAMPLE_BYTES = 8, 16 << 20, 4 << 30


class RandomWeights:
    """Makes each weight when it is asked for, from a seed of its own."""

    def __init__(self, model: hf.PreTrainedModel, is_nf4: bool) -> None:
        self.shapes: dict[str, Tensor] = dict(model.named_parameters())
        self.deviation: float = model.config.initializer_range
        self.quantized = {
            f"{name}.weight"
            for name, layer in model.named_modules()
            if is_nf4 and isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings()
        }

    def shards(self, limit: int) -> list[list[str]]:
        shards: list[list[str]] = []
        room = 0.0
        for name, shape in self.shapes.items():
            size = shape.numel() * (NF4_BYTES if name in self.quantized else shape.element_size())
            if size > room:
                shards.append([])
                room = limit
            shards[-1].append(name)
            room -= size
        return shards

    def tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            weight = torch.empty_like(self.shapes[name], device=DEVICE)
            if weight.dim() == 1:
                weight.fill_(0 if name.endswith("bias") else 1)
            else:
                generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
                weight.normal_(std=self.deviation, generator=generator)
            yield from as_nf4(name, weight) if name in self.quantized else [(name, weight)]


def as_nf4(name: str, weight: Tensor) -> list[tuple[str, Tensor]]:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    return [(name, packed), *((f"{name}.{key}", part) for key, part in state.as_dict(packed=True).items())]


def odd_sizes_last(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The format allows no gaps, so only the order can keep each tensor aligned."""
    odd = []
    for name, tensor in tensors:
        if tensor.nbytes % 4:
            odd.append((name, tensor))
        else:
            yield name, tensor
    yield from sorted(odd, key=lambda each: -each[1].element_size())


def write_shard(path: Path, weights: RandomWeights, names: list[str]) -> dict[str, int]:
    """Returns the bytes of each tensor. Unlike safetensors' writer, it holds one weight at a time."""
    staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=DEVICE == "cuda")
    room, end = HEADER_BYTES * len(names), 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    sizes = {}
    with path.open("wb") as file:
        file.seek(room)
        for name, tensor in odd_sizes_last(weights.tensors(names)):
            for piece in tensor.reshape(-1).view(torch.uint8).split(STAGING_BYTES):
                file.write(staging[: len(piece)].copy_(piece).numpy().data)
            span = [end, end + tensor.nbytes]
            header[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
            end, sizes[name] = span[1], tensor.nbytes
        text = json.dumps(header).encode().ljust(room - 8)
        assert len(text) == room - 8
        file.seek(0)
        file.write(len(text).to_bytes(8, "little") + text)
    return sizes


def write(architecture: Architecture, folder: Path, tiny: bool) -> int:
    """Returns the bytes of the weights."""
    model = architecture.build(tiny, "meta")
    model.config.architectures = [type(model).__name__]
    if architecture.is_nf4:
        model.config.quantization_config = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        as_nf4("", torch.ones(64, 64, device=DEVICE))  # Threads would race to set bitsandbytes up.
    model.config.save_pretrained(folder)
    (folder / INDEX).unlink(missing_ok=True)  # It is written last, so a folder that has it is whole.
    weights = RandomWeights(model, architecture.is_nf4)
    shards = weights.shards(TINY_SHARD_BYTES if tiny else SHARD_BYTES)
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sizes = list(pool.map(lambda file, names: write_shard(folder / file, weights, names), files, shards))
    total = sum(sum(shard.values()) for shard in sizes)
    places = {name: file for file, shard in zip(files, sizes, strict=True) for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}))
    return total


def load(folder: Path, for_memopt: bool) -> hf.PreTrainedModel:
    settings = {"dtype": "auto", "attn_implementation": "sdpa"}
    if not for_memopt:
        return hf.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, **settings)
    import memopt

    return memopt.load_pretrained(hf.AutoModelForCausalLM, folder, device_map="cpu", **settings)


def read_directly(blocks: list[tuple[Path, int]], buffer: mmap.mmap) -> int:
    total = 0
    for path, offset in blocks:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            total += os.preadv(descriptor, [buffer], offset)
        finally:
            os.close(descriptor)
    return total


def disk_rate(folder: Path) -> float | None:
    """Bytes a second past the page cache, or None if the file system has no such reads."""
    shards = sorted(folder.glob("*.safetensors"))
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file)  # Otherwise the reads would wait for the writing.
    blocks = [(shard, offset) for shard in shards for offset in range(0, shard.stat().st_size, READ_BYTES)]
    sample = blocks[: SAMPLE_BYTES // READ_BYTES]
    shares = [sample[first::READERS] for first in range(READERS)]
    buffers = [mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) for _ in shares]
    for buffer in buffers:
        buffer.write(bytes(READ_BYTES))
    start = time.perf_counter()
    try:
        with ThreadPoolExecutor(READERS) as pool:
            return sum(pool.map(read_directly, shares, buffers)) / (time.perf_counter() - start)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None
