"""Small models: right ones, and ones with a planted leak of each kind."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from maskspec import ids, reals, reference, times

VOCABULARY, WIDTH = 23, 16


def triangle(length, device=None):
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


class Mixer(nn.Module):
    """`mix(self, h)` between an embedding and a head, with a few spare layers to use."""

    def __init__(self, mix, **parts):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.mix = mix
        for name, part in parts.items():
            setattr(self, name, part)

    def attend(self, h, keep=True, fill=-math.inf):
        q, k, v = self.qkv(h).chunk(3, -1)
        scores = q @ k.mT / WIDTH**0.5
        keep = triangle(h.shape[1], h.device) if keep is True else keep
        return (scores if keep is None else scores.masked_fill(~keep, fill)).softmax(-1) @ v

    def forward(self, x, **extras):
        h = self.embed(x)
        return self.head(h + self.mix(self, h, **extras))


class Transformer(nn.Module):
    def __init__(self, layers=2, longest=4096, mask=True):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, 32), nn.Embedding(longest, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head, self.mask = nn.Linear(32, VOCABULARY), mask

    def forward(self, x):
        h = self.embed(x) + self.position(torch.arange(x.shape[1], device=x.device))
        mask = reference.causal_mask(x.shape[1], h.dtype, h.device) if self.mask else None
        return self.head(self.layers(h, mask))


def with_ballast(arguments):
    """The same audit, of a model with 21 million more parameters, which take no memory."""
    unused = nn.Parameter(torch.zeros(1, dtype=torch.int8).expand(21_000_000), requires_grad=False)
    return {**arguments, "model": nn.ParameterList([unused])}


def mixer(mix, **parts):
    return {"fn": Mixer(mix, **parts), "streams": ids(VOCABULARY)}


def padded(mix, **parts):
    model = Mixer(mix, **parts)
    return {"fn": lambda x, valid: model(x, valid=valid), "streams": ids(VOCABULARY)}


def packed(mix, **parts):
    model = Mixer(mix, **parts)
    return {"fn": lambda x, segment_ids: model(x, segments=segment_ids), "streams": ids(VOCABULARY)}


def convolve(m, h, left, right=0, mode="constant"):
    return m.conv(F.pad(h.mT, (left, right), mode)).mT


def conv(**options):
    return nn.Conv1d(WIDTH, WIDTH, 3, **options)


def one_pair(h, step, size=1.0):
    out = torch.zeros_like(h)
    if h.shape[1] > step + 1:
        out[:, step] = size * h[:, step + 1]
    return out


def keep_valid(h, valid):
    return (triangle(h.shape[1]) & valid[:, None]) | torch.eye(h.shape[1], dtype=torch.bool)


def keep_document(h, segments):
    return triangle(h.shape[1]) & (segments[:, None] == segments[:, :, None])


def fft_convolution(m, h):
    length = h.shape[1]
    kernel = m.qkv.bias[:WIDTH] * 0.9 ** torch.arange(length)[:, None]
    spectrum = torch.fft.rfft(h, 2 * length, 1) * torch.fft.rfft(kernel, 2 * length, 0)
    return torch.fft.irfft(spectrum, 2 * length, 1)[:, :length]


def stabilised_sum(m, h):
    _, k, v = m.qkv(h).chunk(3, -1)
    weights = (k - k.amax(1, keepdim=True)).exp()
    return (weights * v).cumsum(1) / weights.cumsum(1)


def experts(m, h, capacity=None):
    flat = h.reshape(-1, WIDTH)
    gate, choice = m.qkv(flat)[:, :3].softmax(-1).max(-1)
    out = torch.zeros_like(flat)
    for number, expert in enumerate(m.experts):
        chosen = (choice == number).nonzero()[:, 0]
        if capacity:
            chosen = chosen[gate[chosen].argsort(descending=True)[:capacity]]
        out[chosen] = expert(flat[chosen]) * gate[chosen, None]
    return out.view_as(h)


def three_experts():
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)) for _ in range(3))
    return nn.ModuleList(layers)


def expert_choice(m, h):
    gate = m.qkv(h)[..., 0]
    top = gate.topk(min(4, h.shape[1]), dim=1).indices
    return h * torch.zeros_like(gate).scatter(1, top, 1.0)[..., None]


def chunked_scan(m, h, chunk):
    starts = range(0, h.shape[1], chunk)
    parts = [
        h[:, s : s + chunk].cumsum(1) + h[:, : s + chunk * bool(s)].sum(1, True) for s in starts
    ]
    return torch.cat(parts, 1)


def remembering(m, h):
    out = h + getattr(m, "memory", 0)
    m.memory = h.detach().mean()
    return out


def tracing(shifted):
    embed, lstm, head = nn.Embedding(20, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 10)

    def predict(q, r):
        seen = slice(None, -1) if shifted else slice(1, None)
        logits = head(lstm(embed(q[:, seen] + 10 * r[:, seen]))[0])
        return logits.gather(-1, q[:, 1:, None])

    return {"fn": predict, "streams": {"q": ids(10), "r": ids(2, see="before")}}


def cached(corner):
    model = Mixer(lambda m, h: m.attend(h))

    def step(x, state):
        h = model.embed(x)
        q, k, v = model.qkv(h).chunk(3, -1)
        if state is not None:
            k, v = torch.cat([state[0], k], 1), torch.cat([state[1], v], 1)
        align = corner if x.shape[1] > 1 else "bottom_right"
        mixed = reference.attention(q[:, None], k[:, None], v[:, None], align=align)[:, 0]
        return model.head(h + mixed), (k, v)

    return {"fn": model, "streams": ids(VOCABULARY), "step": step}


def hint_only():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return {"fn": lambda x: layer(x, is_causal=True), "streams": reals(8)}


def side_channel():
    model = Mixer(lambda m, h: m.attend(h))
    streams = {"x": ids(VOCABULARY), "labels": ids(5, see="never")}
    return {"fn": lambda x, labels: model(x) + 1e-3 * (labels == 0)[..., None], "streams": streams}


def timed(leaky):
    gru = nn.GRU(1, 4, batch_first=True)

    def fn(t):
        gaps = t.diff(append=t[:, -1:]) if leaky else t.diff(prepend=t[:, :1])
        return gru(gaps.log1p()[..., None])

    return {"fn": fn, "streams": times()}


def scribbling():
    linear = nn.Linear(3, 3)
    return {"fn": lambda x: linear(x.mul_(2)), "streams": reals(3)}


def lowest_fill_by_id(m, h):
    """Pads are told by id, so a row of them attends to everything."""
    pads = (h == m.embed.weight[0]).all(-1)
    return m.attend(h, triangle(h.shape[1]) & ~pads[:, None], torch.finfo(h.dtype).min)


PROVED = {
    "transformer": lambda: {"fn": Transformer(), "streams": ids(VOCABULARY)},
    "attention": lambda: mixer(lambda m, h: m.attend(h)),
    "lowest fill": lambda: mixer(lambda m, h: m.attend(h, fill=torch.finfo(h.dtype).min)),
    "lstm": lambda: mixer(
        lambda m, h: m.rnn(h)[0], rnn=nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.0)
    ),
    "gru on times": lambda: timed(leaky=False),
    "dilated convolution": lambda: mixer(lambda m, h: convolve(m, h, 4), conv=conv(dilation=2)),
    "knowledge tracing": lambda: tracing(shifted=True),
    "cache": lambda: cached("bottom_right"),
    "padding": lambda: padded(lambda m, h, valid: m.attend(h, keep_valid(h, valid))),
    "packing": lambda: packed(lambda m, h, segments: m.attend(h, keep_document(h, segments))),
    "dropout in eval": lambda: mixer(lambda m, h: m.attend(h) + torch.randn_like(h)),
    "zero gate": lambda: mixer(
        lambda m, h: m.gate * m.attend(h), gate=nn.Parameter(torch.zeros(1))
    ),
    "bfloat16": lambda: {"fn": Mixer(lambda m, h: m.attend(h)).bfloat16(), "streams": ids(9)},
    "gathered experts": lambda: mixer(
        lambda m, h: (m.bank[m.qkv(h)[..., :3].argmax(-1)] @ h[..., None])[..., 0],
        bank=nn.Parameter(torch.randn(3, WIDTH, WIDTH)),
    ),
}

HELD = {
    "fft convolution": lambda: mixer(fft_convolution),
    "stabilised sum": lambda: mixer(stabilised_sum),
    "routed experts": lambda: mixer(experts, experts=three_experts()),
    "fill of -1e9": lambda: mixer(lambda m, h: m.attend(m.attend(h, fill=-1e9), fill=-1e9)),
}

LEAKY = {
    "no mask": ("model.future", lambda: {"fn": Transformer(mask=False), "streams": ids(9)}),
    "is_causal alone": ("model.future", hint_only),
    "mask lost in training": (
        "model.future",
        lambda: mixer(lambda m, h: m.attend(h, None if m.training else True)),
    ),
    "mask lost with gradients in eval": (
        "model.future",
        lambda: mixer(
            lambda m, h: m.attend(h, None if torch.is_grad_enabled() > m.training else True)
        ),
    ),
    "mask lost in float32": (
        "model.future",
        lambda: mixer(lambda m, h: m.attend(h, None if h.dtype == torch.float32 else True)),
    ),
    "mask lost without pads": (
        "model.future",
        lambda: padded(
            lambda m, h, valid: m.attend(h, None if valid.all() else keep_valid(h, valid))
        ),
    ),
    "no mask behind a zero gate": (
        "model.future",
        lambda: mixer(lambda m, h: m.gate * m.attend(h, None), gate=nn.Parameter(torch.zeros(1))),
    ),
    "weak fill": ("model.future", lambda: mixer(lambda m, h: m.attend(h, fill=-1e4))),
    "empty row sees all": ("model.future", lambda: mixer(lowest_fill_by_id)),
    "leak of 1e-6": ("model.future", lambda: mixer(lambda m, h: 1e-6 * h.mean(1, True))),
    "detached leak": ("model.future", lambda: mixer(lambda m, h: h.detach().roll(-1, 1))),
    "one pair": ("model.future", lambda: mixer(lambda m, h: one_pair(h, 5, 1e-6))),
    "one pair past 256": ("model.future", lambda: mixer(lambda m, h: one_pair(h, 271, 1e-6))),
    "one pair, untraceable": (
        "model.future",
        lambda: mixer(lambda m, h: one_pair(h, 271) * (h.sum().item() != 0)),
    ),
    "statistics over time": ("model.future", lambda: mixer(lambda m, h: F.instance_norm(h.mT).mT)),
    "centred convolution": (
        "model.future",
        lambda: mixer(lambda m, h: convolve(m, h, 1, 1), conv=conv()),
    ),
    "reflected convolution": (
        "model.future",
        lambda: mixer(lambda m, h: convolve(m, h, 2, 0, "reflect"), conv=conv()),
    ),
    "expert choice": ("model.future", lambda: mixer(expert_choice)),
    "expert capacity": (
        "model.future",
        lambda: mixer(lambda m, h: experts(m, h, capacity=40), experts=three_experts()),
    ),
    "chunked scan": ("model.future", lambda: mixer(lambda m, h: chunked_scan(m, h, 64))),
    "gap to the next event": ("model.future", lambda: timed(leaky=True)),
    "mask lost on a random branch": (
        "model.future",
        lambda: mixer(
            lambda m, h: m.attend(h, None if m.training and random.random() < 0.2 else True)
        ),
    ),
    "mask lost when long, in eval with gradients": (
        "model.future",
        lambda: mixer(
            lambda m, h: m.attend(
                h, None if h.shape[1] > 64 and torch.is_grad_enabled() > m.training else True
            )
        ),
    ),
    "one pair in training, untraceable": (
        "model.future",
        lambda: mixer(lambda m, h: one_pair(h, 40) * (h.sum().item() != 0 and m.training)),
    ),
    "no mask behind a clamped gate": (
        "model.future",
        lambda: mixer(
            lambda m, h: m.gate.clamp(0, 1) * m.attend(h, None), gate=nn.Parameter(torch.zeros(1))
        ),
    ),
    "shifted twice": (
        "model.newest",
        lambda: {"fn": lambda x: F.pad(x, (1, -1)).cumsum(1), "streams": reals()},
    ),
    "no shift": ("model.target", lambda: tracing(shifted=False)),
    "side channel": ("model.target", side_channel),
    "batch norm": (
        "model.rows",
        lambda: mixer(lambda m, h: m.norm(h.mT).mT, norm=nn.BatchNorm1d(WIDTH)),
    ),
    "batch taken for time": (
        "model.rows",
        lambda: mixer(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(16, 16)),
    ),
    "position by row": (
        "model.rows",
        lambda: mixer(lambda m, h: torch.arange(len(h))[:, None, None].sin()),
    ),
    "one row squeezed": (
        "model.rows",
        lambda: mixer(lambda m, h: h.softmax(-1 if len(h) > 1 else 1)),
    ),
    "table by length": (
        "model.length",
        lambda: mixer(lambda m, h: 1e-6 * torch.linspace(0, 1, h.shape[1])[:, None]),
    ),
    "state": ("model.repeatable", lambda: mixer(remembering)),
    "input overwritten": ("model.repeatable", scribbling),
    "pads overwritten": (
        "model.repeatable",
        lambda: {"fn": lambda x, valid: x.masked_fill_(~valid, 0), "streams": reals()},
    ),
    "pads through a convolution": (
        "model.padding",
        lambda: padded(lambda m, h, valid: convolve(m, h, 2), conv=conv()),
    ),
    "pad count through a bias": (
        "model.padding",
        lambda: padded(lambda m, h, valid: m.qkv(h * valid[..., None])[..., :WIDTH].cumsum(1)),
    ),
    "right padding assumed": (
        "model.padding",
        lambda: padded(lambda m, h, valid: torch.arange(h.shape[1])[:, None].sin()),
    ),
    "NaN from an empty row": (
        "model.padding",
        lambda: padded(
            lambda m, h, valid: m.attend(
                m.attend(h, triangle(h.shape[1]) & valid[:, None]), keep_valid(h, valid)
            )
        ),
    ),
    "documents attend": ("model.documents", lambda: packed(lambda m, h, segments: m.attend(h))),
    "documents through a convolution": (
        "model.documents",
        lambda: packed(
            lambda m, h, segments: m.attend(convolve(m, h, 2), keep_document(h, segments)),
            conv=conv(),
        ),
    ),
    "positions run on": (
        "model.documents",
        lambda: packed(lambda m, h, segments: torch.arange(h.shape[1])[:, None].sin()),
    ),
    "cache in the wrong corner": ("model.cache", lambda: cached("top_left")),
}
