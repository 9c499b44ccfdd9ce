"""Loads a transformers or diffusers model whose weights stay in their files."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from memopt import _C
from memopt._errors import Error
from memopt._host_memory import anonymous_memory, trim_heap

# Their results follow from their tensors alone, so loading the same files gives them again.
CONVERSIONS = {Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous, Tensor.clone}
CONVERSIONS |= {torch.cat, torch.stack}
NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
MOST_UNTRIMMED = 16 << 20
PIPELINE = "model_index.json"


class SpillingConversions(TorchFunctionMode):
    """Moves each weight that the library casts or joins to a temporary file, before the next is made."""

    def __init__(self, loader: _C.WeightLoader) -> None:
        super().__init__()
        self._loader = loader
        self._trimmed = anonymous_memory()

    def trim_if_grown(self) -> None:
        """A quantizer's work on a weight leaves several times its size behind."""
        if anonymous_memory() > self._trimmed + MOST_UNTRIMMED:
            trim_heap()
            self._trimmed = anonymous_memory()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sources = tree_leaves(args[:1]) if function in CONVERSIONS else []
        are_in_files = sources and all(map(is_plain, sources)) and self._loader.adopt(sources)
        if are_in_files:
            self.trim_if_grown()
        result = function(*args, **(kwargs or {}))
        # A mapping of a file cannot be resized, so one that can is new.
        if are_in_files and is_plain(result) and result.untyped_storage().resizable():
            self._loader.spill(result, sources)
        return result


def is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


@contextlib.contextmanager
def loading_on_this_thread() -> Iterator[None]:
    """With threads, transformers would convert all weights at once, where no mode sees it."""
    old, os.environ[NO_THREADS] = os.environ.get(NO_THREADS), "1"
    try:
        yield
    finally:
        del os.environ[NO_THREADS]
        if old is not None:
            os.environ[NO_THREADS] = old


def load_pretrained(
    kind: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    offload_dir: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """`kind.from_pretrained(name_or_folder, **kwargs)`, but the weights stay in their safetensors files.

    `optimize` then reads each straight to its home. Weights that loading converts, as to another `dtype`,
    go to a temporary file in `offload_dir`, or else in mem-opt's cache.
    """
    if not hasattr(kind, "from_pretrained"):
        raise TypeError(
            f"{kind!r} has no from_pretrained\nhint: pass a class such as AutoModelForCausalLM first"
        )
    loader = _C.WeightLoader(os.path.expanduser(offload_dir or ""))
    conversions = SpillingConversions(loader)
    try:
        with loading_on_this_thread(), conversions:
            loaded = kind.from_pretrained(name_or_folder, **kwargs)
    except FileNotFoundError as error:
        raise Error(
            f"a file of {name_or_folder} is missing: {error}\nhint: copy or download it again"
        ) from None
    except Exception:
        for folder in folders_of(os.fspath(name_or_folder), kwargs):
            refuse_damaged_files(folder)
        raise
    modules = (
        [loaded] if isinstance(loaded, nn.Module) else tree_leaves(getattr(loaded, "components", loaded))
    )
    for module in (each for each in modules if isinstance(each, nn.Module)):
        loader.adopt([each.data for each in itertools.chain(module.parameters(), module.buffers())])
    conversions.trim_if_grown()
    return loaded


def folders_of(name: str, kwargs: dict[str, Any]) -> list[Path]:
    """Those with a model's files, which may be in the hub's cache. A pipeline has one for each part."""
    subfolder = kwargs.get("subfolder") or ""
    folder = Path(name, subfolder)
    if not folder.is_dir() and (hub := sys.modules.get("huggingface_hub")):
        for file in "config.json", PIPELINE:
            with contextlib.suppress(ValueError):  # It is no name of the hub's.
                where = {key: kwargs.get(key) for key in ("cache_dir", "revision")}
                if isinstance(
                    found := hub.try_to_load_from_cache(name, os.path.join(subfolder, file), **where), str
                ):
                    folder = Path(found).parent
    return sorted(folder.glob("*/")) if (folder / PIPELINE).exists() else [folder]


def refuse_damaged_files(folder: Path) -> None:
    """The library's own message does not say which file it is."""
    for index in sorted(folder.glob("*.*.index*.json")):
        try:
            listing = json.loads(index.read_bytes())
            is_whole = "metadata" in listing and {*map(type, listing["weight_map"].values())} == {str}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise Error(
                f"{index} is damaged: it is no list of shards\nhint: copy or download it again"
            ) from None
    for file in sorted(folder.glob("*.safetensors")):
        try:
            _C.map_weights(os.fspath(file))
        except Error as error:
            raise error from None
