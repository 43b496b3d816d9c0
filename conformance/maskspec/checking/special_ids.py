"""The ids that a subject treats apart, which must then be among its inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from maskspec.checking.modules import is_compiled
from maskspec.runtime.references import referred_to
from maskspec_spec.cases import Case, Subject
from maskspec_spec.law import NoEvidence, Violation

_MOST = 8
_DRAWN_ANYWAY = 3
"""Ids below this are in most cases already."""


def special_ids(
    fn: Callable[..., object], subject: Subject, torch_cases: Sequence[Case], vocabulary: int
) -> tuple[int, ...]:
    """Constants that its tensors are seen to be compared with, and then those that it holds."""
    compared: list[int] = []
    if torch_cases and not is_compiled(fn):  # Watched, it would run eagerly.
        from maskspec.leakage.observation import Observation  # These load torch.
        from maskspec.runtime.private import OperationMode, compilation

        seen = Observation(compared=compared)
        for case in torch_cases:
            with suppress(Violation, NoEvidence), compilation(False), OperationMode(seen.record):
                subject.call(case, None)
        given = [case.arguments.values() for case in torch_cases]
        passed_in = {value for values in given for value in values if type(value) is int}
        compared = [n for n in compared if n not in passed_in]
    held = sorted((value for value in referred_to(fn, depth=5) if type(value) is int), reverse=True)
    possible = (n for n in (*compared, *held) if _DRAWN_ANYWAY <= n < vocabulary)
    return tuple(dict.fromkeys(possible))[:_MOST]
