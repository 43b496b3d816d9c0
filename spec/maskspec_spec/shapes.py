"""The shapes that each contract accepts. The oracle and the reference refuse the same inputs."""

from collections.abc import Sequence, Sized
from typing import Any

from maskspec_spec.errors import SetupError, check_axes, check_shape


def check_flags(name: str, flags: Any) -> None:
    if str(flags.dtype).removeprefix("torch.") != "bool":
        raise SetupError(f"{name} must be bool, not {flags.dtype}: convert it first")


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


def check_attention(q: Any, k: Any, v: Any, mask: Any, valid: Any, segment_ids: Any) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(name, tensor.shape, "B, H, L, D")
    rows, heads, q_len, head_size = q.shape
    kv_len = k.shape[2]
    check_shape("k", k.shape, (rows, heads, kv_len, head_size))
    check_shape("v", v.shape, (rows, heads, kv_len, v.shape[3]))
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


def check_loss(logits: Any, labels: Any) -> None:
    check_axes("logits", logits.shape, "B, T, V")
    check_shape("labels", labels.shape, logits.shape[:2])
    if "int" not in str(labels.dtype):
        raise SetupError(f"labels must be whole numbers, not {labels.dtype}")


def check_ids(**ids: object) -> None:
    for name, value in ids.items():
        if isinstance(value, (type(None), float, str)):
            raise SetupError(f"{name} must be a whole number, not {value!r}")


def row_lengths(batch: Sequence[Sequence[Sized]]) -> list[int]:
    """The length of each row of a ragged batch, whose streams must agree."""
    if not len(batch) or not len(batch[0]):
        raise SetupError("batch must hold at least one row of at least one stream")
    lengths = [list(map(len, row)) for row in batch]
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
