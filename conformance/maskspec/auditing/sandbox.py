"""Modules under audit. They run on stand-ins, so the user's own tensors are never written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import getclosurevars, isfunction, ismethod
from itertools import islice
from traceback import walk_stack
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from maskspec.auditing.plan import AS_GIVEN, Setting
from maskspec.auditing.private import write_count
from maskspec.auditing.snapshot import Snapshot
from maskspec_spec.errors import SetupError

_JITTER = 0.1


def modules_in(value: Any, depth: int = 4) -> Iterator[nn.Module]:
    """The modules that a callable refers to, whether or not it calls them through `__call__`."""
    if isinstance(value, nn.Module):
        yield value
        return
    inside: Iterable[Any] = ()
    if isfunction(value):
        with suppress(ValueError):  # A closure cell that is still empty.
            names = getclosurevars(value)
            inside = (*names.nonlocals.values(), *names.globals.values(), value.__defaults__)
    elif ismethod(value):
        inside = [value.__self__]
    elif isinstance(value, partial):
        inside = (value.func, *value.args, *value.keywords.values())
    elif callable(value) and not isinstance(value, type):
        inside = list(getattr(value, "__dict__", {}).values())
    elif isinstance(value, tuple | list | dict):
        inside = islice(value.values() if isinstance(value, dict) else value, 100)
    for part in inside if depth else ():
        yield from modules_in(part, depth - 1)


def free_bytes(device: torch.device) -> int:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    return int(psutil.virtual_memory().available if free is None else free)


class Sandbox:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.roots: list[nn.Module] = []
        self.setting = AS_GIVEN
        self._training: dict[nn.Module, bool] = {}
        self._found: list[Snapshot] = []
        self._entered = Snapshot(())
        self._stand_ins: dict[int, Tensor] = {}
        self._states: list[tuple[Tensor, Tensor]] = []
        self._weights: list[tuple[Tensor, int]] = []
        self._nudge: tuple[int, bool] | None = None

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._training)

    def tensors(self) -> Iterator[Tensor]:
        for root in self.roots:
            yield from root.parameters()
        for root in self.roots:
            yield from root.buffers()

    def adopt(self, module: nn.Module) -> None:
        if module in self._training:
            return
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise SetupError(f"{type(module).__name__} has lazy parameters: run it once first")
        if any(weight.is_meta for weight in module.parameters()):
            raise SetupError(f"{type(module).__name__} is on the meta device: give it weights")
        inside = list(module.modules())
        new = [part for part in inside if part not in self._training]
        self._training |= {part: part.training for part in new}
        self._found.append(Snapshot(new))
        self.roots = [*(root for root in self.roots if root not in inside), module]
        self._found[-1].replace_tensors(self._stand_in_maker(self.setting))
        for part in new:
            part.training = False

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Adopt every module that is called, just before it can change itself."""

        def adopt_callers(module: nn.Module, _: Any) -> None:
            if module not in self._training:
                # A module whose method was called directly is on the stack, though no hook saw it.
                callers = (frame.f_locals.get("self") for frame, _ in walk_stack(None))
                owners = (c for c in callers if isinstance(c, nn.Module) and module in c.modules())
                self.adopt([module, *owners][-1])

        handle = register_module_forward_pre_hook(adopt_callers)
        try:
            yield
        finally:
            handle.remove()

    def close(self) -> None:
        for snapshot in reversed(self._found):
            snapshot.restore()
        self._entered = Snapshot(())
        self._stand_ins, self._states, self._weights = {}, [], []

    def enter(self, setting: Setting, nudge: tuple[int, bool] | None = None) -> None:
        """Raises MemoryError if the stand-ins would not fit.

        `nudge` is a seed, and whether to include tables: it moves each weight by one rounding step,
        which shows how far rounding alone can move the output.
        """
        self.close()
        self.setting, self._nudge = setting, nudge
        stand_in = self._stand_in_maker(setting)
        for snapshot in self._found:
            snapshot.replace_tensors(stand_in)
        for root in self.roots:
            self._set_mode(root, setting.training)
        self._entered = Snapshot(self.modules)
        for tensor in self._stand_ins.values():
            if isinstance(tensor, nn.Parameter):
                self._weights.append((tensor, write_count(tensor)))
            else:
                self._states.append((tensor, tensor.clone()))

    def reset(self) -> None:
        """Undo whatever the last call did to the modules."""
        resized = any(tensor.shape != saved.shape for tensor, saved in self._states)
        if resized or any(write_count(tensor) != count for tensor, count in self._weights):
            self.enter(self.setting, self._nudge)
        self._entered.restore()
        for tensor, saved in self._states:
            tensor.detach_().copy_(saved)

    def _set_mode(self, root: nn.Module, training: bool) -> None:
        if training and self._training[root]:
            return  # It was found in training: parts that the user froze stay frozen.
        try:
            root.train(training)
        except Exception:  # Some models override train() with their training loop.
            for part in root.modules():
                part.training = training

    def _stand_in_maker(self, setting: Setting) -> Any:
        weights = list({id(p): p for root in self.roots for p in root.parameters()}.values())
        needed = sum(p.numel() * (8 if setting.wide else p.element_size()) for p in weights)
        fits = not weights or needed < 0.7 * free_bytes(weights[0].device)
        if not fits and (setting.wide or setting.scale != 1):
            raise MemoryError(f"a copy of its weights needs {needed / 2**30:.1f} GiB")
        generator = torch.Generator().manual_seed(self.seed % 2**32)
        any_trained = any(p.requires_grad for p in weights)
        pad_rows = {
            id(m.weight): m.padding_idx for m in self.modules if isinstance(m, nn.Embedding)
        }

        def stand_in(tensor: Tensor) -> Tensor:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                return tensor
            if id(tensor) not in self._stand_ins:
                is_weight = isinstance(tensor, nn.Parameter)
                # Beside trained weights, a frozen one is a table or a mask.
                free = is_weight and (tensor.requires_grad or not any_trained)
                shared = is_weight and not fits and tensor.numel() > 2**20
                copy = tensor.detach() if shared else _copied(tensor, setting.wide)
                if copy.is_floating_point() and copy.numel() and not shared:
                    if free and setting.jitter:
                        _jitter(
                            copy,
                            setting.jitter,
                            tensor.requires_grad,
                            pad_rows.get(id(tensor)),
                            generator,
                        )
                    if free and setting.scale != 1 and _is_matrix(copy):
                        copy *= setting.scale
                    if self._nudge and (free or self._nudge[1]):
                        _nudge(copy, copy.dtype if free else tensor.dtype, self._nudge[0], free)
                made = nn.Parameter(copy, tensor.requires_grad) if is_weight else copy
                vars(made).update(vars(tensor))
                self._stand_ins[id(tensor)] = made
            return self._stand_ins[id(tensor)]

        return stand_in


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


def _nudge(tensor: Tensor, dtype: torch.dtype, seed: int, every_cell: bool) -> None:
    generator = torch.Generator().manual_seed(seed)
    cells = tensor.shape[-1:] if tensor.numel() > 2**20 else tensor.shape
    signs = torch.randint(-1, 2, cells, generator=generator, device="cpu").to(tensor)
    if not every_cell:  # Whole numbers in a table are a mask or a fill, and are exact.
        signs = signs * (tensor != tensor.round())
    tensor *= 1 + signs * torch.finfo(dtype).eps
