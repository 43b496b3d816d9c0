import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from maskspec import ids, oracle, strategies
from maskspec_spec.contracts import CONTRACTS


@given(strategies.packed_documents(collisions=False, pad_side="left", max_length=70))
def test_packed_documents_keep_their_bounds(batch):
    assert np.array_equal(batch.valid, batch.tokens != batch.pad_value)
    assert np.array_equal(batch.valid, np.sort(batch.valid))
    assert set(np.diff(batch.segment_ids, prepend=0).ravel()) <= {0, 1}
    assert batch.tokens.shape[1] <= 70


@given(strategies.ragged_batches(streams=3, vocabulary=9))
def test_ragged_rows_are_aligned(batch):
    assert all(np.array(row).shape[0] == 3 and np.max(row) < 9 for row in batch)


@given(strategies.layouts(), strategies.dtypes(), strategies.devices())
def test_a_layout_keeps_the_values(layout, dtype, device):
    tensor = torch.arange(6, dtype=dtype, device=device).view(2, 3)
    moved = strategies.laid_out(tensor, layout)
    assert torch.equal(moved, tensor)
    assert moved.is_contiguous() == (layout == "contiguous")


@pytest.mark.parametrize(
    ("strategy", "edge"),
    [
        (strategies.sizes(), lambda size: size == 258),
        (strategies.sizes(), lambda size: size == 2050),
        (strategies.padded_batches(), lambda b: not b.valid.any()),
        (strategies.padded_batches(), lambda b: b.valid.shape[1] > 256),
        (strategies.padded_batches(), lambda b: (b.tokens[b.valid] == b.pad_value).any()),
        (strategies.padded_batches(), lambda b: b.valid[0].any() > b.valid[0, [0, -1]].any()),
        (strategies.devices(meta=True), lambda device: device == "meta"),
    ],
)
def test_edges_are_drawn(strategy, edge):
    assert edge(find(strategy, edge, settings=settings(max_examples=2000, phases=[Phase.generate])))


@pytest.mark.parametrize("contract", CONTRACTS)
@settings(max_examples=10)
@given(data=st.data())
def test_cases_fit_the_oracle(contract, data):
    case = data.draw(strategies.cases(contract, max_length=9))
    arguments = {name: value for name, value in case.arguments.items() if name != "dtype"}
    assert getattr(oracle, contract)(**arguments) is not None
    assert max(CONTRACTS[contract].lengths(case)) <= 9


@given(strategies.model_batches({"x": ids(9, low=2)}, max_length=40, pad_side="left"))
def test_model_batches_keep_their_bounds(batch):
    assert 2 <= batch.values["x"].min() <= batch.values["x"].max() < 9
    assert np.array_equal(batch.valid, np.sort(batch.valid)) and batch.length <= 40
