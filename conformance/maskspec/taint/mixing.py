"""Rules for operations that mix elements: reductions, scans, products, windows and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from maskspec.taint.operation import Operation, rule
from maskspec.taint.shadows import (
    FIRST_INPUT,
    Abstain,
    Shadow,
    compact,
    joined,
    over,
    overall,
)


def _axes(op: Operation) -> list[int]:
    dim = op["dim"]
    return [dim] if isinstance(dim, int) else list(dim or range(op.first.ndim))


@rule("sum mean prod nansum amax amin aminmax max min argmax argmin any all logsumexp median")
@rule("var std var_mean std_mean norm linalg_vector_norm count_nonzero kthvalue")
def reduction(op: Operation) -> Shadow:
    if op["other"] is not None:
        raise Abstain("it has no rule")
    if op.name not in ("amax", "max", "logsumexp"):
        op.note_extremes(op.first)
    shadow = over(op.shadow(op.first), *_axes(op))
    if op["keepdim"] or not op.first.ndim:
        return shadow
    return shadow.squeeze([axis % op.first.ndim + 1 for axis in _axes(op)])


@rule("sort topk _log_softmax _fft_r2c _fft_c2r _fft_c2c")
def whole_axis(op: Operation) -> Shadow:
    op.note_extremes(op.first)
    return over(op.shadow(op.first), *_axes(op))


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(op: Operation) -> Shadow:
    op.note_extremes(op.first)
    return _running(op.shadow(op.first), op["dim"]) if op.first.ndim else op.shadow(op.first)


def _running(shadow: Shadow, axis: int, backwards: bool = False) -> Shadow:
    axis = axis % (shadow.ndim - 1) + 1
    return shadow.flip(axis).cummax(axis)[0].flip(axis) if backwards else shadow.cummax(axis)[0]


@rule("native_layer_norm _fused_rms_norm")
def layer_norm(op: Operation) -> Shadow:
    features = over(op.shadow(op.first), *range(-len(op["normalized_shape"]), 0))
    return joined(features, *(overall(op.shadow(op[name])) for name in ("weight", "bias")))


def _hidden(low: Tensor | None, axis: int) -> Tensor | None:
    """The `low` scores that softmax gives exactly 0. In a row of nothing else, it does not."""
    return None if low is None else low & ~low.all(axis, keepdim=True)


@rule("_softmax _safe_softmax")
def softmax(op: Operation) -> Shadow:
    shadow = over(op.shadow(op.first), op["dim"])
    if op.shadows.at_these_values:  # A weight of 0 is then seen where it is used.
        return shadow
    hidden = _hidden(op.constants(op.first, op.hides), op["dim"])
    return shadow if hidden is None else compact(shadow) * ~hidden


def _through(used: Tensor, labels: Shadow) -> Shadow:
    """For each row of `used` (..., I, K), the maximum of `labels` (..., 1, K) where it is True."""
    labels = compact(labels)
    rows_at_once = max(2**22 // max(labels.numel(), used[..., :1, :].numel()), 1)
    parts = [over(labels * rows, -1) for rows in used.split(rows_at_once, -2)]
    return torch.cat(parts, -2)


def _product(op: Operation, left: Tensor, right: Tensor) -> Shadow:
    """A sound bound at quadratic cost: row and column maxima, skipping constant zeros."""
    a, b = op.shadow(left), op.shadow(right)
    rows, columns = over(a, -1), compact(over(b, -2))
    is_worth_a_look = not op.shadows.at_these_values or columns[0].max() >= FIRST_INPUT
    if is_worth_a_look and (zeros := op.zeros(left, times=right)) is not None:
        columns = torch.minimum(columns, _through(~zeros, over(b, -1).mT))
    # The labels of the left's zeros must stay, so only a constant on the right drops them.
    if (zeros := op.zeros(right, times=left, only_constants=True)) is not None:
        rows = torch.minimum(rows, _through(~zeros.mT, over(a, -2)).mT)
    return joined(rows, columns)


@rule("mm bmm addmm baddbmm")
def matrix_product(op: Operation) -> Shadow:
    *added, left, right = op.tensors()
    op.note_extremes(left, right)
    shadow = joined(_product(op, left, right), *map(op.shadow, added))
    if added and op["beta"] != 1:
        op.note_extremes(*added)
    elif added and (hidden := op.constants(added[0], op.hides)) is not None:
        shadow = shadow * ~hidden
    if added:
        op.note_extremes(*added, reaching=shadow[0] != 0)
    return shadow


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(op: Operation) -> tuple[Shadow, Shadow]:
    query, key, mask = op["query"], op["key"], op["attn_mask"]
    if op["dropout_p"] or (mask is not None and (mask.dtype != query.dtype or op["is_causal"])):
        raise Abstain("its arguments are outside what torch documents")
    if op["scale"] is not None and op["scale"] <= 0:
        raise Abstain("its scale is not positive")
    keys = joined(over(op.shadow(key), -1), over(op.shadow(op["value"]), -1))
    if key.shape[1] != query.shape[1]:  # Grouped queries.
        keys = over(keys, 1)
    hidden = None if mask is None else _hidden(op.fixed(mask, op.hides), -1)
    if op["is_causal"]:  # Aligned to the top left.
        last = torch.arange(query.shape[2], device=keys.device).clamp(max=keys.shape[3] - 1)
        seen = _running(keys, -2)[:, :, :, last]
    else:
        seen = over(keys, -2) if hidden is None else _through(~hidden, keys.mT)
    shadow = joined(seen, over(op.shadow(query), -1))
    if mask is not None:
        shadow = joined(shadow, over(op.shadow(mask), -1))
    return shadow, shadow[..., 0]


def _windows(shadow: Shadow, taps: Tensor, stride: Any, padding: Any, dilation: Any) -> Shadow:
    """The maximum under each of a kernel's live `taps`, over the trailing axes."""
    count = taps.ndim
    stride, padding, dilation = (list(x) * (count // len(x)) for x in (stride, padding, dilation))
    shadow = pad(shadow, [side for width in reversed(padding) for side in (width, width)])
    for size, step, gap in zip(taps.shape, stride, dilation, strict=True):
        shadow = shadow.unfold(shadow.ndim - count, (size - 1) * gap + 1, step)[..., ::gap]
    return (shadow * taps).flatten(-count).amax(-1)


@rule("convolution")
def convolution(op: Operation) -> Shadow:
    source, weight = op["input"], op["weight"]
    if op["transposed"]:
        raise Abstain("it is transposed, which has no rule")
    op.note_extremes(source, weight)
    zeros = op.zeros(weight, times=source, only_constants=True)
    live = torch.ones(weight.shape[2:], dtype=torch.bool, device=weight.device)
    if zeros is not None:
        live = live & ~zeros.all(1).all(0)
    channels = over(op.shadow(source), 1)
    channels = channels.expand(*channels.shape[:3], *source.shape[2:])
    seen = _windows(channels, live, op["stride"], op["padding"], op["dilation"])
    return joined(seen, overall(op.shadow(weight)), overall(op.shadow(op["bias"])))


@rule("avg_pool2d max_pool2d_with_indices")
def pooling(op: Operation) -> Shadow:
    if op["ceil_mode"]:
        raise Abstain("ceil_mode has no rule")
    op.note_extremes(op.first)
    shadow, size = op.shadow(op.first), list(op["kernel_size"]) * (2 // len(op["kernel_size"]))
    taps = torch.ones(size, dtype=torch.bool, device=shadow.device)
    shadow = shadow.expand(*shadow.shape[:-2], *op.first.shape[-2:])
    padding, dilation = (
        x if isinstance(x, list) else [x] for x in (op["padding"], op["dilation"] or 1)
    )
    return _windows(shadow, taps, op["stride"] or size, padding, dilation)


@rule("mkldnn_rnn_layer")
def recurrence(op: Operation) -> tuple[Shadow, ...]:
    """One LSTM layer, on (T, B, features)."""
    steps = _running(over(op.shadow(op["input"]), -1), 0, backwards=op["reverse"])
    weights = (overall(op.shadow(op[f"weight{number}"])) for number in range(4))
    states = (over(op.shadow(op[name]), -1) for name in ("hx_", "cx_"))
    shadow = joined(steps, *weights, *states)
    last = over(shadow, 0)[:, 0]
    return shadow, last, last, overall(shadow)


def recurrent_layers(
    source: Shadow, states: Sequence[Shadow], weights: Sequence[Shadow], batch_first: bool
) -> tuple[Shadow, Shadow]:
    """The output and the last states of a one-way RNN, GRU or LSTM, without following each step.

    `states` are the first ones, as (layers, B, features).
    """
    source = source.transpose(1, 2) if batch_first else source
    steps = _running(over(source, -1), 0)
    output = joined(steps, *(over(state, 0, -1) for state in states), *map(overall, weights))
    return output.transpose(1, 2) if batch_first else output, over(output, 0)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def recurrent_cell(op: Operation) -> Shadow:
    """One step on CUDA without cuDNN. Gates and states are (B, features), and biases (features)."""
    return joined(*(over(op.shadow(tensor), -1) for tensor in op.tensors()))


@rule("_cdist_forward _euclidean_dist")
def distances(op: Operation) -> Shadow:
    """Between each row of the first and each row of the second."""
    op.note_extremes(op["x1"], op["x2"])
    return joined(over(op.shadow(op["x1"]), -1), over(op.shadow(op["x2"]), -1).mT)


@rule("searchsorted")
def search(op: Operation) -> Shadow:
    """Each value is looked for in all of its own sorted sequence."""
    among = (over(op.shadow(op[name]), -1) for name in ("sorted_sequence", "sorter"))
    return joined(op.shadow(op["self"]), *among)


@rule("bucketize")
def bucket(op: Operation) -> Shadow:
    return joined(op.shadow(op["self"]), overall(op.shadow(op["boundaries"])))


@rule("histc")
def histogram(op: Operation) -> Shadow:
    return overall(op.shadow(op.first))


@rule("linalg_solve_triangular")
def triangular_solve(op: Operation) -> Shadow:
    """Substitution: each row of the solution needs the rows of both sides up to its own."""
    matrix, known, upper = op.dense(op["self"]), op.shadow(op["B"]), op["upper"]
    op.note_extremes(op["self"], op["B"])
    matrix = matrix.triu() if upper else matrix.tril()
    axis, other = (-2, -1) if op["left"] else (-1, -2)
    return _running(joined(over(matrix, other), known), axis, backwards=upper == op["left"])
