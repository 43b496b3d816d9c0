"""Three invariants of the reference, as plain Hypothesis tests that you can copy."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from maskspec import reference, strategies


@given(strategies.sizes(max_size=300), strategies.dtypes(), strategies.devices())
def test_the_mask_is_minus_infinity_above_the_diagonal(size, dtype, device):
    mask = reference.causal_mask(size, dtype, device)
    above = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)
    assert (mask[above] == -torch.inf).all()
    assert (mask[~above] == 0).all()


@given(strategies.padded_batches(min_length=2), strategies.devices(), st.data())
def test_no_input_holds_its_target_after_the_shift(batch, device, data):
    tokens, valid = (torch.tensor(part, device=device) for part in (batch.tokens, batch.valid))
    step = data.draw(st.integers(0, tokens.shape[1] - 2))
    changed = tokens.clone()
    changed[:, step + 1 :] += 1

    inputs, targets, scored = reference.shift(tokens, valid=valid)
    new_inputs, new_targets, _ = reference.shift(changed, valid=valid)
    assert torch.equal(inputs[:, : step + 1], new_inputs[:, : step + 1])
    assert torch.equal(targets[:, step] != new_targets[:, step], scored[:, step])


@given(strategies.padded_batches(), strategies.dtypes(), strategies.devices())
def test_masking_twice_equals_masking_once(batch, dtype, device):
    values = torch.tensor(batch.tokens, device=device).to(dtype)
    keep = torch.tensor(batch.valid, device=device)
    once = reference.apply_mask(values, keep)
    assert torch.equal(reference.apply_mask(once, keep), once)
