"""The names and keywords of `check`, for type checkers and editors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from maskspec.core.arrays import Arrays
from maskspec_spec.axes import HeadAxes
from maskspec_spec.cases import Layout
from maskspec_spec.conventions import Align, Fill, Form, PadSide, SightRule

Mode = Literal["eval", "train", "as_found"]
ContractName = Literal[
    "causal_mask",
    "apply_mask",
    "combine_masks",
    "shift",
    "collate",
    "attention_mask",
    "attention",
    "varlen_attention",
    "position_ids",
    "labels",
    "shift_right",
    "loss",
    "token_logprobs",
    "windows",
]


class Conventions(TypedDict, total=False):
    """A subject's conventions and limits. `maskspec check --help` explains each."""

    form: Form
    fill: Fill
    causal: bool | None
    diagonal: Literal[0, -1]
    align: Align
    window_counts_self: bool
    see: SightRule | None
    axes: HeadAxes
    exact: bool
    empty_rows: Literal["zero", "any"]
    shifted: bool
    ignore_index: int
    never_scored: Sequence[int]
    no_targets: Literal["zero", "any"]
    pad_side: PadSide
    min_length: int | None
    max_length: int | None
    vocabulary: int | None
    heads: int | None
    key_heads: int | None
    grouped_heads: bool
    head_size: int | None
    streams: int
    gradients: bool
    window: int | None
    chunk: int | None
    prefix_len: int | None
    pad_value: float | None


class CheckOptions(Conventions, total=False):
    """The keywords of `check` that `check_tests` takes."""

    seed: int
    examples: int | None
    seconds: float | None
    laws: Iterable[str] | None
    accept: Mapping[str, str] | None
    arrays: Arrays | None
    dtypes: Sequence[Any] | None
    devices: Sequence[Any] | None
    layouts: Sequence[Layout] | None
    modes: Sequence[Mode] | None
