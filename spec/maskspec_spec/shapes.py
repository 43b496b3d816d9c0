"""The shapes that each contract accepts. The oracle and the reference refuse the same inputs."""

from collections.abc import Sequence, Sized
from itertools import pairwise
from typing import Any

from maskspec_spec.conventions import HEAD_AXES
from maskspec_spec.errors import SetupError, check_axes, check_choice, check_shape


def check_flags(name: str, flags: Any) -> None:
    if str(flags.dtype).removeprefix("torch.") != "bool":
        raise SetupError(f"{name} must be bool, not {flags.dtype}: convert it first")


def check_whole(name: str, numbers: Any) -> None:
    if "int" not in str(numbers.dtype):
        raise SetupError(f"{name} must be whole numbers, not {numbers.dtype}")


def check_floating(name: str, numbers: Any) -> None:
    if "float" not in str(numbers.dtype):
        raise SetupError(f"{name} must have a floating dtype, not {numbers.dtype}")


def check_loss_mask(shape: Sequence[int], loss_mask: Any) -> None:
    if loss_mask is not None:
        check_shape("loss_mask", loss_mask.shape, shape)
        check_flags("loss_mask", loss_mask)


def check_prompt_len(rows: int, prompt_len: Any) -> None:
    if prompt_len is not None:
        check_shape("prompt_len", prompt_len.shape, (rows,))
        check_whole("prompt_len", prompt_len)


def check_offsets(offsets: Sequence[int], total: int) -> None:
    rises = all(start < stop for start, stop in pairwise(offsets))
    if not (offsets and rises and offsets[0] == 0 and offsets[-1] == total):
        shown = ", ".join(map(str, offsets[:20])) + (", ..." if len(offsets) > 20 else "")
        raise SetupError(f"cu_seqlens must rise from 0 to {total}, the length of q, not [{shown}]")


def check_layout(shape: Sequence[int], valid: Any, segment_ids: Any) -> None:
    """`valid` and `segment_ids`, where given, describe a batch of this shape."""
    if valid is not None:
        check_shape("valid", valid.shape, shape)
        check_flags("valid", valid)
    if segment_ids is not None:
        check_shape("segment_ids", segment_ids.shape, shape)


def batch_rows(kv_len: int, valid: Any, segment_ids: Any) -> int | None:
    """How many rows `valid` and `segment_ids` describe; None without either."""
    name, given = ("valid", valid) if valid is not None else ("segment_ids", segment_ids)
    if given is None:
        return None
    check_axes(name, given.shape, "B, kv_len")
    rows: int = given.shape[0]
    check_layout((rows, kv_len), valid, segment_ids)
    return rows


def check_mask_dtype(name: str, dtype: object, form: str) -> None:
    """A floating mask is additive. Read as 1 and 0, its 0 and -inf would be inverted."""
    if ("float" in str(dtype)) != (form == "additive"):
        mend = "declare form='keep' or 'block'" if form == "additive" else "convert it to bool"
        raise SetupError(f"{name} has dtype {dtype}, which does not fit form={form!r}: {mend}")


def check_key_heads(heads: int, key_heads: int) -> None:
    if key_heads != heads and (not key_heads or heads % key_heads):
        raise SetupError(f"k has {key_heads} key heads, which must divide the {heads} heads of q")


def check_varlen(q: Any, k: Any, v: Any, cu_seqlens: Any) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(name, tensor.shape, "N, H, D")
    check_key_heads(q.shape[1], k.shape[1])
    check_shape("k", k.shape, (q.shape[0], k.shape[1], q.shape[2]))
    check_shape("v", v.shape, (*k.shape[:2], v.shape[2]))
    check_axes("cu_seqlens", cu_seqlens.shape, "documents + 1")
    check_whole("cu_seqlens", cu_seqlens)


def check_attention(
    q: Any, k: Any, v: Any, mask: Any, valid: Any, segment_ids: Any, axes: str
) -> None:
    check_choice("axes", axes, HEAD_AXES)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(name, tensor.shape, ", ".join(axes))
    head_axis, step_axis = (1, 2) if axes == "BHLD" else (2, 1)
    rows, heads = q.shape[0], q.shape[head_axis]
    q_len, kv_len = q.shape[step_axis], k.shape[step_axis]
    check_key_heads(heads, k.shape[head_axis])
    check_shape("k", k.shape, (rows, *k.shape[1:3], q.shape[3]))
    check_shape("v", v.shape, (*k.shape[:3], v.shape[3]))
    check_layout((rows, kv_len), valid, segment_ids)
    if mask is not None:
        # A mask of three axes is (B, Lq, Lk), as attention_mask gives it: never one per head.
        full = {2: (q_len, kv_len), 3: (rows, q_len, kv_len)}.get(
            mask.ndim, (rows, heads, q_len, kv_len)
        )
        if mask.ndim != len(full) or any(
            have != 1 and have != want for have, want in zip(mask.shape, full, strict=True)
        ):
            raise SetupError(f"mask of shape {tuple(mask.shape)} does not broadcast to {full}")


def check_loss(logits: Any, name: str, ids: Any, loss_mask: Any) -> None:
    """`ids`, which go by `name`, are the labels or tokens that line up with the logits."""
    check_axes("logits", logits.shape, "B, T, V")
    check_floating("logits", logits)
    check_shape(name, ids.shape, logits.shape[:2])
    check_whole(name, ids)
    check_loss_mask(ids.shape, loss_mask)


def check_classes(name: str, ids: Any, classes: int) -> None:
    """`ids` are those that are scored."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < classes:
        raise SetupError(
            f"scored {name} must be from 0 to {classes - 1}, the classes of logits, "
            f"but run from {int(ids.min())} to {int(ids.max())}"
        )


def check_ids(**ids: object) -> None:
    for name, value in ids.items():
        if not hasattr(value, "__index__"):
            raise SetupError(f"{name} must be a whole number, not {value!r}")


def check_pad_value(pad_value: Any) -> None:
    is_number = isinstance(pad_value, (int, float)) or getattr(pad_value, "ndim", None) == 0
    if not (pad_value is None or is_number):
        raise SetupError(f"pad_value must be one number or None, not a {type(pad_value).__name__}")


def check_label_convention(shifted: object, ignore_index: object) -> None:
    check_choice("shifted", shifted, (True, False))
    check_ids(ignore_index=ignore_index)


def row_lengths(batch: Sequence[Sequence[Sized]]) -> list[int]:
    """The length of each row of a ragged batch, whose streams must agree."""
    try:
        lengths = [list(map(len, row)) for row in batch]
    except TypeError as error:
        raise SetupError(
            f"batch must be a list of rows, each a tuple of streams: {error}"
        ) from None
    if not lengths or not lengths[0]:
        raise SetupError("batch must hold at least one row of at least one stream")
    for number, row in enumerate(lengths):
        if len(row) != len(lengths[0]):
            raise SetupError(
                f"batch row {number} has {len(row)} streams, but row 0 has {len(lengths[0])}"
            )
        if row.count(row[0]) != len(row):
            raise SetupError(f"batch row {number} has streams of unequal length: {row}")
    return [row[0] for row in lengths]


def check_broadcast(a: Sequence[int], b: Sequence[int]) -> None:
    """Two masks combine if they broadcast and no batch axis would meet a head axis."""
    clash = any(m != n and m != 1 and n != 1 for m, n in zip(a[::-1], b[::-1], strict=False))
    if clash or (len(a), len(b)) in ((3, 4), (4, 3)):
        raise SetupError(f"a and b have mismatched shapes {tuple(a)} and {tuple(b)}")
