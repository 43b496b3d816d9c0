"""Each leak is caught, with its module and line. The true lines are model-labelled."""

import linecache

import pytest
import torch
from torch import nn

from maskspec import audit, ids
from models import LEAKY, with_ballast

TRUE_LINES = {
    "self.layers(": ["no mask"],
    "layer(x, is_causal": ["is_causal alone"],
    "h.mean(1, True)": ["leak of 1e-6"],
    ".roll(-1, 1)": ["detached leak"],
    "out[:, step] =": [
        "one pair",
        "one pair past 256",
        "one pair, untraceable",
        "one pair in training, untraceable",
    ],
    "instance_norm": ["statistics over time"],
    "m.conv(": [
        "centred convolution",
        "reflected convolution",
        "pads through a convolution",
        "documents through a convolution",
    ],
    ".topk(": ["expert choice"],
    ".argsort(": ["expert capacity"],
    "chunk * bool(s)": ["chunked scan"],
    "t.diff(": ["gap to the next event"],
    "r[:, seen]": ["no shift"],
    "(labels == 0)": ["side channel"],
    "m.norm(": ["batch norm"],
    "m.rnn(h)": ["batch taken for time"],
    "torch.arange(": ["position by row", "right padding assumed", "positions run on"],
    "h.softmax(": ["one row squeezed"],
    "linspace": ["table by length"],
    '"memory"': ["state"],
    "mul_(2)": ["input overwritten"],
    "masked_fill_": ["pads overwritten"],
    ".cumsum(1)": ["pad count through a bias"],
    "reference.attention(": ["cache in the wrong corner"],
}
IN_ATTENTION = "scores.masked_fill"
MISSED = {"expert choice", "expert capacity"}
"""For these it may name the next line, where the routing is applied."""


def source_of(details):
    path, line = details["line"].rsplit(":", 1)
    return linecache.getline(path, int(line))


@pytest.mark.parametrize("name", LEAKY)
def test_leak_is_caught_and_located(name, seed):
    """With 21 million more parameters. A small model gets the same calls: see test_plan.py."""
    law, build = LEAKY[name]
    torch.manual_seed(seed)
    result = audit(**with_ballast(build()), laws=[law], seed=seed, raises=False).results[law]
    assert result.status == "failed"
    if seed or name == "shifted twice":  # That one reads too little, so nothing crosses.
        return
    details = result.counterexample.details
    text = next((text for text, names in TRUE_LINES.items() if name in names), IN_ATTENTION)
    assert text in source_of(details) or name in MISSED
    assert "crosses" in details or name == "pads overwritten"  # That one has no module.


@pytest.mark.parametrize("start", [0, 1])
def test_a_missing_mask_is_not_blamed_on_rotary_positions(start):
    embed = nn.Embedding(9, 8)

    def fn(x):
        h, angle = embed(x), torch.arange(start, start + x.shape[1])[:, None]
        q = h * angle.cos() + h.flip(-1) * angle.sin()
        return nn.functional.scaled_dot_product_attention(q, q, h)

    details = audit(fn, ids(9), length=12, raises=False).failures[0].counterexample.details
    assert "scaled_dot_product_attention" in source_of(details)
