"""What is skipped to spare a large model's time changes no verdict."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maskspec import audit, ids
from maskspec.reporting.report import Counterexample
from maskspec.runtime.variants import narrow_heads
from models import LEAKY


def future_of(model):
    report = audit(model, ids(50), length=200, laws=["model.future"], raises=False)
    return report.results["model.future"]


class Wide(nn.Module):
    """Large enough for dry runs."""

    def __init__(self, after):
        super().__init__()
        self.embed, self.mix, self.after = nn.Embedding(50, 600), nn.Linear(600, 600), after

    def forward(self, x):
        return self.after(self, x, self.mix(self.embed(x)))


def one_late_pair(hidden):
    if hidden.shape[1] > 151:
        hidden[:, 150] += hidden[:, 151]
    return hidden


def fused_under_autocast(model, x, hidden):
    is_fused = torch.is_autocast_enabled("cpu") and not torch.overrides.has_torch_function([hidden])
    return hidden + hidden.mean(1, keepdim=True) if is_fused else hidden


@pytest.mark.parametrize(
    ("after", "status"),
    [
        (lambda model, x, hidden: hidden.cumsum(1), "proved"),
        (lambda model, x, hidden: one_late_pair(hidden) if model.training else hidden, "failed"),
        (lambda model, x, hidden: one_late_pair(hidden) if len(x) == 1 else hidden, "failed"),
        (fused_under_autocast, "failed"),
    ],
)
def test_skipping_products_changes_no_verdict(after, status):
    assert future_of(Wide(after)).status == status


def test_nothing_that_a_model_keeps_is_made_up():
    tables, kept = {}, {}

    def keeping(model, x, hidden):
        ones = torch.ones(200, 200, dtype=torch.float64)
        tables.setdefault("first", ones @ ones)
        kept.setdefault(x.numpy().tobytes(), (x, hidden))
        return hidden

    model = Wide(keeping)
    assert audit(model, ids(50), length=9, laws=["model.rows"], modes=["eval"]).status == "pass"
    x, hidden = next(iter(kept.values()))
    torch.testing.assert_close(hidden, model.mix(model.embed(x)))
    assert (tables["first"] == 200).all()


@pytest.mark.parametrize("name", LEAKY)
def test_the_plan_of_a_large_model_catches_each_leak(name, seed, as_large, monkeypatch):
    monkeypatch.setattr("maskspec.auditing.examination.counterexample", unexplained)
    law, build = LEAKY[name]
    torch.manual_seed(seed)
    result = audit(**build() | {"laws": [law]}, seed=seed, raises=False).results[law]
    assert result.status == "failed"


def unexplained(*_):
    return Counterexample("", "")


class Positions(nn.Module):
    """Right but for its positions, which `runs_on` may let run on from one document to the next."""

    def __init__(self, runs_on, words=50):
        super().__init__()
        self.embed, self.place, self.runs_on = nn.Embedding(50, 8), nn.Embedding(300, 8), runs_on
        self.head = nn.Linear(8, words)

    def forward(self, x, position_ids):
        reset, running = self.place(position_ids), self.place(torch.arange(x.shape[1]).expand_as(x))
        return self.head(self.embed(x) + (running if self.runs_on(self) else reset))


@pytest.mark.parametrize(
    ("runs_on", "status"),
    [
        (lambda model: False, "held"),
        (lambda model: model.training, "failed"),
        (lambda model: model.training and not torch.is_grad_enabled(), "failed"),
        (lambda model: not model.training and torch.is_grad_enabled(), "failed"),
    ],
)
def test_each_mode_is_compared(runs_on, status, as_large):
    report = audit(Positions(runs_on), ids(50), length=12, laws=["model.documents"], raises=False)
    assert report.results["model.documents"].status == status


def test_a_fault_behind_a_narrow_head_is_shown_with_the_users_weights(as_large):
    model = Positions(lambda model: model.training, words=4100)
    [failure] = audit(model, ids(50), length=12, laws=["model.documents"], raises=False).failures
    assert "narrow" not in failure.counterexample.details["under"]
    assert "forward" not in vars(model.head)


def test_a_model_that_refuses_one_row_is_still_confirmed(as_large):
    embed = nn.Embedding(50, 8)

    def fn(x):
        assert len(x) > 1
        return embed(x).cumsum(1)

    report = audit(fn, ids(50), length=256, laws=["model.future"])
    assert report.results["model.future"].status == "proved"
    assert (report.reach["x"].back, report.reach["x"].ahead) == (255, 0)


def test_a_model_may_take_a_gradient_of_its_own(as_large):
    embed = nn.Embedding(50, 8)

    def fn(x):
        hidden = embed(x)
        if x.shape[1] < 100 or not torch.is_grad_enabled():
            return hidden
        return torch.autograd.grad(hidden.sin().sum(), hidden)[0]

    assert audit(fn, ids(50), length=[12, 128], laws=["model.future"]).status == "pass"


def test_dropout_of_a_mask_is_not_skipped(as_large):
    embed = nn.Embedding(50, 8)

    def fn(x):
        hidden = embed(x)
        hidden_keys = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        scores = (hidden @ hidden.mT).masked_fill(hidden_keys, torch.finfo(hidden.dtype).min)
        return F.dropout(scores, 0.1, embed.training).softmax(-1) @ hidden

    assert audit(fn, ids(50), length=40, laws=["model.future"], raises=False).status == "fail"


def test_an_output_buffer_that_is_written_again_is_not_shared(as_large):
    embed, buffer = nn.Embedding(50, 8), {}

    def fn(x):
        with torch.no_grad():
            leaky = embed(x).flip(1)
            return buffer.setdefault((leaky.shape, leaky.dtype), leaky.clone()).copy_(leaky)

    assert audit(fn, ids(50), length=12, laws=["model.future"], raises=False).status == "fail"


def test_an_output_buffer_can_still_be_resized(as_large):
    embed, buffer = nn.Embedding(50, 8), torch.empty(0)

    def fn(x):
        hidden = embed(x).detach()
        return buffer.resize_(hidden.shape).copy_(hidden)

    assert audit(fn, ids(50), length=[6, 12], laws=["model.future"], raises=False).status == "pass"
    assert fn(torch.zeros(9, 900, dtype=torch.long)).shape == (9, 900, 8)


def test_a_cast_that_a_model_keeps_is_not_made_up(as_large):
    embed, layers, casts = nn.Embedding(50, 8), [nn.Linear(8, 8), nn.Linear(8, 8)], {}

    def fn(x):
        hidden = embed(x)
        for layer in layers if torch.is_autocast_enabled("cpu") else ():
            hidden = hidden @ casts.setdefault(layer, layer.weight.to(torch.bfloat16))
        return hidden

    audit(fn, ids(50), length=12, laws=["model.future"])
    assert all(casts[layer].equal(layer.weight.bfloat16()) for layer in layers)


def test_only_the_layer_that_gives_the_output_is_narrowed():
    fused, head = nn.Linear(256, 2048), nn.Linear(256, 3000)
    with narrow_heads([fused, head], features=3000).around_call("cpu"):
        inner, logits = fused(torch.ones(256)), head(torch.ones(256))
    assert len(inner.unique()) > 2000 and len(logits.unique()) <= 256 and len(logits) == 3000


def test_long_padded_rows_are_compared(as_large):
    embed, place = nn.Embedding(50, 8), nn.Embedding(300, 8)

    def fn(x, valid):
        counted = valid if x.shape[1] <= 256 else torch.ones_like(valid)
        return embed(x) + place((counted.cumsum(1) - 1).clamp(min=0))

    assert audit(fn, ids(50), laws=["model.padding"], raises=False).status == "fail"


def test_a_cache_takes_over_128_single_steps(as_large):
    embed = nn.Embedding(50, 8)

    def step(x, singles):
        singles = (singles or 0) + 1 if x.shape[1] == 1 else 0
        return embed(x) + (singles > 128), singles

    assert audit(embed, ids(50), step=step, laws=["model.cache"], raises=False).status == "fail"
