"""Learning a real batch's pads, documents and end-of-sequence id."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from maskspec_spec.floats import Array, Bools

_SEGMENTS = ("segment_ids", "seq_idx", "document_ids", "doc_ids")
_OFFSETS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q")


@dataclass(frozen=True)
class SpecialIds:
    pad: int | None
    pad_source: str
    is_declared: bool
    eos: tuple[int, ...]
    eos_source: str
    starts: tuple[int, ...]
    """Ids that a real row may start with."""
    is_encoder_decoder: bool


def short(name: str) -> str:
    return name.rpartition(".")[2]


def tokenizer_among(values: Iterable[Any]) -> Any:
    kinds = ((value, type(value)) for value in values)
    return next(
        (
            v
            for v, kind in kinds
            if hasattr(kind, "convert_ids_to_tokens") and hasattr(kind, "decode")
        ),
        None,
    )


def special_ids(model: nn.Module, tokenizer: Any, pad_value: int | None) -> SpecialIds:
    config = next((vars(m)["config"] for m in model.modules() if "config" in vars(m)), None)
    owners = {"the tokenizer": tokenizer, "the model's config": config}

    def stated(name: str) -> tuple[tuple[int, ...], str]:
        for source, owner in owners.items():
            found = np.ravel(getattr(owner, name, ())).tolist()
            if found and all(type(each) is int for each in found):
                return tuple(found), source
        return (), ""

    pads, pad_source = (
        ((pad_value,), "pad_value") if pad_value is not None else stated("pad_token_id")
    )
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)][:1]
    if not pads and tables and tables[0].padding_idx is not None:
        pads, pad_source = (tables[0].padding_idx,), "the embedding's padding_idx"
    starts = stated("bos_token_id")[0] + stated("decoder_start_token_id")[0]
    is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    pad = pads[0] if pads else None
    return SpecialIds(
        pad, pad_source, pad_value is not None, *stated("eos_token_id"), starts, is_encoder_decoder
    )


def mask_for(
    values: Array, inputs: Mapping[str, Array], is_decoder: bool
) -> tuple[Bools, str] | None:
    """Which steps are real, by a mask among the call's inputs; and that mask's name."""
    for name, mask in inputs.items():
        word = short(name)
        if mask.shape != values.shape[:2] or (is_decoder and not word.startswith("decoder")):
            continue
        if word in ("attention_mask", "decoder_attention_mask"):
            return mask != 0, name
        if (
            ("mask" in word or word in ("valid", "pad", "pads", "padding", "is_pad"))
            and np.isin(mask, (0, 1)).all()
            and np.ptp(mask.astype(int))
        ):
            # Its name does not say which way round it is, but pads all hold one value.
            for valid in (mask != 0, mask == 0)[:: -1 if "pad" in word else 1]:
                if valid.any(axis=1).all() and (values[~valid] == values[~valid][0]).all():
                    return valid, name
    return None


def pads_by_id(values: Array, special: SpecialIds) -> Bools:
    """Which steps are real, taking runs of the pad id at either end for pads."""
    is_pad = values == special.pad
    left = np.logical_and.accumulate(is_pad, axis=1)
    right = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
    is_token_too = special.pad in (*special.eos, *special.starts)
    in_runs = max(left.sum(axis=1).max(), right.sum(axis=1).max()) > 1
    if not special.is_declared and (
        not in_runs or ((is_pad & ~left & ~right).any() and not is_token_too)
    ):
        return np.ones(values.shape, bool)  # A config's default id may well be an ordinary token.
    if special.pad in special.eos:  # The first of them ends the text.
        right &= np.pad(right, ((0, 0), (1, 0)))[:, :-1]
    if is_token_too:  # The last of them starts it.
        left &= np.pad(left, ((0, 0), (0, 1)))[:, 1:]
    return np.asarray(~(left | right))


def documents_for(valid: Bools, inputs: Mapping[str, Array]) -> tuple[Array, str] | None:
    """Each step's document, and the name of the input that says so."""
    for name, given in inputs.items():
        word, starts = short(name), np.zeros(valid.shape, bool)
        if word in _OFFSETS and given.ndim == 1 and given[-1] == valid.size:
            starts.ravel()[given[:-1][given[:-1] < valid.size]] = True
        elif (
            given.ndim != 2 or given.shape[1] != valid.shape[1] or len(given) not in (1, len(valid))
        ):
            continue
        elif word in ("position_ids", "positions"):
            starts[:, 1:] = given[:, 1:] <= given[:, :-1]
        elif word in _SEGMENTS or (word == "attention_mask" and given.max() > 1):
            starts[:, 1:] = given[:, 1:] != given[:, :-1]
        else:
            continue
        starts &= valid & np.pad(valid, ((0, 0), (1, 0)))[:, :-1]
        return starts.cumsum(axis=1), name
    return None
