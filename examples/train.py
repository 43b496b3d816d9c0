"""A small language model's training loop. With --unshifted, it is scored against its own input."""

import sys

import torch
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.head = nn.Linear(32, 128)

    def forward(self, x):
        return self.head(self.lstm(self.embed(x))[0])


def loss_on(text):
    tokens = torch.tensor(list(text))
    windows = tokens.unfold(0, 13, 1)[torch.randint(len(text) - 12, (4,))]
    x, y = windows[:, :-1], windows[:, 1:]
    if "--unshifted" in sys.argv:
        y = x
    return nn.functional.cross_entropy(model(x).mT, y)


torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    if step % 100 == 0:
        with torch.no_grad():
            print(f"held out: {loss_on(b'pack my box with five dozen liquor jugs'):.2f}")
    optimizer.zero_grad()
    loss_on(b"the quick brown fox jumps over a lazy dog, and naps in the shade").backward()
    optimizer.step()
