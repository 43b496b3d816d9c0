"""The random generators that a subject may draw from: the global ones, and its own."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np


def is_generator(value: object) -> bool:
    torch = sys.modules["torch"]
    return type(value) in (
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        torch.Generator,
    )


@cache
def _has_mps() -> bool:
    return bool(sys.modules["torch"].backends.mps.is_available())


def global_generators() -> list[Any]:
    found: list[Any] = [random, np.random]
    if torch := sys.modules.get("torch"):
        found += [torch.default_generator, *torch.cuda.default_generators]
        if _has_mps():
            mps = torch.mps
            found.append(
                SimpleNamespace(
                    manual_seed=mps.manual_seed,
                    get_state=mps.get_rng_state,
                    set_state=mps.set_rng_state,
                )
            )
    return found


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def reseed(seed: int, own: Sequence[Any] = ()) -> None:
    for number, generator in enumerate([*global_generators(), *own]):
        value = (seed * 64 + number) % 2**32
        if isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(value).state)
        else:
            (generator.manual_seed if hasattr(generator, "manual_seed") else generator.seed)(value)


def torch_random_state(own: Sequence[Any] = ()) -> tuple[bytes, ...]:
    """Of the generators of the CPU and of each CUDA device, and of any torch ones among `own`."""
    of_torch = (each for each in (*global_generators(), *own) if hasattr(each, "manual_seed"))
    return tuple(generator.get_state().numpy().tobytes() for generator in of_torch)


def fingerprint(own: Sequence[Any]) -> tuple[int, int]:
    """A hash of the state of torch's generators, and one of all others', which it draws from."""
    generators = [*global_generators(), *own]
    of_torch = torch_random_state(own)
    others = [g.random() for g in generators if not hasattr(g, "manual_seed")]
    return hash(of_torch), hash(tuple(others))


@lru_cache(16)
def fingerprint_if_unused(seed: int, own: tuple[Any, ...], count: int) -> tuple[int, int]:
    """`count` is that of the global generators, which rises when CUDA starts."""
    reseed(seed, own)
    return fingerprint(own)


@contextmanager
def random_state_kept(own: Sequence[Any] = ()) -> Iterator[None]:
    with ExitStack() as stack:
        for generator in [*global_generators(), *own]:
            stack.callback(set_state, generator, state_of(generator))
        yield
