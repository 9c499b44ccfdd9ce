"""Random generators as a model sees them: Python's, NumPy's, its own, and the seed of torch's."""

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch

from memopt import _C

HOST = torch.default_generator


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


class GeneratorStates:
    """Those of the process's own generators and of `others`, to go back to."""

    def __init__(self, others: list[Any]) -> None:
        generators = [random, *filter(None, [sys.modules.get("numpy.random")]), *others]
        self._states = [(generator, state_of(generator)) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            set_state(generator, state)


class Seed(NamedTuple):
    """That of a device's default generator."""

    device: torch.device
    value: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            return cls(device, HOST.initial_seed())
        torch.cuda.init()
        return cls(device, torch.cuda.default_generators[device.index].initial_seed())


class GeneratorInCapture:
    """The host's default generator for the functions of `torch.random`, with the caller's seed."""

    def __init__(self, seed: Seed) -> None:
        self._seed = seed

    def initial_seed(self) -> int:
        return self._seed.value if _C.is_captured() else HOST.initial_seed()

    def get_state(self) -> torch.Tensor:
        return read_state(HOST.get_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(HOST, name)


def refuse_in_capture() -> None:
    """A capture draws no numbers and has its own seed, so the device's generator is not as it is eagerly."""
    if _C.is_captured():
        _C.refuse_plan("the model reads the state of the random generator", "read it outside the model")


def read_state(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    refuse_in_capture()
    return read(*args, **kwargs)


class GuardedGenerators(tuple[torch.Generator, ...]):
    """Takes the place of `torch.cuda.default_generators`."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return read_state(super().__getitem__, index)

    def __iter__(self) -> Iterator[torch.Generator]:
        refuse_in_capture()
        return super().__iter__()


def has_default_generator(generators: list[Any], device: torch.device) -> bool:
    default = HOST if device.type == "cpu" else tuple.__getitem__(torch.cuda.default_generators, device.index)
    return any(each is default for each in generators)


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
