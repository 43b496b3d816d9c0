"""Parameters that take a mask under another name than ours."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from maskspec.core import targets
from maskspec_spec.floats import Array, Bools

PADDING_MASKS: dict[str, Callable[[Bools], Array]] = {
    "attention_mask": lambda valid: valid.astype(np.int64),  # As in transformers.
    "key_padding_mask": np.logical_not,  # As in torch.nn.
    "src_key_padding_mask": np.logical_not,
}
"""The names whose meaning is standard, each with how to make it from a (B, T) `valid`."""


def mask_like(fn: Callable[..., object], names: Iterable[str]) -> list[str]:
    """Those of its parameters that look as if they said which steps are real, or are hidden.

    One such as `use_mask=True` is a switch, and no mask.
    """
    signature = targets.signature_of(fn)
    pattern = r"(mask|masks|valid|lengths|_lens|seqlens|is_pad|is_padding)$"
    return [
        name
        for name in names
        if signature
        and re.search(pattern, name.lower())
        and not isinstance(signature.parameters[name].default, int | float | str)
    ]
