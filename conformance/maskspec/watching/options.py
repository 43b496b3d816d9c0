"""What a watch was asked for, in a form that each of the script's processes can be given."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WatchOptions:
    steps: int
    pad_value: int | None
    ahead: int
    tokenizer: Any
    seed: int
    seconds: float | None
    laws: list[str]
