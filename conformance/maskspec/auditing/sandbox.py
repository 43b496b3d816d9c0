"""Modules under audit. They run on stand-ins, so the user's own tensors are never written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import getclosurevars, isfunction, ismethod
from itertools import islice
from traceback import walk_stack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from maskspec.auditing.plan import AS_GIVEN, Setting
from maskspec.auditing.private import write_count
from maskspec.auditing.snapshot import Snapshot
from maskspec.auditing.stand_ins import Nudge, StandIns
from maskspec_spec.errors import SetupError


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


class Sandbox:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.roots: list[nn.Module] = []
        self.setting = AS_GIVEN
        self._training: dict[nn.Module, bool] = {}
        self._found: list[Snapshot] = []
        self._entered = Snapshot(())
        self._states: list[tuple[Tensor, Tensor]] = []
        self._weights: list[tuple[Tensor, int]] = []
        self._nudge: Nudge | None = None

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
        self._found[-1].replace_tensors(StandIns(new, self.setting, self.seed))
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
        self._states, self._weights = [], []

    def enter(self, setting: Setting, nudge: Nudge | None = None) -> None:
        """Raises MemoryError if the stand-ins would not fit."""
        self.close()
        self.setting, self._nudge = setting, nudge
        stand_ins = StandIns(self.modules, setting, self.seed, nudge)
        for snapshot in self._found:
            snapshot.replace_tensors(stand_ins)
        for root in self.roots:
            self._set_mode(root, setting.training)
        self._entered = Snapshot(self.modules)
        for tensor in stand_ins.made.values():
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
