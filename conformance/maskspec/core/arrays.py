"""The boundary: NumPy data into a subject's kind of array, and its results back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import numpy as np

from maskspec_spec.cases import Layout
from maskspec_spec.floats import Array
from maskspec_strategies.hardware import laid_out

Arrays = Literal["torch", "numpy", "jax", "list"]
ARRAYS = get_args(Arrays)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of torch, NumPy or JAX."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype(dtype).name if isinstance(dtype, type) else name


def native_dtype(name: str, arrays: Arrays) -> Any:
    if arrays == "torch":
        import torch

        return getattr(torch, name)
    if arrays == "jax":
        import jax.numpy as jnp

        return jnp.dtype(name)
    return np.dtype(name) if arrays == "numpy" else name


def native_device(name: str, arrays: Arrays) -> Any:
    if arrays == "torch":
        import torch

        return torch.device(name)
    if arrays == "jax":
        import jax

        return jax.devices()[0]
    return name


def native(
    values: Array,
    arrays: Arrays,
    dtype: str | None = None,
    device: str = "cpu",
    layout: Layout = "contiguous",
) -> Any:
    """A copy of `values` that a subject may keep or change."""
    if arrays == "torch":
        import torch

        kind = None if dtype is None else getattr(torch, dtype)
        if device.startswith("mps") and values.dtype == np.float64:
            values = values.astype(np.float32)
        tensor = torch.from_numpy(np.array(values, order="C"))
        return laid_out(tensor.to(device, kind, copy=True), layout)
    if arrays == "jax":
        import jax.numpy as jnp

        return jnp.asarray(values if dtype is None else values.astype(jnp.dtype(dtype)))
    return laid_out(values.copy(), layout) if arrays == "numpy" else values.tolist()


def to_numpy(value: Any) -> Array:
    """A copy of a result. Half precision is widened, as NumPy is slow at it or lacks it."""
    if is_tensor(value):
        half = value.is_floating_point() and value.element_size() < 4
        return np.asarray(value.detach().float().numpy(force=True) if half else _copy(value))
    array = np.array(value)
    if array.dtype.name in ("float16", "bfloat16"):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{_kind(value)} is not an array of real numbers")
    return array


def _copy(tensor: Any) -> Any:
    # Not .numpy() on the subject's own tensor, which would leave it unable to be resized.
    if tensor.is_complex():
        raise TypeError("a complex tensor is not an array of real numbers")
    return tensor.detach().to("cpu", copy=True).numpy(force=True)


def _kind(value: object) -> str:
    holding = " that holds None or text" if isinstance(value, list | tuple) else ""
    return "None" if value is None else f"a {type(value).__name__}{holding}"


def assign(target: Any, source: Any) -> None:
    """Write into an array in place, if its kind allows that."""
    if is_tensor(target):
        with sys.modules["torch"].inference_mode():
            target.detach().copy_(source)
    elif isinstance(target, list):
        target[:] = source
    elif isinstance(target, np.ndarray) and target.flags.writeable:
        target[...] = source


@contextmanager
def overwritten(value: Any) -> Iterator[None]:
    """Change every cell that can be changed, then put it back, so that a cache is not spoilt."""
    rows: list[Any]
    edits: list[Any]
    if isinstance(value, list):
        rows = [row for row in value if isinstance(row, list)] or [value]
        saved = [list(row) for row in rows]
        edits = [[int(cell == 0) for cell in row] for row in rows]
    elif is_tensor(value) or isinstance(value, np.ndarray):
        strides = value.stride() if is_tensor(value) else value.strides
        # torch refuses to write to an expanded axis, but its one slice can be written.
        rows = [value[(*(slice(None if step else 1) for step in strides), ...)]]
        saved = [rows[0].detach().clone() if is_tensor(value) else rows[0].copy()]
        edits = [rows[0] == 0]
    else:
        rows, saved, edits = [], [], []
    for row, edit in zip(rows, edits, strict=True):
        assign(row, edit)
    try:
        yield
    finally:
        for row, old in zip(rows, saved, strict=True):
            assign(row, old)
