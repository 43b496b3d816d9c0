"""Which inputs hold a step's targets, and at what offset: target[t] = input[t + offset]."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log

import numpy as np

from maskspec_spec import tolerance
from maskspec_spec.floats import Array
from maskspec_spec.training import Scoring

_SHIFTS = (1, 0, 2, 3, -1, 4, -2, 5, 6, 7, 8)
"""The usual one first, since text that repeats fits several."""


@dataclass(frozen=True)
class Match:
    name: str
    shift: int
    from_end: bool
    """Whether the predictions line up with the end of the input, as the last few logits do."""
    time_first: bool
    code: int = 0
    """Which of `_decodings` turns the input into targets."""

    def first_step(self, length: int, width: int) -> int:
        """The step at which prediction 0 stands."""
        return length - width if self.from_end else 0


def _decodings(values: Array, targets: Array, is_binary: bool) -> list[Callable[[Array], Array]]:
    """Ids may count from 1 where classes count from 0, or hold a question with its response."""
    found: list[Callable[[Array], Array]] = [lambda ids: ids]
    if not is_binary:
        found += [lambda ids: ids - np.median(values - targets)]
    if targets.max() == 1 and values.max() > 1 and 0 < targets.sum() < len(targets):
        found += [lambda ids: ids % 2, lambda ids: 1 - ids % 2]
        found += [
            lambda ids: ids > values[targets == 0].max(),
            lambda ids: ids < values[targets == 0].min(),
        ]
    return found


def unflattened(cells: Array, shape: tuple[int, ...], time_first: bool) -> Array | None:
    """Predictions as (B, width), beside an input of this shape. None if they cannot lie so."""
    steps, rows = shape if time_first else shape[::-1]
    if (
        cells.shape[1] == 1
        and len(cells) in (rows * steps, rows * (steps - 1))
        and len(cells) > rows
    ):
        cells = cells.reshape((-1, rows) if time_first else (rows, -1))
    cells = cells.T if time_first else cells
    return cells if len(cells) == rows and cells.shape[1] > 1 else None


def _comparisons(
    scoring: Scoring, inputs: Mapping[str, Array]
) -> Iterator[tuple[Match, int, int, float]]:
    """Each way for an input to hold the targets: how many fit, of how many, and the surprise."""
    assert scoring.targets is not None
    for name, given in inputs.items():
        for time_first in (False, True):
            targets, scored = (
                unflattened(a, given.shape, time_first) for a in (scoring.targets, scoring.scored)
            )
            if targets is None or scored is None:
                continue
            values = given.T if time_first else given
            rows, columns = np.nonzero(scored)
            _, inverse, counts = np.unique(targets[scored], return_inverse=True, return_counts=True)
            surprises = -np.log(counts[inverse] / max(len(inverse), 1))
            for shift in _SHIFTS:
                for from_end in (False, True):
                    steps = (
                        columns + shift + (values.shape[1] - targets.shape[1] if from_end else 0)
                    )
                    inside = (steps >= 0) & (steps < values.shape[1])
                    held, wanted = values[rows[inside], steps[inside]], targets[scored][inside]
                    for code, decode in enumerate(
                        _decodings(held, wanted, scoring.is_binary) if len(held) else ()
                    ):
                        fits = decode(held) == wanted
                        match = Match(name, shift, from_end, time_first, code)
                        yield (
                            match,
                            int(fits.sum()),
                            len(fits),
                            float(surprises[inside][fits].sum()),
                        )


def matches(batches: Sequence[tuple[Scoring, Mapping[str, Array]]]) -> tuple[list[Match], str]:
    """The best match of each input that has one, over all micro-batches; and any doubt."""
    totals: dict[Match, Array] = defaultdict(lambda: np.zeros(3))
    for scoring, inputs in batches:
        for match, *counts in _comparisons(scoring, inputs):
            totals[match] += counts
    best: dict[str, Match] = {}
    doubt = ""
    for match, (fitting, count, surprise) in sorted(
        totals.items(), key=lambda pair: -pair[1][0] / pair[1][1]
    ):
        is_telling = surprise > -log(tolerance.CHANCE_OF_A_MATCH)
        # A denoiser's input holds nearly all of its targets, in their own places.
        needed = count if match.shift == 0 else tolerance.MATCHING * count
        if fitting >= needed and is_telling:
            best.setdefault(match.name, match)
        elif fitting == count and match.shift in (0, 1, 2) and not match.time_first:
            doubt = doubt or f"too few targets to be sure that {match.name} holds them: raise steps"
        elif (
            fitting > count * tolerance.HALF_MATCHING and is_telling and not batches[0][0].is_binary
        ):
            doubt = (
                doubt
                or f"{match.name} holds {fitting:.0f} of {count:.0f} targets, and not the rest"
            )
    return list(best.values()), doubt


def why_targets_may_be_hidden(batches: Mapping[Scoring, Mapping[str, Array]]) -> str:
    """For targets that match no input. Only of two kinds of run is that known to be right."""
    kinds = (_fills_masked_steps, _labels_whole_rows)
    for scoring, inputs in batches.items():
        data = [v for name, v in inputs.items() if "label" not in name and "target" not in name]
        if not any(is_kind(scoring, values) for is_kind in kinds for values in data):
            return (
                "its targets were found in no input, though one may hold them in another form: "
                "state what each step may see, with audit"
            )
    return ""


def _fills_masked_steps(scoring: Scoring, ids: Array) -> bool:
    """Whether one id fills most scored steps and no others, as a mask token does."""
    scored = unflattened(scoring.scored, ids.shape, False) if ids.ndim == 2 else None
    if scored is None or scored.shape != ids.shape or scored.all() or scoring.is_binary:
        return False
    distinct, counts = np.unique(ids[scored], return_counts=True)
    is_mask = ids == distinct[counts.argmax()]
    is_ids = len(np.unique(ids)) > 2
    return bool(is_ids and counts.max() * 3 >= scored.sum() and not is_mask[~scored].any())


def _labels_whole_rows(scoring: Scoring, given: Array) -> bool:
    """Whether each row of several steps has one answer, which is not just one of its own ids."""
    assert scoring.targets is not None
    has_steps = given.ndim > 2 or (given.ndim == 2 and np.issubdtype(given.dtype, np.integer))
    if not (has_steps and given.shape[1] > 1 and scoring.scored.shape == (len(given), 1)):
        return False
    if given.ndim > 2:
        return True
    is_ids, has_many_classes = len(np.unique(given)) > 2, scoring.targets.max() > 3
    return bool(is_ids and not (has_many_classes and (given == scoring.targets).any(axis=1).all()))
