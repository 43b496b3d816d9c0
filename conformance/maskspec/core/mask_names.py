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


_MASK = re.compile(r"(mask|masks|valid|lengths|_lens|seqlens|is_pad|is_padding)$")
_PADS = re.compile(
    r"(^|_)(mask|valid|(non|not)?pad(s|ded|dings?)?|(i|o|x|y|seq)?len(gth)?s?"
    r"|(attn|attention)_?bias)(_|$)"
)
_SETTING = re.compile(
    r"(^|_)(max|min|ids?|idx|index|value|side|token|multiple|prob|ratio|mode|type|fn|size)(_|$)"
)
"""Such a word makes a setting of `pad_value`, `max_length` or `mask_token_id`."""


def mask_like(
    fn: Callable[..., object], names: Iterable[str], *, may_be_padded: bool = True
) -> list[str]:
    """Those of its parameters that look as if they said which steps are real, or are hidden.

    One such as `use_mask=True` is a switch, and no mask. Unless the subject `may_be_padded`,
    a length is only the size of what it builds.
    """

    def is_named_so(name: str) -> bool:
        tells_of_pads = may_be_padded and _PADS.search(name) and not _SETTING.search(name)
        return bool(_MASK.search(name) or tells_of_pads)

    signature = targets.signature_of(fn)
    return [
        name
        for name in names
        if signature
        and is_named_so(name.lower())
        and not isinstance(signature.parameters[name].default, int | float | str)
    ]
