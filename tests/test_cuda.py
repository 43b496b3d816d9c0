import pytest
import torch

from faulty import FAULTS
from maskspec import audit, check, ids, reference
from maskspec_spec.contracts import CONTRACTS
from models import VOCABULARY, Transformer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("contract", CONTRACTS)
def test_reference(contract):
    report = check(getattr(reference, contract), contract, arrays="torch", devices=["cuda"])
    assert report.status == "pass"


def test_an_ignored_device_fails():
    report = check(FAULTS["device ignored"].fn, "causal_mask", devices=["cuda"], raises=False)
    assert report.failures[0].law == "call.device"


@pytest.mark.parametrize(("mask", "status"), [(True, "proved"), (False, "failed")])
def test_audit(mask, status):
    model, state = Transformer(mask=mask).cuda(), torch.cuda.get_rng_state()
    assert audit(model, ids(VOCABULARY), raises=False).results["model.future"].status == status
    assert torch.equal(state, torch.cuda.get_rng_state())
