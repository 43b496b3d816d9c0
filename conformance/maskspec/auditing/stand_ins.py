"""Copies of a model's tensors, moved as a setting asks."""

from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from maskspec.auditing.plan import Setting

_JITTER = 0.1
_LARGE_TENSOR = 2**20


class Nudge(NamedTuple):
    """Move each weight by one rounding step, to show how far rounding alone moves the output."""

    tables_too: bool


def free_bytes(device: torch.device) -> int:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    return int(psutil.virtual_memory().available if free is None else free)


class StandIns:
    """One stand-in for each tensor, so tied weights stay tied."""

    def __init__(
        self, modules: Sequence[nn.Module], setting: Setting, seed: int, nudge: Nudge | None = None
    ) -> None:
        """Raises MemoryError if the setting needs a copy of the weights, and none would fit."""
        weights = list({id(p): p for m in modules for p in m.parameters(recurse=False)}.values())
        needed = sum(p.numel() * (8 if setting.wide else p.element_size()) for p in weights)
        self._fits = not weights or needed < 0.7 * free_bytes(weights[0].device)
        if not self._fits and not setting.is_native:
            raise MemoryError(f"a copy of its weights needs {needed / 2**30:.1f} GiB")
        self._setting, self._nudge = setting, nudge
        self._generator = torch.Generator().manual_seed(seed % 2**32)
        self._any_trained = any(weight.requires_grad for weight in weights)
        embeddings = (module for module in modules if isinstance(module, nn.Embedding))
        self._pad_rows = {id(module.weight): module.padding_idx for module in embeddings}
        self.made: dict[int, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return tensor
        if id(tensor) not in self.made:
            is_weight = isinstance(tensor, nn.Parameter)
            shared = is_weight and not self._fits and tensor.numel() > _LARGE_TENSOR
            values = tensor.detach() if shared else self._moved(tensor)
            made = nn.Parameter(values, tensor.requires_grad) if is_weight else values
            vars(made).update(vars(tensor))
            self.made[id(tensor)] = made
        return self.made[id(tensor)]

    def _moved(self, tensor: Tensor) -> Tensor:
        setting, copy = self._setting, _copied(tensor, self._setting.wide)
        if not (copy.is_floating_point() and copy.numel()):
            return copy
        # Beside trained weights, a frozen one is a table or a mask.
        trained = tensor.requires_grad
        free = isinstance(tensor, nn.Parameter) and (trained or not self._any_trained)
        if free and setting.jitter:
            _jitter(copy, setting.jitter, trained, self._pad_rows.get(id(tensor)), self._generator)
        if free and setting.scale != 1 and _is_matrix(copy):
            copy *= setting.scale
        if self._nudge and (free or self._nudge.tables_too):
            _nudge(copy, copy.dtype if free else tensor.dtype, every_cell=free)
        return copy


def _copied(tensor: Tensor, wide: bool) -> Tensor:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    dtype = torch.promote_types(tensor.dtype, torch.float64) if wide and inexact else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def _is_matrix(weight: Tensor) -> bool:
    """A frozen mask of 0 and 1 is not one."""
    return weight.ndim > 1 and bool(weight.flatten()[:4096].frac().any())


def _jitter(
    weight: Tensor, sign: int, trained: bool, pad_row: int | None, generator: torch.Generator
) -> None:
    """Move what only initialisation holds in place: a constant tensor, or a trained zero."""
    low, high = weight.aminmax()
    if low == high or (trained and low <= 0 <= high and weight.count_nonzero() < weight.numel()):
        still = torch.ones_like(weight, dtype=torch.bool) if low == high else weight == 0
        if pad_row is not None:
            still[pad_row] = False
        noise = torch.randn(
            int(still.sum()), generator=generator, dtype=torch.float32, device="cpu"
        )
        weight[still] += sign * _JITTER * noise.to(weight)


def _nudge(tensor: Tensor, dtype: torch.dtype, every_cell: bool) -> None:
    generator = torch.Generator().manual_seed(1)
    cells = tensor.shape[-1:] if tensor.numel() > _LARGE_TENSOR else tensor.shape
    signs = torch.randint(-1, 2, cells, generator=generator, device="cpu").to(tensor)
    if not every_cell:  # Whole numbers in a table are a mask or a fill, and are exact.
        signs = signs * (tensor != tensor.round())
    tensor *= 1 + signs * torch.finfo(dtype).eps
