"""Soundness: every dependence that an experiment finds is in the trace."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from maskspec.taint.memo import Memo
from maskspec.taint.shadows import FIRST_INPUT, Abstain
from maskspec.taint.tracer import Tracer

N = 4
MEMO = Memo(2**24)
"""Shared by all the programs, so that labels which are wrongly reused show too."""
with torch.random.fork_rng():
    torch.manual_seed(0)
    WEIGHT = torch.nn.Parameter(torch.randn(N, N))
    KERNEL = torch.nn.Parameter(torch.randn(N, N, 3))
    LSTM = torch.nn.LSTM(N, N // 2, batch_first=True, bidirectional=True)
    GRU = torch.nn.GRU(N, N, batch_first=True)
LOWER = torch.ones(N, N).tril()
ORDER = torch.tensor([2, 0, 0, 3])
LOWEST = torch.finfo(torch.float32).min


def written(index, how="copy_"):
    def write(a, b):
        getattr(a[index], how)(b[index].clone())
        return a

    return write


def assigned(a, b):
    a = a.clone()
    a[:, ORDER[[0, 3]]] = b[:, 2:]
    return a


def choice(b):
    return b.argmax(-1, keepdim=True)


def attend(a, b, **options):
    return F.scaled_dot_product_attention(a[:, None], b[:, None], b[:, None], **options)[:, 0]


def through_a_view(a, b):
    a = a.contiguous()
    a.view(-1)[3:9] += b.reshape(-1)[20:26].clone()
    return a


# Each takes two (2, N, N) tensors and gives one.
STEPS = {
    "add": lambda a, b: a + b,
    "distances": lambda a, b: torch.cdist(a, b),
    "multiply": lambda a, b: a * b.tanh(),
    "times zeros": lambda a, b: a * LOWER,
    "divide": lambda a, b: (a * LOWER) / (1 + b * b),
    "weights": lambda a, b: a @ WEIGHT,
    "masked weights": lambda a, b: (WEIGHT * LOWER) @ a,
    "right mask": lambda a, b: a @ LOWER,
    "product": lambda a, b: (a @ b.mT).tanh(),
    "sparse product": lambda a, b: (a.tril() @ b.triu()).tanh(),
    "baddbmm": lambda a, b: torch.baddbmm(LOWER.log(), a, b).softmax(-1),
    "transpose": lambda a, b: a.mT,
    "reshape": lambda a, b: a.reshape(N, 2, N).transpose(0, 1),
    "odd reshape": lambda a, b: a.reshape(-1)[1:31].view(10, 3)[:8, :2].reshape(1, N, N) + 0 * b,
    "expand": lambda a, b: a[:, 1:2].expand(-1, N, -1).clone(),
    "unfold": lambda a, b: F.pad(a, (0, 0, 1, 0)).unfold(1, 2, 1).sum(-1),
    "diagonal": lambda a, b: a.diagonal(0, 1, 2).diag_embed(),
    "flip": lambda a, b: a.flip(1),
    "roll": lambda a, b: a.roll(1, 1),
    "cat": lambda a, b: torch.cat([a[:, :1], b[:, :-1]], 1),
    "stack": lambda a, b: torch.stack([a[0], b[1]]),
    "reflect": lambda a, b: F.pad(a, (2, 0), "reflect")[..., :N],
    "copy": written((slice(None), 1)),
    "add in place": written((0, slice(None, None, 2)), "add_"),
    "multiply in place": written((..., slice(1, 3)), "mul_"),
    "through a view": through_a_view,
    "assign": assigned,
    "fill": lambda a, b: a.masked_fill_(LOWER == 0, 0.5),
    "out": lambda a, b: torch.add(a, b, out=torch.empty_like(a)),
    "where": lambda a, b: torch.where(LOWER > 0, a, b),
    "where varying": lambda a, b: torch.where(b > 0, a, 1.0),
    "and": lambda a, b: ((a > 0) & (LOWER > 0) | (b > 1)).float(),
    "cumsum": lambda a, b: a.cumsum(1),
    "cummax": lambda a, b: a.cummax(2)[0],
    "mean": lambda a, b: b + a.mean(-1, keepdim=True),
    "amax": lambda a, b: b + a.amax((0, 2))[:, None],
    "sort": lambda a, b: a.sort(-1)[0],
    "norm": lambda a, b: F.layer_norm(a, (N,)),
    "batch norm": lambda a, b: F.batch_norm(a, None, None, training=True),
    "group norm": lambda a, b: F.group_norm(a, 2),
    "softmax": lambda a, b: (a + LOWER.log()).softmax(-1) @ b,
    "strict softmax": lambda a, b: a.masked_fill(LOWER.T > 0, LOWEST).softmax(-1) @ b,
    "weak softmax": lambda a, b: a.masked_fill(LOWER == 0, -5).softmax(-1) @ b,
    "softmax by value": lambda a, b: a.masked_fill((b > 0) | (LOWER == 0), LOWEST).softmax(-1) @ b,
    "added by value": lambda a, b: (
        ((a > 0) * LOWEST).masked_fill(LOWER == 0, LOWEST).softmax(-1) @ b
    ),
    "logarithm of a mask": lambda a, b: (
        (a > 0).float().log().masked_fill(LOWER == 0, LOWEST).softmax(-1) @ b
    ),
    "attention by value": lambda a, b: attend(a, b, attn_mask=(b > 0)[:, None]),
    "gate by value": lambda a, b: a * b.relu(),
    "two gates": lambda a, b: a.relu() * b.relu(),
    "gated product": lambda a, b: a.relu() @ b.relu(),
    "or by value": lambda a, b: ((a > 0) | (b > 0)).float(),
    "added infinity": lambda a, b: (a + torch.where(b > 1, -torch.inf, 0)).softmax(-1).nan_to_num(),
    "causal attention": lambda a, b: attend(a, b, is_causal=True),
    "masked attention": lambda a, b: attend(a, b, attn_mask=LOWER.T > 0),
    "empty attention": lambda a, b: attend(a, b, attn_mask=LOWER.T * LOWEST),
    "index": lambda a, b: a[:, ORDER],
    "index_select": lambda a, b: a.index_select(2, ORDER),
    "varying index": lambda a, b: a[0][choice(b)[..., 0]],
    "two indices": lambda a, b: a[torch.arange(2)[:, None], choice(b)[..., 0]],
    "gather": lambda a, b: a.gather(1, choice(b).expand(-1, -1, N)),
    "fixed gather": lambda a, b: a.gather(1, ORDER[:, None].expand(2, N, N)),
    "embedding": lambda a, b: F.embedding(choice(b)[..., 0], a[1].contiguous()),
    "scatter": lambda a, b: a.scatter(2, choice(b), b),
    "scatter over time": lambda a, b: a.scatter_add(1, choice(b), b),
    "index_add": lambda a, b: a.index_add(1, ORDER, b),
    "convolution": lambda a, b: F.conv1d(F.pad(a.mT, (2, 0)), KERNEL).mT,
    "dilated": lambda a, b: F.conv1d(a.mT, KERNEL, padding=2, dilation=2).mT,
    "masked kernel": lambda a, b: F.conv1d(a.mT, KERNEL * LOWER[1, :3], padding=1).mT,
    "pool": lambda a, b: F.avg_pool1d(a.mT, 3, 1, 1).mT + F.max_pool1d(b, 2).repeat(1, 1, 2),
    "lstm": lambda a, b: LSTM(a)[0],
    "lstm state": lambda a, b: b + LSTM(a)[1][1].transpose(0, 1).reshape(2, 1, N),
    "gru": lambda a, b: GRU(a)[0],
    "gru from a state": lambda a, b: GRU(a, b[None, :, 0].contiguous())[0],
    "gru state": lambda a, b: b + GRU(a)[1].transpose(0, 1),
    "complex": lambda a, b: torch.view_as_real(
        torch.view_as_complex(a.contiguous().view(2, N, 2, 2)) * 1j
    ).flatten(2),
    "fft": lambda a, b: torch.fft.irfft(torch.fft.rfft(a), N),
    "solve": lambda a, b: torch.linalg.solve_triangular(
        a.tanh(), b, upper=False, unitriangular=True
    ),
    "solve right": lambda a, b: torch.linalg.solve_triangular(
        a.tanh(), b, upper=True, left=False, unitriangular=True
    ),
}
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=1,
    max_size=5,
)


def execute(program, x):
    values = [x]
    with torch.no_grad():
        for name, a, b in program:
            values.append(STEPS[name](values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return torch.stack(values)


def assert_sound(program, per_step, at_these_values=False):
    """Label each step, or each element, then change each in turn."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, N, N, generator=generator)
    labels = FIRST_INPUT + np.arange(2 * N if per_step else x.numel()).reshape(
        x.shape[: 3 - per_step]
    )
    tracer, given = Tracer(labels.max(), MEMO, at_these_values=at_these_values), x.clone()
    tracer.label(given, labels, labels)
    output = tracer.run(lambda: execute(program, given), [*LSTM.modules(), *GRU.modules()])
    earliest, latest = tracer.interval(output, axes=4)
    # Another input too: a proof must hold for all values, not only for those that were traced.
    for base in [x] if at_these_values else (x, -x.abs(), x.abs()):
        before = execute(program, base.clone())
        for cell in np.ndindex(labels.shape):
            changed = base.clone()
            changed[cell] = 2 * torch.randn(changed[cell].shape, generator=generator)
            if at_these_values:  # Whatever an output's label leaves out may all change at once.
                later = torch.from_numpy(labels > labels[cell])
                changed[later] = 2 * torch.randn(changed[later].shape, generator=generator)
            after = execute(program, changed)
            moved = ((after != before) & after.isfinite() & before.isfinite()).numpy()
            reads = labels[cell] <= latest
            assert (reads if at_these_values else reads & (earliest <= labels[cell]))[moved].all()


@pytest.mark.parametrize("name", STEPS)
def test_each_rule_is_sound(name):
    for per_step in (False, True):
        assert_sound([("flip", 0, 0), (name, 1, 0)], per_step)
    assert_sound([("flip", 0, 0), (name, 1, 0)], per_step=False, at_these_values=True)


COARSE = {
    # A query with one key ignores its score.
    **dict.fromkeys(["softmax", "strict softmax"], 8),
    **dict.fromkeys(["causal attention", "masked attention", "empty attention"], 8),
    # A unit diagonal, and the other triangle, are never read.
    "solve": 24,
    "solve right": 18,
    # Its index is narrower than its target, for which the rule answers "everything".
    "scatter over time": 32,
}
"""For the rules that only bound what an output reads: how many of the 32 outputs get too much."""


def traced_and_measured_ranges(name):
    """For each output, the first and last step that it reads: as traced, and as measured."""
    generator, program = torch.Generator().manual_seed(0), [("flip", 0, 0), (name, 1, 0)]
    labels = FIRST_INPUT + np.arange(2 * N).reshape(2, N)
    tracer, given = Tracer(labels.max(), MEMO), torch.randn(2, N, N, generator=generator)
    tracer.label(given, labels, labels)
    output = tracer.run(lambda: execute(program, given), [*LSTM.modules(), *GRU.modules()])
    earliest, latest = (each[-1] for each in tracer.interval(output, axes=4))
    moved = np.zeros((labels.size, *latest.shape), bool)
    for _ in range(20):
        base = 2 * torch.randn(2, N, N, generator=generator)
        before = execute(program, base.clone())[-1]
        for number, cell in enumerate(np.ndindex(labels.shape)):
            changed = base.clone()
            changed[cell] = 2 * torch.randn(N, generator=generator)
            after = execute(program, changed)[-1]
            moved[number] |= ((after != before) & ~(after.isnan() & before.isnan())).numpy()
    seen = labels.reshape(-1, 1, 1, 1)
    is_read = moved.any(0)
    measured = np.where(moved, seen, 99).min(0)[is_read], np.where(moved, seen, 0).max(0)[is_read]
    return (earliest[is_read], latest[is_read]), measured


@pytest.mark.parametrize("name", STEPS)
def test_each_rule_is_precise(name):
    traced, measured = traced_and_measured_ranges(name)
    assert np.not_equal(traced, measured).any(axis=0).sum() == COARSE.get(name, 0)


@settings(max_examples=250)
@given(programs, st.booleans(), st.booleans())
def test_random_programs_are_sound(program, per_step, at_these_values):
    try:
        assert_sound(program, per_step, at_these_values)
    except Abstain as reason:
        assert "unknown" not in str(reason)
