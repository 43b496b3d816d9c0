"""The reference under every convention, judged by the laws alone. Mutation testing runs this."""

from functools import partial

import pytest
import torch

from maskspec import check, reference

SIGHT = [
    {"diagonal": -1},
    {"causal": False},
    {"align": "top_left"},
    {"align": "square"},
    {"window_counts_self": False},
]
FORMS = [{"form": "keep"}, {"form": "block"}, {"fill": "min"}, {"fill": -1e9}]
LABELS = [{"shifted": True}, {"ignore_index": -1}]
DECLARED = {
    "causal_mask": [*FORMS, {"diagonal": -1}],
    "combine_masks": FORMS[:2],
    "attention_mask": [*FORMS, *SIGHT],
    "attention": [*FORMS, *SIGHT, {"causal": True}],
    "labels": LABELS,
    "loss": LABELS,
    "shift_right": LABELS[1:],
}
CASES = [(name, each) for name, conventions in DECLARED.items() for each in conventions]


@pytest.mark.parametrize(("contract", "convention"), CASES, ids=str)
def test_reference_follows_a_convention(contract, convention):
    fn = partial(getattr(reference, contract), **convention)
    assert check(fn, contract, max_length=40, examples=30, **convention).status == "pass"


OTHER_INPUTS = [
    ("shift", lambda tokens: reference.shift(tokens), {}),
    ("shift", lambda t, pad_value: reference.shift(t, pad_value), {"pad_value": torch.nan}),
    ("collate", lambda batch: reference.collate(batch), {"arrays": "torch", "streams": 3}),
    ("collate", lambda batch: reference.collate(batch), {"arrays": "list", "min_length": 0}),
]


@pytest.mark.parametrize(("contract", "fn", "options"), OTHER_INPUTS)
def test_reference_takes_other_inputs(contract, fn, options):
    assert check(fn, contract, max_length=40, examples=30, **options).status == "pass"


def converted(source, target):
    def mask(q_len, kv_len, valid):
        made = reference.attention_mask(q_len, kv_len, valid=valid, form=source)
        return reference.convert_mask(made, source, target)

    return mask


@pytest.mark.parametrize("source", ["additive", "keep", "block"])
@pytest.mark.parametrize("target", ["additive", "keep", "block"])
def test_conversion(source, target):
    options = {"form": target, "max_length": 9, "examples": 0}
    assert check(converted(source, target), "attention_mask", **options).status == "pass"


def as_kernels_read_it(
    q_len, kv_len, window=None, chunk=None, prefix_len=None, valid=None, segment_ids=None, **sight
):
    """Full blocks are taken unread, listed blocks ask the predicate, and all others are skipped."""
    inputs = window, chunk, prefix_len, valid, segment_ids
    blocks = reference.block_mask(q_len, kv_len, *inputs, block_size=2, **sight)
    row, query, key = torch.meshgrid(
        *map(torch.arange, (len(blocks.kv_indices), q_len, kv_len)), indexing="ij"
    )

    def listed(counts, columns):
        live = torch.arange(columns.shape[-1]) < counts[..., None]
        return live.new_zeros(live.shape).scatter(-1, columns.long(), live)[
            row, 0, query // 2, key // 2
        ]

    partial_blocks = listed(blocks.kv_num_blocks, blocks.kv_indices)
    full = listed(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    blocks.mask_mod(0, 0, (q_len - 1) | 1, (kv_len - 1) | 1)  # Kernels read to a block's end.
    assert not (partial_blocks & full).any()
    return full | (partial_blocks & blocks.mask_mod(row, 0, query, key))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="no FlexAttention")
@pytest.mark.parametrize("convention", [{}, *SIGHT], ids=str)
def test_block_mask(convention):
    fn = partial(as_kernels_read_it, **convention)
    options = {"form": "keep", "max_length": 20, "examples": 30, **convention}
    assert check(fn, "attention_mask", **options).status == "pass"
