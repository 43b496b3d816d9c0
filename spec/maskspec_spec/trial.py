"""A case and the subject's answer to it: all that a law may look at."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from maskspec_spec.axes import as_judged, inputs_as_given
from maskspec_spec.cases import Case, Outcome, Subject
from maskspec_spec.contract import Contract
from maskspec_spec.conventions import Options
from maskspec_spec.floats import Array, carrier
from maskspec_spec.law import Refused, Violation, require
from maskspec_spec.tolerance import softmax_error

LONGEST_REPEATED = 70
"""Laws that call the subject again do so up to this length. Longer cases meet the other laws."""

T = TypeVar("T")


@dataclass(eq=False)
class Trial:
    contract: Contract
    options: Options
    subject: Subject
    case: Case
    coarse_error: float = 0
    """The relative error that is allowed once the subject is seen to round below its dtype."""
    memo: dict[object, Any] = field(default_factory=dict, init=False)

    @cached_property
    def outcome(self) -> Outcome:
        if not self.contract.admits(self.case, self.options):
            raise Refused("needs a case that its declarations rule out")
        return self.subject.call(self.case, None)

    @cached_property
    def results(self) -> tuple[Array, ...]:
        """The subject's results, each in the shape that the contract names."""
        try:
            return self.read(self.outcome)
        except Violation as violation:
            violation.case = self.case
            raise

    @property
    def result(self) -> Array:
        return self.results[0]

    @property
    def size(self) -> int:
        return self.contract.size(self.case)

    @cached_property
    def causal(self) -> bool:
        if not self.case.either:
            return self.options.causal is not False and self.case["mask"] is None
        if self.subject.causal_without_mask is None:
            self.subject.causal_without_mask = self._looks_causal()
        return self.subject.causal_without_mask is not False

    def _looks_causal(self) -> bool | None:
        """By whether early queries take from late values. None if this case cannot tell."""
        if len(set(self.contract.lengths(self.case))) > 1:
            return None
        q, zeros = np.zeros_like(self.case["q"]), np.zeros_like(self.case["v"])
        late = zeros + (np.arange(self.size) >= self.size // 2)[:, None]
        probe = replace(self.case.but(q=q, k=zeros, v=late), either=False)
        real = True if probe["valid"] is None else probe["valid"][:, None, :, None]
        causal, two_way = (
            replace(self, case=probe, options=way).expected[0] != 0
            for way in (self.options, replace(self.options, causal=False, diagonal=0))
        )
        telling = replace(self, case=probe).result[real & two_way & ~causal]
        return bool(np.mean(np.abs(telling) > 0) < 0.5) if len(telling) else None

    @property
    def sight(self) -> dict[str, Any]:
        """The conventions that stand for the causal rule in this case."""
        if self.causal:
            return {"causal": True, "diagonal": self.options.diagonal, "see": self.options.see}
        return {"causal": False, "diagonal": 0, "see": None}

    @property
    def tolerance(self) -> float:
        """The relative error that the case's least exact dtype allows a softmax."""
        return max(self.coarse_error, *map(softmax_error, self.case.dtypes.values()))

    @cached_property
    def expected(self) -> tuple[Array, ...]:
        """The oracle's results."""
        inputs = inputs_as_given(self.case.inputs, self.case.axes)
        inputs.pop("device", None)
        if "dtype" in inputs:
            inputs["dtype"] = carrier(inputs["dtype"])
        declared = {name: getattr(self.options, name) for name in self.contract.conventions}
        if "causal" in declared:
            declared |= {name: value for name, value in self.sight.items() if name in declared}
        answer: Any = self.contract.oracle(**inputs, **declared)
        if self.contract.many:
            return tuple(answer)
        return (as_judged(np.asarray(answer), self.case.axes),)

    def read(self, outcome: Outcome) -> tuple[Array, ...]:
        results = outcome.results()
        if self.contract.shapes is None:
            for piece in results:
                if piece.ndim != 1:
                    raise Violation(f"returned a piece of shape {piece.shape}, expected one axis")
            return results
        shapes = self.contract.shapes(self.case)
        if len(results) != len(shapes):
            names = ", ".join(shapes)
            raise Violation(f"returned {len(results)} results, expected {len(shapes)}: {names}")
        if self.contract.may_be_wider and results[0].ndim == 2:
            width = results[0].shape[1]
            shapes = {name: (rows, max(least, width)) for name, (rows, least) in shapes.items()}
        shaped = map(self._shaped, results, shapes, shapes.values())
        return tuple(as_judged(result, self.case.axes) for result in shaped)

    def with_dropout(self) -> "Trial":
        """The same call of the unaltered subject."""
        if not self.outcome.dropout_removed:
            return self
        return replace(self, case=replace(self.case, dropout=True))

    def require_exact(self) -> None:
        require(self.options.exact, "exact is False")

    def on(self, case: Case) -> "Trial":
        """The same subject on a related case, if the subject's limits allow that case."""
        require(self.size <= max(LONGEST_REPEATED, self.options.min_length or 0), "too long")
        lengths = self.contract.lengths(case)
        require(all(map(self.options.allows_length, lengths)), "needs a length past the limits")
        require(not case.either or lengths[0] == lengths[-1], "needs `causal` to be declared")
        return replace(self, case=case)

    def but(self, **inputs: Any) -> "Trial":
        return self.on(self.case.but(**inputs))

    def edited(self, **inputs: Any) -> "Trial":
        """As `but`, and at any length if no comparison with the oracle covers the long cases."""
        return (
            self.but(**inputs)
            if self.options.exact
            else replace(self, case=self.case.but(**inputs))
        )

    def _shaped(self, result: Array, name: str, shape: tuple[int, ...]) -> Array:
        if result.shape == shape:
            return result
        if not result.size and result.shape == shape[: result.ndim]:
            return result.reshape(shape)  # An empty list cannot tell its further axes.
        if self.contract.broadcasts:
            rows, cells = shape[0], shape[2:]
            if result.shape in (cells, (rows, *cells), (1, *cells), (1, 1, *cells)):
                return np.broadcast_to(result.reshape(-1, 1, *cells), shape)
        raise Violation(f"{name} has shape {result.shape}, expected {shape}")


def once(derive: Callable[[Trial], T]) -> Callable[[Trial], T]:
    """Share what several laws derive from one trial."""

    @wraps(derive)
    def cached(trial: Trial) -> T:
        if derive not in trial.memo:
            trial.memo[derive] = derive(trial)
        value: T = trial.memo[derive]
        return value

    return cached
