"""Whose turn each token is in, by the tokenizer's own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np

from maskspec_spec.floats import Array, Bools
from maskspec_spec.training import Turns

_SENTINELS = ("Qzq1", "Qzq2", "Qzq3", "Qzq4")


@dataclass(frozen=True)
class _Markers:
    """What a template puts round the turns, without white space, which tokenizers treat freely."""

    opening: str
    """A pattern for all between the user's text and the assistant's."""
    end: str
    others: tuple[str, ...]


def _squeezed(text: str) -> str:
    return "".join(text.split())


@lru_cache(4)
def _markers(tokenizer: Any) -> _Markers | None:
    roles = ("user", "assistant") * 2
    chat = [{"role": role, "content": text} for role, text in zip(roles, _SENTINELS, strict=True)]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        start, first, between, second, last = re.split("|".join(_SENTINELS), text)
    except Exception:  # It has no template, or one that takes other messages.
        return None
    closing = _squeezed(between)[: _common_length(_squeezed(between), _squeezed(last))]
    # The words up to the role's name must be there. Later ones, such as an empty thought, need not.
    words = max(first.split(), second.split(), key=len)
    needed = _common_length(words, between.split()) + 1
    optional = "".join(f"(?:{re.escape(word)})?" for word in words[needed:])
    others = _squeezed(start), _squeezed(between).removeprefix(closing)
    return (
        _Markers(re.escape("".join(words[:needed])) + optional, closing, others) if words else None
    )


def _common_length(a: Sequence[str], b: Sequence[str]) -> int:
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))])


def turns_in(tokenizer: Any, ids: Array, pads: Bools) -> Turns | None:
    """None unless some row holds a turn of the assistant."""
    if (markers := _markers(tokenizer)) is None or ids.min() < 0:
        return None
    words = {each: _squeezed(tokenizer.decode([each])) for each in np.unique(ids).tolist()}
    turns, count = Turns(np.zeros(ids.shape, int), np.zeros(ids.shape, bool)), 0
    closing = re.escape(markers.end or markers.others[1])
    for row, (tokens, is_pad) in enumerate(zip(ids.tolist(), pads, strict=True)):
        pieces = ["" if pad else words[token] for token, pad in zip(tokens, is_pad, strict=True)]
        ends, text = np.cumsum([len(piece) for piece in pieces]), "".join(pieces)
        starts = ends - [len(piece) for piece in pieces]
        is_others = ends > starts
        for turn in re.finditer(f"{markers.opening}(.*?)({closing}|$)", text):
            count += 1
            last = turn.end() if markers.end else turn.end(1)
            turns.assistant[row, (starts >= turn.start(1)) & (ends <= last) & is_others] = count
            is_others &= (ends <= turn.start()) | (starts >= last)
        for marker in filter(None, (*markers.others, markers.end)):
            for found in re.finditer(re.escape(marker), text):
                is_others &= (ends <= found.start()) | (starts >= found.end())
        special = getattr(tokenizer, "all_special_ids", ())
        turns.others[row] = is_others & ~np.isin(tokens, list(special))
    return turns if count else None
