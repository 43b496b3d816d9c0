"""Two classic ways to build the square causal mask, and one slip.

maskspec check examples/causal_masks.py:double_loop --as causal_mask
"""

import torch


def triangle_and_transpose(size):
    visible = torch.ones(size, size).triu().T == 1
    return visible.float().masked_fill(~visible, -torch.inf).masked_fill(visible, 0.0)


def double_loop(size):
    mask = torch.zeros(size, size)
    for query in range(size):
        for key in range(query + 1, size):
            mask[query][key] = -torch.inf
    return mask


def off_by_one(size):
    return torch.full((size, size), -torch.inf).triu(2)
