"""The error for a mistake in a call, and the checks that every layer shares."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

MAX_DENSE_CELLS = 2**32


class SetupError(ValueError):
    """A mistake in the call itself. The message names the mend."""


def unknown(kind: str, name: object, known: Collection[str]) -> SetupError:
    """The error for a name that is not among `known`."""
    close = get_close_matches(str(name), known, n=1)
    guess = f"did you mean {close[0]!r}? " if close else ""
    return SetupError(f"unknown {kind} {name!r}: {guess}choose from {', '.join(known)}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise SetupError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _is_whole(value: Any) -> bool:
    """A NumPy integer, a symbolic size or a tensor of one integer will do."""
    if hasattr(value, "dtype"):
        return "int" in str(value.dtype) and value.ndim == 0
    return hasattr(value, "__index__") and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int = 0) -> None:
    # Not `operator.index`: it would pin a symbolic size under torch.compile.
    if (type(value) is not int and not _is_whole(value)) or value < least:
        raise SetupError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_axes(name: str, shape: Sequence[int], axes: str) -> None:
    """`axes` spells the layout, as in "B, T"."""
    if len(shape) != axes.count(",") + 1:
        raise SetupError(f"{name} must have shape ({axes}), not {tuple(shape)}")


def check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise SetupError(f"{name} must have shape {tuple(wanted)}, not {tuple(shape)}")


def check_dense(rows: int, q_len: int, kv_len: int) -> None:
    if rows * q_len * kv_len > MAX_DENSE_CELLS:
        raise SetupError(
            f"size {rows} x {q_len} x {kv_len} is past the limit of 2**32 cells for a dense mask: "
            "use reference.block_mask"
        )
