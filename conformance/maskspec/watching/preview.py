"""A few rows of a real batch, with the scored tokens marked and an offending pair pointed at."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from maskspec.reporting.report import Picture
from maskspec_spec.training import MicroBatch

_ROWS, _STEPS, _WIDEST_TOKEN = 3, 16, 12
SCORED, UNSCORED, PAD = "+", ".", "_"


def preview(
    batch: MicroBatch, tokenizer: Any, row: int = 0, steps: Sequence[int] = ()
) -> list[Picture]:
    """`row` comes first. Each shows the stretch around `steps`, or else its last real steps."""
    tokens = batch.tokens
    if tokens is None:
        return []
    scored, (rows, length), pictures = batch.scored_steps(), tokens.values.shape, []
    for shown in [row, *(other for other in range(rows) if other != row)][:_ROWS]:
        real = [True] * length if tokens.valid is None else tokens.valid[shown].tolist()
        at_fault = steps if shown == row else ()
        last = max(at_fault or [step for step in range(length) if real[step]] or [0])
        start = max(0, min(last + 3, length) - _STEPS)
        window = sorted({*range(start, min(start + _STEPS, length)), *at_fault})
        words = [_word(int(tokens.values[shown, step]), tokenizer) for step in window]
        marks = [
            SCORED if scored[shown, step] else UNSCORED if real[step] else PAD for step in window
        ]
        for place, step in enumerate(window):
            if (
                tokens.segment_ids is not None
                and step
                and tokens.segment_ids[shown, step] != tokens.segment_ids[shown, step - 1]
            ):
                marks[place] = f"|{marks[place]}"
        wrong = [step in at_fault for step in window]
        caption = f"{tokens.name}[{start}:{window[-1] + 1}]"
        if window[0] < start:
            caption = f"{tokens.name}[{window[0]}], then {caption}"
        pictures.append(
            Picture(f"{batch.name}, row {shown}", [words, marks], [wrong, wrong], caption)
        )
    return pictures


def _word(token: int, tokenizer: Any) -> str:
    word = str(token)
    with suppress(
        Exception
    ):  # An ignored label, or an id past the tokenizer's own, stays a number.
        word = str(tokenizer.decode([token])) if tokenizer and token >= 0 else word
    return word.replace(" ", "·")[:_WIDEST_TOKEN] or str(token)
