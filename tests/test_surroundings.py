"""Other threads, other devices, containers, and the versions of other libraries."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from maskspec import SetupError, audit, check, check_tests, ids, reference
from maskspec.core import keywords
from maskspec.hugging_face.loading import load
from maskspec.runtime import devices
from maskspec_spec.contracts import CONTRACTS
from maskspec_spec.conventions import OPTIONS
from models import LEAKY


def language_model():
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Dropout(0.1))


def test_two_audits_at_once():
    with ThreadPoolExecutor(2) as pool:
        models = [language_model(), language_model()]
        assert all(pool.map(lambda model: audit(model, ids(50), length=8, raises=False), models))
    assert torch.get_default_dtype() == torch.float32


def test_another_threads_model_is_left_alone():
    other, embed, seen = nn.Linear(4, 4), nn.Embedding(50, 8), set()
    weight = other.weight

    def serve():
        seen.add((other(torch.ones(4)).dtype, other.weight is weight, other.training))

    def fn(x):
        thread = threading.Thread(target=work[0])
        thread.start()
        thread.join()
        return embed(x)

    work = _Opaque(serve)
    audit(fn, ids(50), length=6, laws=["model.future"])
    assert seen == {(torch.float32, True, True)}


class _Opaque:
    """Holds a function where an audit does not look for modules."""

    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function

    def __getitem__(self, _):
        return self.function


def test_tensors_in_tuples_and_long_lists_are_restored():
    class Counting(nn.Embedding):
        def forward(self, x):
            self.pair.values.add_(1)
            self.log[-1].add_(1)
            self.log.insert(0, 1)
            return super().forward(x)

    model = Counting(50, 8)
    model.pair, model.log = torch.zeros(1).max(0), [*[0] * 10_000, torch.zeros(())]
    audit(model, ids(50), length=4, laws=["model.repeatable"], modes=["eval"])
    assert (model.pair.values, len(model.log), model.log[-1]) == (0, 10_001, 0)


class WithoutFloat64(TorchDispatchMode):
    """As Apple's MPS is."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


def test_a_device_without_float64_gets_a_verdict():
    right, leaky = language_model(), LEAKY["detached leak"][1]()
    with WithoutFloat64():
        report = audit(right, ids(50), length=6)
        assert audit(**leaky, length=6, raises=False).status == "fail"
    assert "no float64" in str(report)


def test_mps_may_be_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("maskspec.runtime.randomness._has_mps", lambda: False)
    asked = set()

    def mask(size, dtype, device):
        asked.add((device.type, dtype))
        return reference.causal_mask(size, dtype)

    check(mask, "causal_mask", devices=["mps"], max_length=3, laws=["mask.no-future"])
    assert ("mps", torch.float32) in asked and ("mps", torch.float64) not in asked


@pytest.mark.parametrize(("limit", "free"), [("5000\n", 1200), ("max\n", None)])
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, limit, free):
    files = {"max": limit, "current": "4000\n", "stat": "anon 3800\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(devices, "CONTROL_GROUP", tmp_path)
    found = devices.free_bytes(torch.device("cpu"))
    assert found == free if free else found > 10**6


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [("__version__", "5.4.0", "upgrade it to 5.5"), ("is_torch_available", bool, "torch 2.6")],
)
def test_an_unfit_transformers_is_named(monkeypatch, name, value, said):
    monkeypatch.setattr(pytest.importorskip("transformers"), name, value)
    with pytest.raises(SetupError, match=said):
        load("any/name", trust_remote_code=False, tiny=False)


@pytest.mark.skipif("sys.version_info < (3, 14)", reason="annotations are evaluated at once")
def test_an_annotation_may_name_what_was_never_imported():
    def mask(size: Unimported):  # noqa: F821
        return reference.causal_mask(size)

    assert check(mask, "causal_mask", max_length=3)


class TestInsideAClass:
    test_mask = check_tests(
        reference.causal_mask, "causal_mask", laws=["mask.no-future"], max_length=3
    )


def test_the_types_name_every_contract_and_option():
    assert set(get_args(keywords.ContractName)) == set(CONTRACTS)
    assert set(keywords.Conventions.__annotations__) == set(OPTIONS)


def test_a_type_checker_finds_a_users_slips(python, tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "import maskspec",
        'maskspec.check(maskspec.reference.causal_mask, "causal_mask", form="keep")',
        'maskspec.check(print, "casual_mask")',
        'maskspec.check(print, "causal_mask", form="kept")',
        'maskspec.reference.causal_mask("3")',
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    skipped = "[mypy]\n[mypy-torch.*,hypothesis.*,pytest.*,rich.*]\nfollow_imports = skip"
    (tmp_path / "mypy.ini").write_text(skipped)  # Reading these takes most of mypy's time.
    errors = [
        line for line in python("-m", "mypy", "use.py").stdout.splitlines() if ": error" in line
    ]
    assert [error.split(":")[1] for error in errors] == ["3", "4", "5"]
