"""Rules for operations that work element by element, and for moving data about."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maskspec.taint.operation import Operation, rule
from maskspec.taint.shadows import (
    CONSTANT,
    FIRST_INPUT,
    WEIGHT,
    Abstain,
    Shadow,
    aligned,
    compact,
    joined,
    over,
    overall,
)

_LOGARITHMS = ("log", "log2", "log10", "log1p", "logit")
_PASS_NO_EXTREME_ON = ("maximum", "clamp_min", "clamp", "eq", "ne", "lt", "le", "gt", "ge")


def _cuts(op: Operation) -> list[Tensor | None]:
    """For the left and the right operand, where it settles the result whatever the other is."""
    left, right, alpha = op["self"], op["other"], op["alpha"]
    match op.name:
        case "mul" | "logical_and" | "bitwise_and":
            return [op.zeros(left, times=right), op.zeros(right, times=left)]
        case "logical_or" | "bitwise_or" if torch.result_type(left, right) == torch.bool:
            return [op.fixed(side, lambda v: v != 0) for side in (left, right)]
        case "div":
            return [op.constants(left, lambda v: v == 0)]
        case "add" | "sub" if alpha == 1 and all(map(_is_real, (left, right))):
            sign = 1 if op.name == "add" else -1
            return [op.fixed(left, op.hides), op.fixed(right, lambda v: op.hides(sign * v))]
    return []


def _is_real(value: Any) -> bool:
    return (
        value.is_floating_point() if isinstance(value, Tensor) else not isinstance(value, complex)
    )


@rule("_to_copy gelu softplus hardtanh leaky_relu elu hardswish hardsigmoid mish polar complex")
@rule("floor_divide threshold rsub log_sigmoid_forward _conj_physical")
def pointwise(op: Operation) -> Shadow:
    """The rule of every operation that torch tags as pointwise."""
    shadow = joined(*map(op.shadow, op.tensors()))
    for operand, cut in zip((op["self"], op["other"]), _cuts(op), strict=False):
        if cut is not None:
            ndim = max(cut.ndim, shadow.ndim - 1)
            own = aligned(op.shadow(operand), ndim).to(shadow.device)
            shadow = torch.where(cut.to(shadow.device), own, aligned(shadow, ndim))
    if op.name in _LOGARITHMS and (shadow[0] >= FIRST_INPUT).any():
        op.shadows.extremes = True  # The logarithm of a mask is -inf.
    if op.name not in _PASS_NO_EXTREME_ON:
        op.note_extremes(*op.arguments.values(), reaching=shadow[0] != CONSTANT)
    return shadow


@rule("native_dropout")
def dropout(op: Operation) -> tuple[Shadow, Shadow]:
    """CUDA's kernel, which also returns its mask. A draw is like a weight, and a 0 stays one."""
    drawn = op.shadows.uniform(op.first, WEIGHT)
    shadow = joined(op.shadow(op.first), drawn)
    op.note_extremes(op.first)
    if (zeros := op.constants(op.first, lambda v: v == 0)) is not None:
        shadow = shadow * ~zeros
    return shadow, drawn


@rule("where masked_fill")
def select(op: Operation) -> Shadow:
    names = ("condition", "self", "other") if op.name == "where" else ("mask", "value", "self")
    condition, chosen, other = (op[name] for name in names)
    ndim = max(tensor.ndim for tensor in op.tensors())
    deciding, if_true, if_false = (
        aligned(op.shadow(value), ndim).to(condition.device) for value in (condition, chosen, other)
    )
    varying = deciding[0] != CONSTANT
    fixed = torch.where(condition, if_true, if_false)
    if not varying.any():
        return fixed
    if op.shadows.at_these_values:
        return joined(deciding, fixed)
    op.note_extremes(chosen, other, reaching=varying)
    return torch.where(varying, joined(deciding, if_true, if_false), fixed)


@rule("copy fill")
def overwrite(op: Operation) -> Shadow:
    source = op.shadow(op["src" if op.name == "copy" else "value"])
    return source.reshape(2, *source.shape[max(source.ndim - op.first.ndim, 1) :])


def _per_channel(move: Callable[[int], Tensor]) -> Shadow:
    return compact(torch.stack([move(0), move(1)]))


@rule("cat stack flip roll repeat tril triu constant_pad_nd slice_scatter select_scatter")
@rule("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d diag_embed im2col")
def movement(op: Operation) -> Shadow:
    """The operation itself moves the labels. What it fills in is 0, a constant."""
    labels = op.shadows.dtype
    carrier = torch.float32 if "ion_pad" in op.name or op.name == "im2col" else labels

    def swapped(value: Any, channel: int) -> Any:
        if isinstance(value, list | tuple):
            return [swapped(part, channel) for part in value]
        return op.dense(value)[channel].to(carrier) if isinstance(value, Tensor) else value

    def move(channel: int) -> Tensor:
        arguments = {n: swapped(v, channel) for n, v in op.arguments.items() if n != "out"}
        arguments |= {"value": 0} if "value" in arguments else {}
        moved: Tensor = getattr(torch.ops.aten, op.name)(*arguments.values())
        return moved.to(labels)

    return _per_channel(move)


@rule("embedding")
def embedding(op: Operation) -> Shadow:
    table, indices = op.shadow(op["weight"]), op["indices"]
    if op.is_constant(indices) and table.shape[1] > 1:
        return table[:, indices.long()]
    op.note_extremes(op["weight"])
    return joined(op.shadow(indices)[..., None], over(table, 0)[:, 0])


@rule("gather")
def gather(op: Operation) -> Shadow:
    """A fixed index moves labels. One that varies may fetch anything along its axis."""
    source, index, dim = op["self"], op["index"], op["dim"]
    shadow = op.shadow(source)
    if not op.is_fixed(index):
        op.note_extremes(source)
        shadow = over(shadow, dim)
    moved = _per_channel(lambda channel: shadow[channel].expand(source.shape).gather(dim, index))
    return joined(moved, op.shadow(index))


def _as_indices(op: Operation) -> list[Tensor | None]:
    if op["indices"] is not None:
        return list(op["indices"])
    return [*[None] * (op["dim"] % max(op.first.ndim, 1)), op["index"].reshape(-1)]


@rule("index _unsafe_index index_select")
def index(op: Operation) -> Shadow:
    source, indices = op["self"], _as_indices(op)
    given = {axis: part for axis, part in enumerate(indices) if part is not None}
    shadow = op.shadow(source)
    varying = [axis for axis, part in given.items() if not op.is_constant(part)]
    if any(part.dtype in (torch.bool, torch.uint8) for part in given.values()):
        if varying:
            raise Abstain("a shape depends on the input or the weights")
        kept = source.shape
    else:  # Axes that no index touches stay as small as they are.
        kept = [
            n if axis in given else shadow.shape[axis + 1] for axis, n in enumerate(source.shape)
        ]
    if varying and not op.shadows.at_these_values:
        op.note_extremes(source)
        shadow = over(shadow, *varying)
    moved = _per_channel(lambda c: torch.ops.aten.index(shadow[c].expand(kept), indices))
    if not varying:
        return moved
    # Adjacent indices put their axes where the first stood, and others put them in front.
    adjacent = max(given) - min(given) + 1 == len(given)
    trailing = source.ndim - (max(given) + 1 if adjacent else len(given))
    choosing = joined(*(op.shadow(part) for part in given.values()))
    return joined(moved, choosing[(..., *[None] * trailing)])


@rule(
    "index_put _index_put_impl index_add index_copy index_fill scatter scatter_add scatter_reduce"
)
def scatter(op: Operation) -> Shadow:
    """Each written cell takes the maximum of all that is aimed at it."""
    target, along = op["self"], op.name.startswith("scatter")
    values = next(op[name] for name in ("values", "source", "src", "value") if op[name] is not None)
    indices = [op["index"]] if along else _as_indices(op)
    given = [part for part in indices if part is not None]
    written = op.shadow(values)
    if along and isinstance(values, Tensor):
        written = op.dense(values)[(slice(None), *map(slice, op["index"].shape))]
    adds = op["accumulate"] or op["reduce"] or op.name.endswith("_add")
    if not all(map(op.is_constant, given)):
        op.note_extremes(target, values)
        moving = joined(written, op.shadow(given[0])) if along else None
        if moving is not None and _same_but(op["index"].shape, target.shape, op["dim"]):
            return joined(op.shadow(target), over(moving, op["dim"]))
        return joined(op.shadow(target), overall(written), *(overall(op.shadow(i)) for i in given))
    if adds:
        op.note_extremes(target, values)
    cells = torch.arange(target.numel(), device=target.device).view(target.shape)
    aimed = cells.gather(op["dim"], op["index"]) if along else torch.ops.aten.index(cells, indices)
    written = written.reshape(2, *written.shape[max(written.ndim - aimed.ndim, 1) :])
    sources = aligned(written, aimed.ndim).to(target.device).expand(2, *aimed.shape).reshape(2, -1)
    shadow = op.dense(target).reshape(2, -1)
    aimed = aimed.reshape(1, -1).expand(2, -1)
    return shadow.scatter_reduce(1, aimed, sources, "amax", include_self=bool(adds)).view(
        2, *target.shape
    )


def _same_but(a: torch.Size, b: torch.Size, axis: int) -> bool:
    return all(
        m == n or place == axis % len(a) for place, (m, n) in enumerate(zip(a, b, strict=True))
    )
