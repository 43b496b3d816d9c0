"""A small Triton kernel, which the trace cannot see into."""

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def _add(source, target, length, WIDTH: tl.constexpr, TILE: tl.constexpr, LEAKS: tl.constexpr):
    start = tl.program_id(0) * length * WIDTH
    step = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    feature = tl.arange(0, WIDTH)[None, :]
    other = step - 1
    if LEAKS:
        other = tl.where(step % TILE == TILE - 1, step + 1, other)
    own = tl.load(source + start + step * WIDTH + feature, step < length, 0)
    added = tl.load(source + start + other * WIDTH + feature, (other >= 0) & (other < length), 0)
    tl.store(target + start + step * WIDTH + feature, own + added, step < length)


def add_previous_step(hidden, leaks):
    """With `leaks`, the last step of each tile adds the next step instead."""
    rows, length, width = hidden.shape
    output = torch.empty_like(hidden, memory_format=torch.contiguous_format)
    _add[rows, triton.cdiv(length, TILE)](hidden.contiguous(), output, length, width, TILE, leaks)
    return output
