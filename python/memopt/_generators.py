"""Random generators that a plan does not advance: Python's, NumPy's and a model's own."""

import ctypes
import pickle
import random
import sys
from typing import Any

import torch


def shared_generators() -> list[Any]:
    return [random, *filter(None, [sys.modules.get("numpy.random")])]


def name_of(generator: Any) -> str:
    return getattr(generator, "__name__", None) or f"its own {type(generator).__name__}"


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "spawn"):  # NumPy's newer kind.
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "spawn"):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def rewind(generators: list[Any], states: list[Any]) -> list[tuple[Any, Any]]:
    """Gives the generators those states again. Returns each that had drawn, with the state it had reached."""
    reached = []
    for generator, state in zip(generators, states, strict=True):
        now = state_of(generator)
        if comparable(now) != comparable(state):
            reached.append((generator, now))
            set_state(generator, state)
    return reached


def comparable(state: Any) -> bytes:
    # Looking at a tensor's values would be an operator of the model.
    if isinstance(state, torch.Tensor):
        return ctypes.string_at(state.data_ptr(), state.numel())
    return pickle.dumps(state)
