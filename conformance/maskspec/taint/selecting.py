"""Rules for operations that select or group elements by a mask or by offsets that are fixed."""

import torch
from torch import Tensor

from maskspec.taint.operation import Operation, rule
from maskspec.taint.shadows import Abstain, Shadow, compact, joined, over, overall


def _constant(op: Operation, name: str) -> Tensor:
    if not op.is_constant(op[name]):
        raise Abstain("a shape or a route depends on the input or the weights")
    given: Tensor = op[name]
    return given


@rule("masked_select")
def selected(op: Operation) -> Shadow:
    source, mask = torch.broadcast_tensors(op["self"], _constant(op, "mask"))
    return op.dense(source)[:, mask]


@rule("masked_scatter")
def scattered(op: Operation) -> Shadow:
    mask, target, source = _constant(op, "mask"), op.dense(op["self"]), op.dense(op["source"])
    return compact(torch.stack([target[n].masked_scatter(mask, source[n]) for n in (0, 1)]))


@rule("_pack_padded_sequence")
def packed(op: Operation) -> tuple[Shadow, Shadow]:
    lengths, source = _constant(op, "lengths"), op.dense(op["input"])
    channels = [op.func(source[n], lengths, op["batch_first"])[0] for n in (0, 1)]
    return compact(torch.stack(channels)), op.shadow(None)


@rule("_grouped_mm")
def grouped_product(op: Operation) -> Shadow:
    """Each row is multiplied by the weights of its group, as by one expert."""
    if (op["self"].ndim, op["mat2"].ndim) != (2, 3) or op["bias"] is not None:
        raise Abstain("it has no rule for these shapes")
    _constant(op, "offs")
    op.note_extremes(op["self"], op["mat2"])
    return joined(over(op.shadow(op["self"]), -1), overall(op.shadow(op["mat2"])))
