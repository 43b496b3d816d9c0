"""Modules under audit run on stand-ins for their tensors, and are put back as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from maskspec.runtime.devices import free_bytes
from maskspec.runtime.private import write_count
from maskspec.runtime.snapshot import Snapshot
from maskspec_spec.errors import SetupError

_LARGE_TENSOR = 2**20


class Isolation:
    def __init__(self) -> None:
        self.roots: list[nn.Module] = []
        self.found_training: dict[nn.Module, bool] = {}
        self.stand_ins: list[tuple[Tensor, torch.dtype]] = []
        """Each copy that may be changed, with the dtype of the user's tensor."""
        self.shares_weights = False
        """Whether some weights had no room for a copy, and so cannot be changed."""
        self.state: object = None
        """What the modules were last made ready for."""
        self._found: list[Snapshot] = []
        self._ready = Snapshot(())
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._weights: list[tuple[Tensor, int]] = []
        self._scalars: list[tuple[Tensor, Tensor]] = []
        self._copies: dict[object, Tensor] = {}
        """The memory behind the stand-ins, which is filled anew for each variant."""
        self._is_widened = False

    @property
    def modules(self) -> list[nn.Module]:
        return list(self.found_training)

    @property
    def weights(self) -> list[Tensor]:
        return list({id(w): w for root in self.roots for w in root.parameters()}.values())

    @property
    def generators(self) -> list[Any]:
        return [generator for found in self._found for generator in found.generators]

    def adopt(self, module: nn.Module) -> None:
        if module in self.found_training:
            return
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise SetupError(f"{type(module).__name__} has lazy parameters: run it once first")
        if any(weight.is_meta for weight in module.parameters()):
            raise SetupError(f"{type(module).__name__} is on the meta device: give it weights")
        inside = list(module.modules())
        new = [part for part in inside if part not in self.found_training]
        self.found_training |= {part: part.training for part in new}
        self._found.append(Snapshot(new))
        self.roots = [*(root for root in self.roots if root not in inside), module]
        self.state = None

    @contextmanager
    def adopting(self, training: bool | None) -> Iterator[None]:
        """Adopt every module that is called, just before it can change itself.

        The hook is global, but a module that another thread calls is none of ours.
        """
        own_thread = get_ident()

        def adopt_callers(module: nn.Module, _: Any) -> None:
            if module not in self.found_training and get_ident() == own_thread:
                # A module whose method was called directly is on the stack, though no hook saw it.
                callers = (frame.f_locals.get("self") for frame, _ in walk_stack(None))
                owners = (c for c in callers if isinstance(c, nn.Module) and module in c.modules())
                self.adopt([module, *owners][-1])
                self._swap_in(self._found[-1:], float64=False)
                for part in self.roots[-1].modules() if training is not None else ():
                    part.training = bool(training)

        with register_module_forward_pre_hook(adopt_callers):
            yield

    def close(self) -> None:
        self._put_back()
        self._copies = {}

    def _put_back(self) -> None:
        for snapshot in reversed(self._found):
            snapshot.restore()
        self.state, self._ready = None, Snapshot(())
        self.stand_ins, self._saved, self._weights, self._scalars = [], [], [], []

    @contextmanager
    def making_ready(self, state: object, float64: bool) -> Iterator[None]:
        """Swap fresh stand-ins in. What the body makes of them is what `reset` goes back to."""
        self._put_back()
        if float64 != self._is_widened:
            self._copies, self._is_widened = {}, float64
        self._swap_in(self._found, float64)
        with torch.no_grad():
            yield
        self.state, self._ready = state, Snapshot(self.modules)
        for tensor, _ in self.stand_ins:
            if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
                self._weights.append((tensor, write_count(tensor)))
                if tensor.numel() == 1:  # A counter's writes to `.data` are not counted.
                    self._scalars.append((tensor, tensor.detach().clone()))
            else:
                self._saved.append((tensor, tensor.clone()))

    def reset(self) -> bool:
        """Undo what the last call did to the modules. False if they need fresh stand-ins."""
        resized = any(tensor.shape != saved.shape for tensor, saved in self._saved)
        if resized or any(write_count(tensor) != count for tensor, count in self._weights):
            return False
        self._ready.restore()
        for tensor, saved in self._scalars:
            tensor.data.copy_(saved)
        for tensor, saved in self._saved:
            if not torch.equal(tensor.detach_(), saved):
                unexpanded = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[unexpanded] = saved[unexpanded]
        return True

    def _copy(self, key: object, whole: Tensor, dtype: torch.dtype, is_weight: bool) -> Tensor:
        copy = self._copies.get(key)
        if copy is None or not is_weight or (copy.shape, copy.dtype) != (whole.shape, dtype):
            copy = self._copies[key] = torch.empty_like(whole, dtype=dtype)
        return copy.copy_(whole)

    def _swap_in(self, snapshots: list[Snapshot], float64: bool) -> None:
        """Each storage is copied once, so tied weights stay tied and views stay views."""
        weights = self.weights
        needed = sum(w.numel() * (8 if float64 else w.element_size()) for w in weights)
        held = sum(copy.nbytes for copy in self._copies.values())
        fits = needed <= held or needed < 0.7 * (free_bytes(weights[0].device) + held)
        if float64 and not fits:
            raise MemoryError(f"a copy of its weights needs {needed / 2**30:.1f} GiB")
        storages: dict[object, Tensor] = {}
        made: dict[int, Tensor] = {}

        def copied(tensor: Tensor) -> Tensor:
            widens = float64 and (tensor.is_floating_point() or tensor.is_complex())
            dtype = torch.promote_types(tensor.dtype, torch.float64) if widens else tensor.dtype
            if not tensor.numel():
                return tensor.detach().to(dtype, copy=True)
            storage = tensor.untyped_storage()
            if (key := (tensor.device, storage.data_ptr(), tensor.dtype)) not in storages:
                whole, is_weight = tensor.new_empty(0).set_(storage), type(tensor) is nn.Parameter
                storages[key] = self._copy(key, whole, dtype, is_weight)
            offset = int(tensor.storage_offset())
            return storages[key].as_strided(tensor.shape, tensor.stride(), offset).detach()

        def stand_in(tensor: Tensor) -> Tensor:
            is_weight = isinstance(tensor, nn.Parameter)
            is_plain = tensor.layout == torch.strided and not tensor.is_quantized
            if type(tensor) not in (Tensor, nn.Parameter) or not is_plain:
                return tensor
            if id(tensor) not in made:
                shared = is_weight and not fits and tensor.numel() > _LARGE_TENSOR
                values = tensor.detach() if shared else copied(tensor)
                new = made[id(tensor)] = nn.Parameter(values, False) if is_weight else values
                vars(new.requires_grad_(tensor.requires_grad and tensor.is_leaf)).update(
                    vars(tensor)
                )
                if shared:
                    self.shares_weights = True
                else:
                    self.stand_ins.append((new, tensor.dtype))
            return made[id(tensor)]

        for snapshot in snapshots:
            snapshot.replace_tensors(stand_in)
