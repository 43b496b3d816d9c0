"""Judge every law on every case, and keep each law's first failure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from maskspec.checking.subject import Function
from maskspec.reporting.verdict import Tally
from maskspec_spec.cases import Case
from maskspec_spec.law import Law, NoEvidence, Rank, Violation
from maskspec_spec.laws import LAWS
from maskspec_spec.trial import LONGEST_REPEATED, Trial
from maskspec_strategies.drawing import Drawn
from maskspec_strategies.recipe import Setup

GATE = LAWS["call.returns"]
"""Judged even when not selected, so that a crash never passes."""
SMALL = 16
_CALLS_PER_SHORT_CASE = 6


@dataclass(frozen=True)
class Failure:
    case: Case
    violation: Violation


@dataclass
class Pace:
    """Predicts a case's cost from its size, so that a slow subject is spared what it cannot end.

    Only time that grows with size counts. A subject that is slow at every size, as one that
    compiles for each shape is, still meets every edge.
    """

    seconds_left: float
    per_call: list[tuple[int, float]] = field(default_factory=list)

    def _base(self) -> float:
        return median([time for size, time in self.per_call if size <= SMALL] or [0])

    def record(self, size: int, seconds: float, calls: int) -> None:
        if size > SMALL:
            self.seconds_left -= max(seconds - calls * self._base(), 0)
        self.per_call.append((size, seconds / max(calls, 1)))

    def affords(self, size: int) -> bool:
        longest = max((size for size, _ in self.per_call), default=0)
        if min(size, longest) <= SMALL:
            return True
        # The quickest of the long cases, so that one pause of the machine skips nothing.
        base = self._base()
        rate = min((time - base) / n**2 for n, time in self.per_call if n > longest // 3)
        calls = _CALLS_PER_SHORT_CASE if size <= LONGEST_REPEATED else 1
        return rate * size**2 * calls < max(self.seconds_left, 0.1)


@dataclass
class Search:
    subject: Function
    setup: Setup
    laws: list[Law]
    tallies: dict[str, Tally] = field(init=False)
    failures: dict[str, tuple[Drawn, Failure]] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.selected = self.laws
        self.laws = list(dict.fromkeys([GATE, *self.laws]))
        self.tallies = {law.id: Tally(law) for law in self.laws}

    def size(self, drawn: Drawn) -> int:
        return self.subject.contract.size(drawn.case)

    def trial(self, case: Case) -> Trial:
        return Trial(self.subject.contract, self.setup.options, self.subject, case)

    def failure(self, law: Law, case: Case) -> Failure | None:
        """Judge one law alone. A case that gives no result fails only the gate."""
        if self.subject.halted:
            return None
        trial = self.trial(case)
        try:
            _ = trial.results
        except Violation as violation:
            return Failure(case, violation) if law is GATE else None
        try:
            law.judge(trial)
        except Violation as violation:
            return Failure(case, violation)
        except NoEvidence:
            pass
        return None

    def judge(self, drawn: Drawn) -> None:
        if self.subject.halted:
            return
        trial = self.trial(drawn.case)
        self.sizes.append(trial.size)
        try:
            _ = trial.results
        except Violation as violation:
            self.failures.setdefault(GATE.id, (drawn, Failure(drawn.case, violation)))
            return
        for law in self.laws:
            tally = self.tallies[law.id]
            if law.id in self.failures or not self.applies(law):
                continue
            try:
                law.judge(trial)
            except NoEvidence as lack:
                tally.reason = tally.reason or str(lack)
                continue
            except Violation as violation:
                self.failures[law.id] = drawn, Failure(drawn.case, violation)
            tally.cases += 1

    def applies(self, law: Law) -> bool:
        built_in = getattr(self.setup.options, law.needs or "", None) is not None
        return law.needs is None or law.needs in self.setup.takes or built_in

    def run_edges(self, edges: Iterable[Drawn], seconds: float) -> list[int]:
        """Smallest first. Returns the sizes that there was no time for."""
        pace, skipped = Pace(seconds), []
        for drawn in sorted(edges, key=self.size):
            if not pace.affords(size := self.size(drawn)):
                skipped.append(size)
                continue
            before, calls = self.subject.seconds, self.subject.calls
            self.judge(drawn)
            pace.record(size, self.subject.seconds - before, self.subject.calls - calls)
        return skipped

    def run_random(self, cases: Iterator[Drawn], seconds: float) -> bool:
        """Returns whether there was time for all."""
        deadline = self.subject.seconds + seconds
        for drawn in cases:
            if self.subject.seconds > deadline:
                return False
            self.judge(drawn)
        return True

    def closed_tallies(self, name: str, crashes_accepted: bool) -> list[Tally]:
        """Each tally, with the reason for any that no case reached."""
        crashed = GATE.id in self.failures
        for law in self.laws:
            tally = self.tallies[law.id]
            if tally.cases:
                tally.reason = ""
            elif not self.applies(law):
                tally.reason = f"{name} takes no {law.needs}"
            elif crashed and (law.rank == Rank.CAUSE or not tally.reason):
                tally.reason = "no case that could judge it gave a result"
                tally.doubt = tally.reason * crashes_accepted
        return [self.tallies[law.id] for law in (self.laws if crashed else self.selected)]
