"""Random generators as a model sees them: Python's, NumPy's, its own, and the seed of torch's."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch

from memopt import _C

READS = "initial_seed", "get_state", "get_offset", "clone_state", "graphsafe_get_state", "__reduce__"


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

    generator: torch.Generator
    value: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cpu":
            torch.cuda.init()
        default = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        return cls(default, default.initial_seed())


def refuse_in_capture() -> None:
    """A capture draws no numbers and has its own seed, so the device's generator is not as it is eagerly."""
    if _C.is_captured():
        _C.refuse_plan("the model reads the state of the random generator", "read it outside the model")


@contextlib.contextmanager
def guarding_generator(seed: Seed) -> Iterator[None]:
    """A capture gives the generator another seed, to find out whether the model sets one."""

    def guarded(name: str, old: Callable[..., Any]) -> Callable[..., Any]:
        def read(generator: torch.Generator, *args: Any) -> Any:
            if generator is seed.generator and _C.is_captured():
                return seed.value if name == "initial_seed" else refuse_in_capture()
            return old(generator, *args)

        return read

    with contextlib.ExitStack() as patches:
        for name in READS:
            old = vars(torch.Generator)[name]
            patches.callback(_C.set_class_attribute, torch.Generator, name, old)
            _C.set_class_attribute(torch.Generator, name, guarded(name, old))
        yield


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
