"""Changes to a model's weights, which bring out leaks that its present weights hide."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from maskspec.runtime.isolation import Isolation
from maskspec_spec.floats import epsilon
from maskspec_spec.tolerance import JITTER, SCALES, SHAKE


@dataclass(frozen=True)
class WeightChange:
    name: str
    apply: Callable[[Isolation], None] = field(compare=False)
    """Changes the stand-ins for the model's tensors."""
    scale: float = 1
    """How much larger it makes the weights."""


def _learnable(isolation: Isolation) -> list[Tensor]:
    """Beside trained weights, a frozen one is a table or a mask."""
    floats = [t for t, _ in isolation.stand_ins if t.is_floating_point() and t.numel()]
    trained = [tensor for tensor in floats if tensor.requires_grad]
    return trained or [tensor for tensor in floats if isinstance(tensor, nn.Parameter)]


def _jitter(sign: int, isolation: Isolation) -> None:
    """Move what only initialisation holds in place: a constant tensor, or a trained zero."""
    generator = torch.Generator().manual_seed(0)
    tables = [module for module in isolation.modules if isinstance(module, nn.Embedding)]
    pad_rows = {id(table.weight): table.padding_idx for table in tables}
    for weight in _learnable(isolation):
        head = weight.flatten()[:64]  # Its first cells mostly show that it is not constant.
        is_constant = bool((head == head[0]).all() and (weight == head[0]).all())
        if is_constant or (weight.requires_grad and weight.count_nonzero() < weight.numel()):
            still = weight == (head[0] if is_constant else 0)
            if (pad_row := pad_rows.get(id(weight))) is not None:
                still[pad_row] = False
            noise = torch.randn(int(still.sum()), generator=generator, device="cpu")
            weight[still] += sign * JITTER * noise.to(weight)


JITTERED = WeightChange("constant weights jittered", partial(_jitter, 1))
"""Zero-initialised gates hide a missing mask."""
JITTERED_BACK = WeightChange("constant weights jittered back", partial(_jitter, -1))
"""A clamped gate opens only one way."""


def _is_matrix(weight: Tensor) -> bool:
    """And not a mask of 0 and 1."""
    return weight.ndim > 1 and bool(weight.flatten()[:4096].frac().any())


def scaled(factor: float) -> WeightChange:
    """Peaked attention beats a weak fill, and changes what top-k keeps."""

    def scale(isolation: Isolation) -> None:
        for weight in filter(_is_matrix, _learnable(isolation)):
            weight *= factor

    return WeightChange(f"matrices scaled by {factor:g}", scale, scale=factor)


PEAKED = replace(scaled(SCALES[-1]), name="matrices scaled until attention is peaked")
"""Stands for `scaled` by a factor that depends on the model."""


def nudged(dtype: str, tables_too: bool) -> WeightChange:
    """Move each weight by one ulp, to show how far rounding alone moves the output."""

    def nudge(isolation: Isolation) -> None:
        generator, learnable = torch.Generator().manual_seed(1), set(map(id, _learnable(isolation)))
        for tensor, own_dtype in isolation.stand_ins:
            signs = _signs(tensor, generator)
            if id(tensor) in learnable:
                tensor *= 1 + signs * max(epsilon(dtype), torch.finfo(tensor.dtype).eps)
            elif tables_too and tensor.is_floating_point() and all(tensor.stride()):
                # Whole numbers in a table are a mask or a fill, and are exact.
                tensor *= 1 + signs * (tensor != tensor.round()) * torch.finfo(own_dtype).eps

    return WeightChange(f"nudged in {dtype} {tables_too}", nudge)


def shaken(seed: int) -> WeightChange:
    """Move each matrix by far more than rounding does, which gives a router other near ties."""

    def shake(isolation: Isolation) -> None:
        generator = torch.Generator().manual_seed(seed)
        for weight in filter(_is_matrix, _learnable(isolation)):
            weight *= 1 + SHAKE * _signs(weight, generator)

    return WeightChange(f"shaken by seed {seed}", shake)


def _signs(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """-1, 0 or 1 for each cell, or for each column of a large tensor."""
    cells = tensor.shape[-1:] if tensor.numel() > 2**20 else tensor.shape
    return torch.randint(-1, 2, cells, generator=generator, device="cpu").to(tensor)
