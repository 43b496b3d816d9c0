"""Shift and mask for knowledge tracing, and what happens without the shift.

Responses here are coin flips, so an honest model cannot beat an AUC of 0.5.

python examples/knowledge_tracing.py
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import maskspec

QUESTIONS = 10
STREAMS = {"q": maskspec.ids(QUESTIONS), "r": maskspec.ids(2, see="before")}


def collate(batch, pad=-1):
    """Row by row, in float32: cut each stream, pad it, and zero the pairs that touch a pad."""
    parts = [
        pad_sequence([torch.FloatTensor(row[stream][cut]) for row in batch], True, pad)
        for cut in (slice(-1), slice(1, None))
        for stream in (0, 1)
    ]
    mask = (parts[0] != pad) & (parts[2] != pad)
    return *(part * mask for part in parts), mask


class Tracer(nn.Module):
    """Predicts r[t] for t >= 1. Unshifted, it is given the very event that it predicts."""

    def __init__(self, shifted):
        super().__init__()
        self.seen = slice(-1) if shifted else slice(1, None)
        self.embed = nn.Embedding(2 * QUESTIONS, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.head = nn.Linear(16, QUESTIONS)

    def forward(self, q, r):
        hidden, _ = self.lstm(self.embed((q + QUESTIONS * r)[:, self.seen]))
        return self.head(hidden).gather(-1, q[:, 1:, None])[..., 0]


shifted = Tracer(shifted=True), STREAMS
unshifted = Tracer(shifted=False), STREAMS


def held_out_auc(shifted):
    def coin_flips(rows):
        return torch.randint(QUESTIONS, (rows, 20)), torch.randint(2, (rows, 20))

    torch.manual_seed(0)
    model = Tracer(shifted)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        q, r = coin_flips(64)
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(q, r), r[:, 1:].float()).backward()
        optimiser.step()
    q, r = coin_flips(256)
    scores, correct = model(q, r), r[:, 1:] == 1
    return (scores[correct][:, None] > scores[~correct]).float().mean().item()


if __name__ == "__main__":
    print(f"AUC unshifted {held_out_auc(False):.3f}, shifted {held_out_auc(True):.3f}")
