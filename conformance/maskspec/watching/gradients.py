"""Reading what a step trains on off its gradient, whatever computes the loss.

For any loss that is a function of the targets' log-probabilities, the gradient at one prediction's
logits is `weight * (softmax - onehot(target))`. The misfit tells when a loss is of another kind.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from maskspec.runtime.devices import has_float64
from maskspec_spec import tolerance
from maskspec_spec.training import Scoring

_CHUNK = 2**22

Fit = tuple[Tensor, Tensor, Tensor, Tensor]
"""For each prediction: its target, its weight, the certainty of that, and the relative misfit."""


def unread(gradient: Tensor) -> Scoring:
    """Which predictions of a (B, width, features) tensor are scored, and nothing more."""
    sizes = torch.stack([torch.linalg.vector_norm(row, torch.inf, -1) for row in gradient])
    return Scoring((sizes != 0).numpy(force=True), bool(sizes.isfinite().all()))


def _fitted(
    values: Tensor,
    gradient: Tensor,
    base: Scoring,
    classes: int,
    fit: Callable[[Tensor, Tensor], Fit],
) -> Scoring:
    """In chunks, so that no further tensor of batch x length x vocabulary is made."""
    cells = torch.from_numpy(base.scored).nonzero().to(values.device)
    found = torch.zeros(4, *base.scored.shape, dtype=torch.float64)
    for rows, columns in (part.T for part in cells.split(max(_CHUNK // classes, 1))):
        parts = fit(values[rows, columns].float(), gradient[rows, columns].float())
        found[:, rows.cpu(), columns.cpu()] = torch.stack([part.cpu().double() for part in parts])
    targets, weights, certainty = found[:3].nan_to_num(0, 0, 0).numpy()
    error = float(found[3][torch.from_numpy(base.scored)].nan_to_num(1).median())
    return replace(
        base, targets=targets.astype(int), weights=weights, certainty=certainty, error=error
    )


def _along(gradient: Tensor, direction: Tensor, targets: Tensor) -> Fit:
    """The multiple of `direction` that is nearest to the gradient."""
    certainty = direction.square().sum(-1)
    weights = (gradient * direction).sum(-1) / certainty
    misfit = (gradient - weights[:, None] * direction).norm(dim=-1) / gradient.norm(dim=-1)
    return targets, weights, certainty, misfit


def from_logits(logits: Tensor, gradient: Tensor, base: Scoring) -> Scoring | None:
    def fit(logits: Tensor, gradient: Tensor) -> Fit:
        # A target's gradient equals all others' together. Of two classes, it is the one raised.
        targets = gradient.argmin(-1) if gradient.shape[-1] == 2 else gradient.abs().argmax(-1)
        direction = logits.softmax(-1)
        direction[torch.arange(len(targets)), targets] -= 1
        return _along(gradient, direction, targets)

    found = _fitted(logits, gradient, base, logits.shape[-1], fit)
    return found if found.error < tolerance.largest_misfit(logits.shape[-1]) else None


def from_hidden(
    hidden: Tensor,
    gradient: Tensor,
    base: Scoring,
    head: Tensor,
    bias: Tensor | None,
    likely: Tensor,
) -> Scoring | None:
    """A fused loss makes no logits. The gradient is `weight * (softmax @ head - head[target])`.

    The ids in `likely` are tried first, since that is much cheaper than the whole vocabulary.
    """
    table = head.detach().float()
    widest = torch.float64 if has_float64(table.device) else torch.float32
    every = torch.arange(len(table), device=table.device)

    def among(ids: Tensor, mean: Tensor, gradient: Tensor) -> Fit:
        rows = table[ids].to(widest) if len(ids) < len(table) else table
        centre, pull = mean.to(rows), gradient.to(rows)
        squares = centre.square().sum(-1, True) - 2 * centre @ rows.T + rows.square().sum(-1)
        cosines = ((pull * centre).sum(-1, True) - pull @ rows.T).square() / squares.clamp(
            min=1e-20
        )
        targets = ids[cosines.argmax(-1)]
        return _along(gradient, mean - table[targets], targets)

    def fit(hidden: Tensor, gradient: Tensor) -> Fit:
        logits = torch.nn.functional.linear(hidden, table, None if bias is None else bias.float())
        mean, ids = logits.softmax(-1) @ table, likely[(likely >= 0) & (likely < len(table))]
        found = among(ids.to(every) if len(ids) else every, mean, gradient)
        if (poor := ~(found[3] < tolerance.largest_misfit(len(table)))).any():
            for part, better in zip(found, among(every, mean[poor], gradient[poor]), strict=True):
                part[poor] = better
        return found

    found = _fitted(hidden, gradient, base, len(table), fit)
    return found if found.error < tolerance.largest_misfit(hidden.shape[-1]) else None


def picks_one_feature(gradient: Tensor) -> bool:
    """Whether the loss reads at most one feature of each prediction. A softmax would read all."""
    return all(row.count_nonzero(-1).max() <= 1 for row in gradient)


def from_probabilities(values: Tensor, gradient: Tensor, base: Scoring) -> Scoring | None:
    """A model that ends in a softmax, or its logarithm, has a gradient at the target alone."""
    row, column = np.argwhere(base.scored)[0].tolist()
    first = values[row, column].float()
    is_logarithm = bool(first.max() <= 0)
    total = float((first.exp() if is_logarithm else first).sum())
    if len(first) < 2 or abs(total - 1) > tolerance.SUM_OF_PROBABILITIES:
        return None

    def fit(values: Tensor, gradient: Tensor) -> Fit:
        targets = gradient.abs().argmax(-1, keepdim=True)
        weights = -(gradient if is_logarithm else gradient * values).gather(-1, targets)[:, 0]
        totals = (values.exp() if is_logarithm else values).sum(-1)
        return targets[:, 0], weights, torch.ones_like(weights), (totals - 1).abs()

    found = _fitted(values, gradient, base, len(first), fit)
    return found if found.error < tolerance.SUM_OF_PROBABILITIES else None


def from_binary(values: Tensor, gradient: Tensor, base: Scoring) -> Scoring | None:
    """One sigmoid output is scored at each step. The gradient raises it if the answer is 1.

    A regression's gradient has a sign too, so `error` says how unequal the weights come out.
    """
    pulls = gradient.sum(-1) if gradient.shape[1] > 1 else gradient.sum(-1).T
    if not ((pulls < 0).any(1) & (pulls > 0).any(1)).any():
        return None  # A row's log-probabilities, or its losses, are all pulled one way.
    are_probabilities = bool(values.min() >= 0 and values.max() <= 1)

    def fit(values: Tensor, gradient: Tensor) -> Fit:
        chosen = gradient.abs().argmax(-1, keepdim=True)
        value, pull = values.gather(-1, chosen)[:, 0], gradient.gather(-1, chosen)[:, 0]
        chance = value if are_probabilities else value.sigmoid()
        miss = chance - (pull < 0).float()
        weights = pull * (chance * (1 - chance) if are_probabilities else 1) / miss
        return pull < 0, weights, miss.square(), (weights / weights.median() - 1).abs()

    return replace(_fitted(values, gradient, base, values.shape[-1], fit), is_binary=True)
