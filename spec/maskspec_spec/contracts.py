"""The built-in contracts."""

from collections.abc import Callable

import numpy as np

from maskspec_spec import oracle
from maskspec_spec.cases import Case
from maskspec_spec.contract import CONTRACTS, Answer, Contract, Shapes, contract_named, register
from maskspec_spec.conventions import Options
from maskspec_spec.floats import epsilon
from maskspec_spec.oracle.losses import step_targets
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.sight import expected_sight, mask_values
from maskspec_spec.trial import Trial

__all__ = ["CONTRACTS", "contract_named"]

FORM = ("form", "fill")
SIGHT = ("causal", "diagonal", "align", "window_counts_self")
HEADS = ("heads", "key_heads", "grouped_heads", "head_size")
LABELS = ("shifted", "ignore_index")


def _steps(name: str) -> Callable[[Case], tuple[int, ...]]:
    return lambda case: case[name].shape[-1:]


def _like(name: str, result: str) -> Callable[[Case], Shapes]:
    return lambda case: {result: case[name].shape}


def _mask_shapes(case: Case) -> Shapes:
    given = [case[name] for name in ("valid", "segment_ids") if case[name] is not None]
    return {"mask": (len(given[0]) if given else 1, 1, case["q_len"], case["kv_len"])}


def _shift_shapes(case: Case) -> Shapes:
    rows, length = case["tokens"].shape
    return dict.fromkeys(("inputs", "targets", "mask"), (rows, length - 1))


def _output_shape(case: Case) -> Shapes:
    return {"output": case.arguments["q"].shape}


def _attention_lengths(case: Case) -> tuple[int, int]:
    return case["q"].shape[2], case["k"].shape[2]


def _row_lengths(case: Case) -> tuple[int, ...]:
    return tuple(len(row[0]) for row in case["batch"])


def _collate_shapes(case: Case) -> Shapes:
    streams = range(len(case["batch"][0]))
    names = [f"{part} of stream {stream}" for part in ("inputs", "targets") for stream in streams]
    return dict.fromkeys([*names, "mask"], (len(case["batch"]), max(1, *_row_lengths(case)) - 1))


def _mask_answers(trial: Trial) -> list[Answer]:
    # The fill belongs to the dtype that came back, which the subject may choose.
    shown, hidden = mask_values(trial, trial.outcome.dtypes[0])
    kind = np.float64 if trial.result.dtype.itemsize > 4 else np.float32
    values = np.where(visible_in(trial.expected[0], trial.options.form), kind(shown), kind(hidden))
    return [Answer(values, expected_sight(trial).judged if trial.contract.broadcasts else True)]


def _attention_answers(trial: Trial) -> list[Answer]:
    sight = expected_sight(trial)
    judged = sight.real_queries & ~(sight.empty_rows & (trial.options.empty_rows == "any"))
    return [Answer(trial.expected[0], judged, trial.tolerance * np.abs(trial.case["v"]).max())]


def _collate_answers(trial: Trial) -> list[Answer]:
    more = trial.result.shape[1] - trial.expected[0].shape[1]
    return [Answer(np.pad(part, ((0, 0), (0, more)))) for part in trial.expected]


def _logprob_answers(trial: Trial) -> list[Answer]:
    # A logit less its row's logsumexp is off by the rounding of the largest logit.
    rounding = epsilon(trial.case.dtypes["logits"]) * np.abs(trial.case["logits"]).max()
    within = trial.tolerance * (np.abs(trial.expected[0]).max(initial=0) + 0.1) + rounding
    return [Answer(trial.expected[0], True, float(within))]


def _label_answers(trial: Trial) -> list[Answer]:
    return [Answer(trial.expected[0], (np.arange(trial.size) > 0) | trial.options.shifted)]


def _loss_answers(trial: Trial) -> list[Answer]:
    return [Answer(trial.expected[0], True, trial.tolerance * (float(trial.expected[0]) + 0.1))]


def _is_defined(case: Case, options: Options) -> bool:
    if options.no_targets == "zero":
        return True
    targets = step_targets(case["labels"], options.shifted, options.ignore_index, case["loss_mask"])
    return bool((targets != options.ignore_index).any())


register(
    Contract(
        oracle.causal_mask,
        "a (size, size) mask",
        required=("size",),
        optional=("dtype", "device"),
        conventions=(*FORM, "diagonal"),
        lengths=lambda case: (case["size"],),
        shapes=lambda case: {"mask": (case["size"], case["size"])},
        answers=_mask_answers,
        takes_arrays=False,
    ),
    Contract(
        oracle.apply_mask,
        "`values` where `keep` (bool, same shape) is True, else 0",
        required=("values", "keep"),
        lengths=_steps("values"),
        shapes=_like("values", "result"),
    ),
    Contract(
        oracle.combine_masks,
        "a mask of the same form, visible where both are",
        required=("a", "b"),
        conventions=("form",),
        limits=("fill",),
        lengths=lambda case: case["a"].shape[-2:],
        shapes=_like("a", "mask"),
    ),
    Contract(
        oracle.shift,
        "inputs, targets and mask, each (B, T-1), for `tokens` (B, T)",
        required=("tokens",),
        optional=("pad_value", "valid", "segment_ids"),
        limits=("pad_side", "vocabulary", "pad_value"),
        lengths=_steps("tokens"),
        shapes=_shift_shapes,
        many=True,
    ),
    Contract(
        oracle.collate,
        "all inputs, all targets and the mask, for a list of rows that are tuples of streams; "
        "they may be padded wider than the longest row",
        required=("batch",),
        limits=("streams", "vocabulary"),
        lengths=_row_lengths,
        shapes=_collate_shapes,
        answers=_collate_answers,
        may_be_wider=True,
        many=True,
        grouped=True,
        arrays="numpy",
    ),
    Contract(
        oracle.attention_mask,
        "a (q, kv), (B, q, kv) or (B, 1, q, kv) mask, or a BlockMask",
        required=("q_len", "kv_len"),
        optional=("window", "chunk", "prefix_len", "valid", "segment_ids", "dtype", "device"),
        conventions=(*FORM, *SIGHT, "see"),
        limits=("pad_side", "window", "chunk", "prefix_len"),
        lengths=lambda case: (case["q_len"], case["kv_len"]),
        shapes=_mask_shapes,
        answers=_mask_answers,
        broadcasts=True,
    ),
    Contract(
        oracle.attention,
        "(B, H, Lq, D), with scores scaled by D^-0.5; `mask` is (B, 1, Lq, Lk)",
        required=("q", "k", "v"),
        optional=("mask", "window", "valid", "segment_ids"),
        conventions=(*FORM, *SIGHT, "see", "axes"),
        limits=("exact", "empty_rows", "pad_side", "window", *HEADS, "gradients"),
        lengths=_attention_lengths,
        shapes=_output_shape,
        answers=_attention_answers,
        differentiable=("q", "k", "v"),
    ),
    Contract(
        oracle.varlen_attention,
        "(N, H, D): `attention` within each document, for (N, H, D) inputs and int32 offsets",
        required=("q", "k", "v", "cu_seqlens"),
        optional=("window",),
        conventions=("causal", "window_counts_self"),
        limits=("exact", "window", *HEADS, "gradients"),
        lengths=_attention_lengths,
        shapes=_output_shape,
        answers=_attention_answers,
        differentiable=("q", "k", "v"),
    ),
    Contract(
        oracle.position_ids,
        "(B, T): the count of earlier real tokens in the document",
        required=("valid",),
        optional=("segment_ids",),
        limits=("pad_side",),
        lengths=_steps("valid"),
        shapes=_like("valid", "positions"),
        answers=lambda trial: [Answer(trial.expected[0], trial.case["valid"])],
    ),
    Contract(
        oracle.labels,
        "(B, T): each scored target, and `ignore_index` elsewhere",
        required=("tokens", "valid"),
        optional=("pad_value", "segment_ids", "loss_mask", "prompt_len"),
        conventions=(*LABELS, "never_scored"),
        limits=("pad_side", "vocabulary", "pad_value"),
        lengths=_steps("tokens"),
        shapes=_like("tokens", "labels"),
        answers=_label_answers,
    ),
    Contract(
        oracle.shift_right,
        "(B, T) decoder inputs, with `pad_value` for `ignore_index`",
        required=("labels", "start_id", "pad_value"),
        conventions=("ignore_index",),
        limits=("pad_side", "vocabulary", "pad_value"),
        lengths=_steps("labels"),
        shapes=_like("labels", "inputs"),
    ),
    Contract(
        oracle.loss,
        "cross-entropy summed over scored targets, over their count or `total_targets`",
        required=("logits", "labels"),
        optional=("total_targets", "loss_mask"),
        conventions=LABELS,
        limits=("exact", "no_targets", "vocabulary", "gradients"),
        admits=_is_defined,
        lengths=_steps("labels"),
        shapes=lambda case: {"loss": ()},
        answers=_loss_answers,
        differentiable=("logits",),
    ),
    Contract(
        oracle.token_logprobs,
        "(B, T-1): the log-probability of token t + 1 under logits t, and 0 where it is not scored",
        required=("logits", "tokens"),
        optional=("valid", "loss_mask", "segment_ids"),
        limits=("pad_side", "vocabulary", "gradients"),
        lengths=_steps("tokens"),
        shapes=lambda case: {"result": _shift_shapes(case)["targets"]},
        answers=_logprob_answers,
        differentiable=("logits",),
    ),
    Contract(
        oracle.windows,
        "1-D pieces of at most `width` tokens that score every pair exactly once",
        required=("tokens", "width"),
        limits=("vocabulary",),
        lengths=_steps("tokens"),
        shapes=None,
        may_return_views=True,
        many=True,
    ),
)
