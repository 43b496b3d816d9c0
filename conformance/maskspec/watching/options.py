"""What a watch was asked for, in a form that each of the script's processes can be given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, get_args

from maskspec_spec.errors import SetupError, check_count
from maskspec_spec.training import See


@dataclass(frozen=True)
class WatchOptions:
    steps: int = 2
    pad_value: int | None = None
    ahead: int = 1
    see: Mapping[str, See] = field(default_factory=dict)
    eos: int | None = None
    score: Literal["assistant"] | None = None
    evaluation: bool = True
    tokenizer: Any = None
    seed: int = 0
    seconds: float | None = None
    laws: Iterable[str] | None = None

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        check_count("ahead", self.ahead, 1)
        for name, value in (("pad_value", self.pad_value), ("eos", self.eos)):
            if not isinstance(value, Integral | None):
                raise SetupError(f"{name} must be a whole number, not {value!r}")
        is_a_mapping = isinstance(self.see, Mapping)
        if not (is_a_mapping and all(each in get_args(See) for each in self.see.values())):
            raise SetupError(f"see must map inputs' names to before, upto or all, not {self.see!r}")
        if self.score not in (None, "assistant"):
            raise SetupError(f"score must be 'assistant', or left out, not {self.score!r}")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "decode"):
            kind = type(self.tokenizer).__name__
            raise SetupError(f"tokenizer must have a decode method, which {kind} lacks")

    @property
    def declared(self) -> dict[str, object]:
        """What was declared of the script, as against how long and how far to judge it."""
        given = {
            name: getattr(self, name)
            for name in ("steps", "pad_value", "ahead", "see", "eos", "score", "evaluation")
        }
        return {
            name: value for name, value in given.items() if value != getattr(WatchOptions(), name)
        }
