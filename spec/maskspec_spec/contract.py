"""What a contract is: what a subject takes, what it returns, and what it may declare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from maskspec_spec.cases import Case
from maskspec_spec.conventions import Options, holds_fill
from maskspec_spec.errors import unknown
from maskspec_spec.floats import FLOATS, Array, Bools

if TYPE_CHECKING:
    from maskspec_spec.trial import Trial

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Answer:
    """One of the oracle's results, with the cells that count and the error allowed."""

    values: Array
    judged: Bools | bool = True
    within: float | None = None


@dataclass(frozen=True)
class Contract:
    oracle: Callable[..., object]
    returns: str
    required: tuple[str, ...]
    lengths: Callable[[Case], tuple[int, ...]]
    """The sequence lengths in a case, to which `min_length` and `max_length` apply."""
    shapes: Callable[[Case], Shapes] | None
    """The name and shape of each result. None for any number of 1-D results."""
    answers: "Callable[[Trial], Sequence[Answer]]" = lambda trial: [*map(Answer, trial.expected)]
    admits: Callable[[Case, Options], bool] = lambda case, options: True
    """False for a case that the subject's declarations rule out. It is not called on that."""
    optional: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()
    """The options that the oracle takes."""
    limits: tuple[str, ...] = ()
    """The options that shape the cases or the verdict."""
    many: bool = False
    """Whether the result is a sequence of arrays."""
    grouped: bool = False
    """Whether all inputs, and all targets, may each come in a tuple of their own."""
    broadcasts: bool = False
    """Whether a (B, 1, q, kv) result may come without the axes that it does not need."""
    arrays: str = "torch"
    takes_arrays: bool = True
    differentiable: tuple[str, ...] = ()
    """The inputs that have gradients. A contract with any is compared within a tolerance."""
    may_return_views: bool = False
    may_be_wider: bool = False
    """Whether the results may have further columns of padding, as many in each."""

    @property
    def name(self) -> str:
        return self.oracle.__name__

    @property
    def options(self) -> tuple[str, ...]:
        return (*self.conventions, *self.limits, "min_length", "max_length")

    def size(self, case: Case) -> int:
        """The longest sequence in a case."""
        return max(self.lengths(case))

    def default_dtypes(self, options: Options) -> list[str]:
        if options.form != "additive" and not self.differentiable:
            return ["bool"]
        return [dtype for dtype in FLOATS if holds_fill(dtype, options.fill)]


CONTRACTS: dict[str, Contract] = {}


def register(*contracts: Contract) -> None:
    CONTRACTS.update({contract.name: contract for contract in contracts})


def contract_named(name: str) -> Contract:
    if not isinstance(name, str) or name not in CONTRACTS:
        raise unknown("contract", name, CONTRACTS)
    return CONTRACTS[name]
