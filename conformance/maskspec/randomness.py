"""The global random generators, which a subject may draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np


class Drawn(NamedTuple):
    """A hash of each generator's state."""

    python: int
    numpy: int
    torch: int


def fingerprint() -> Drawn:
    legacy: Any = np.random.get_state()
    of_torch = sys.modules["torch"].get_rng_state().numpy().tobytes()
    return Drawn(hash(random.getstate()), hash((legacy[1].tobytes(), legacy[2])), hash(of_torch))


def drawn_since(before: Drawn) -> Drawn:
    """Each generator's state, or 0 for one that was not drawn from."""
    return Drawn(*(now * (now != then) for now, then in zip(fingerprint(), before, strict=True)))


def reseed(seed: int) -> None:
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield
