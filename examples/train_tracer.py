"""Training a knowledge tracer on coin flips. Without --shift, it is given the answer to predict."""

import sys

import torch
from torch import nn

QUESTIONS = 10


class Tracer(nn.Module):
    """After each question `q` and response `r`, the chance of getting each question right."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2 * QUESTIONS, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.head = nn.Linear(16, QUESTIONS)

    def forward(self, q, r):
        return self.head(self.lstm(self.embed(q + QUESTIONS * r))[0]).sigmoid()


def loss_on_new_students():
    q, r = torch.randint(QUESTIONS, (32, 20)), torch.randint(2, (32, 20))
    if "--shift" in sys.argv:
        chances, asked, answers = model(q[:, :-1], r[:, :-1]), q[:, 1:], r[:, 1:]
    else:
        chances, asked, answers = model(q, r), q, r
    predicted = chances.gather(-1, asked[..., None])[..., 0]
    return nn.functional.binary_cross_entropy(predicted, answers.float())


torch.manual_seed(0)
model = Tracer()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for step in range(201):
    if step % 100 == 0:
        with torch.no_grad():
            print(f"loss {loss_on_new_students():.2f}")
    optimizer.zero_grad()
    loss_on_new_students().backward()
    optimizer.step()
