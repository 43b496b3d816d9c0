"""Where the targets stand in the inputs that do not hold them."""

from collections.abc import Mapping

import numpy as np

from maskspec.reading.dependence import Prober, Reads, Stream
from maskspec.reading.placing import Placed
from maskspec.reading.series import codes
from maskspec_spec import tolerance
from maskspec_spec.training import Input, LossTerm


def find_offsets(
    term: LossTerm,
    streams: Mapping[Input, Stream],
    sharing: Mapping[Input, list[Input]],
    prober: Prober,
    placed: Placed,
) -> None:
    """In a next-step task, give an offset to each other input that has the targets' steps."""
    tokens = term.tokens
    for given in (each for each in term.inputs if each.offset is None and not each.feeds):
        length = given.values.shape[1]
        if tokens and not tokens.feeds and term.is_per_step:
            is_as_long = abs(length - tokens.values.shape[1]) <= 1
            if is_as_long and (
                given.see
                or given in sharing[tokens]
                or _keeps_pace(prober.reads(streams[given]), placed)
            ):
                given.offset = _offset_beside(streams, given, tokens)
        elif given.see and length == term.targets.shape[1]:
            given.offset = 0


def _keeps_pace(reads: Reads | None, placed: Placed) -> bool:
    """Whether later predictions read later steps of it, as they do not of a translator's source."""
    if reads is None:
        return False
    newest = np.where(placed.scored, reads.last[placed.predictions[..., -1]], -1)
    return any(len(np.unique(row[row >= 0])) > 1 for row in newest)


def _offset_beside(streams: Mapping[Input, Stream], given: Input, tokens: Input) -> int:
    """An input may be cut a step later than the tokens are, as the next question is."""
    assert tokens.offset is not None
    own = codes(given.values)
    for other in (g for g in streams if g.offset is not None and not g.feeds):
        theirs = codes(other.values)
        if theirs.shape == own.shape and len(np.unique(own)) > 2 and other.offset is not None:
            for later, (a, b) in {1: (own, theirs), -1: (theirs, own)}.items():
                if (a[:, :-1] == b[:, 1:])[~given.pads[:, 1:]].mean() > tolerance.MATCHING:
                    return other.offset - later
    later = _start(streams[given]) - _start(streams[tokens])
    return tokens.offset - (later if abs(later) == 1 else 0)


def _start(stream: Stream) -> int:
    """For a slice of a longer tensor, the step at which it starts."""
    shape, strides, offset = stream.source.pieces[0].geometry
    if shape != stream.layout.shape or not strides[stream.layout.step_axis]:
        return 0
    return int(offset // strides[stream.layout.step_axis])
