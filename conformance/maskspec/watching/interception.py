"""Running a training function with its module calls and backward passes recorded, and no update."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from maskspec.auditing import private
from maskspec.watching.module_calls import ModuleCall, tensors_in
from maskspec.watching.passes import BackwardPass, reading

MOST_PASSES = 1000
"""A run that makes so many backward passes without an optimizer step is stopped."""
MOST_PASSES_WITHOUT_OPTIMIZER = 16
"""The same, if no optimizer holds its weights at all."""
_CALLS_PER_PASS = 16
_TRANSPARENT = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Stop(BaseException):
    """Ends the script. Not an Exception, so that its own `except` does not catch it."""


class Interception:
    """`on_update` is called after each optimizer step that was cancelled, and may raise Stop."""

    def __init__(self, on_update: Callable[[], None], before_pass: Callable[[], None]) -> None:
        self.updates: list[list[BackwardPass]] = []
        self.pending: list[BackwardPass] = []
        self.nearby: dict[int, Any] = {}
        """What the script's frames held at its first backward pass, such as a tokenizer."""
        self.paused = False
        """While set, everything runs as if it were not intercepted."""
        self._on_update, self._before_pass = on_update, before_pass
        self._calls: deque[ModuleCall] = deque(maxlen=_CALLS_PER_PASS)
        self._current: ModuleCall | None = None
        self._thread, self._passes, self._scale = threading.get_ident(), 0, 0.0
        self._undo, self._undo_step = ExitStack(), list[ExitStack]()
        self._known: set[nn.Module] = set()
        self._stepped: set[Optimizer] = set()
        self._has_optimizer = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        scaler = torch.amp.GradScaler
        with self._undo as stack:
            stack.callback(setattr, self, "paused", True)  # For names imported meanwhile.
            stack.callback(self._leave_steps)
            stack.enter_context(private.compilation(enabled=False, always=True))
            for owner, name, handler in (
                (nn.Module, "__call__", self._call),
                (torch.autograd, "backward", self._backward),
                (scaler, "scale", self._scaled),
                (scaler, "update", self._scale_updated),
            ):
                stack.enter_context(
                    patch.object(owner, name, self._through(handler, getattr(owner, name)))
                )
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    @contextmanager
    def pausing(self) -> Iterator[None]:
        was_paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = was_paused

    def _through(self, handler: Callable[..., Any], original: Callable[..., Any]) -> Any:
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if self.paused or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        return intercepted

    def _call(
        self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Under DDP, Lightning calls its module with `forward` swapped for `training_step`.
        is_redirected = hasattr(module, "training_step") and "forward" in vars(module)
        is_outermost = self._current is None and not (
            isinstance(module, _TRANSPARENT) or is_redirected
        )
        if is_outermost:
            self._keep_as_found(module)
        if not torch.is_grad_enabled() or not (is_outermost or self._current):
            return original(module, *args, **kwargs)
        call = self._current = self._current or ModuleCall.starting(
            module, args, kwargs, self._calls
        )
        call.note_input(module, args)
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._current = None if is_outermost else call
        call.note_output(module, output)
        if is_outermost and call.last_outputs:
            call.outputs = {path: t for path, t in tensors_in(output) if t.requires_grad}
            call.nearby = [value for value in _held_by_callers() if isinstance(value, nn.Module)]
            self._calls.append(call)
        return output

    def _keep_as_found(self, module: nn.Module) -> None:
        """Running statistics and gradients are put back afterwards, as if nothing had run."""
        for part in (part for part in module.modules() if part not in self._known):
            self._known.add(part)
            for weight in part.parameters(recurse=False):
                if weight.grad is None:
                    self._undo.callback(setattr, weight, "grad", None)
            for name, buffer in part.named_buffers(recurse=False):
                if type(buffer) is Tensor and not nn.parameter.is_lazy(buffer):
                    self._undo.callback(_put_back, part, name, buffer, buffer.detach().clone())

    def _backward(
        self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._count_pass()
        self.nearby = self.nearby or {id(value): value for value in _held_by_callers()}
        found = BackwardPass(is_finite=all(t.isfinite().all() for _, t in tensors_in(tensors)))
        calls = [*self._calls]
        with self.pausing(), reading(calls, found):  # Checkpointing calls the modules again.
            original(tensors, *args, **kwargs)
        self._calls.clear()
        self.pending.append(found)
        weights = {weight for module in self._known for weight in module.parameters(recurse=False)}
        self._has_optimizer = self._has_optimizer or not weights or _is_optimized(weights)
        if not self._has_optimizer:  # It may update by hand, which a zero gradient undoes.
            for gradient in (weight.grad for weight in weights if weight.grad is not None):
                gradient.zero_()
            if self._passes == MOST_PASSES_WITHOUT_OPTIMIZER:
                raise Stop(
                    f"it made {self._passes} backward passes, and no optimizer of torch.optim "
                    "holds its weights: use one, such as SGD, in place of an update by hand"
                )

    def _count_pass(self) -> None:
        self._before_pass()
        self._passes += 1
        if self._passes > MOST_PASSES:
            raise Stop(f"it made {MOST_PASSES} backward passes without an optimizer step")

    def _scaled(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def _scale_updated(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A scaler starts too high on purpose, and skips a step whose gradient overflows.

        Such passes are dropped, unless the loss itself was not finite. That ends the update, but
        not among several ranks: the others may know nothing of it, and would go on alone.
        """
        self.pending = [each for each in self.pending if not each.is_finite]
        if self.pending and rank_count() == 1:
            self._end_update()
        return original(*args, **kwargs)

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:2]), None)
        if callable(closure):  # As in Lightning, it holds the forward and backward passes.
            with torch.enable_grad():
                loss = closure()
            if "closure" in kwargs:
                kwargs = {**kwargs, "closure": lambda: loss}
            else:
                args = (args[0], lambda: loss, *args[2:])
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            for group in optimizer.param_groups:  # A scheduler changes the learning rate.
                self._undo.callback(group.update, dict(group))
        is_finite = _has_finite_gradients(weights)
        if not self.pending:
            self._count_pass()
        elif is_finite or self._scale <= 1:  # Else a fused optimizer skips it for the scaler.
            self.pending[-1].is_finite = self.pending[-1].is_finite and is_finite
            self._end_update()
        # An optimizer that has no weights and no gradients changes nothing, its own state included.
        self._undo_step.append(stack := ExitStack())
        for weight in weights:
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for group in optimizer.param_groups:
            stack.enter_context(patch.dict(group, params=[]))
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        if self._undo_step:
            self._undo_step.pop().close()

    def _leave_steps(self) -> None:
        while self._undo_step:
            self._after_step()

    def _end_update(self) -> None:
        self.updates.append(self.pending)
        self.pending, self._passes = [], 0
        self._on_update()


def rank_count() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def _is_optimized(weights: set[nn.Parameter]) -> bool:
    """Whether an optimizer holds one of these, or tensors of no module, such as master copies."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    held = (weight for group in groups for weight in group["params"])
    return any(weight in weights or type(weight) is Tensor for weight in held)


def _has_finite_gradients(weights: list[Tensor]) -> bool:
    found = [w.grad for w in weights if type(w.grad) is Tensor and not w.grad.is_sparse]
    return all(gradient.norm(torch.inf).isfinite() for gradient in found if gradient.numel())


def _put_back(module: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    if getattr(module, name, None) is not None and getattr(module, name).device == buffer.device:
        buffer.data = saved if buffer.shape != saved.shape else buffer.data
        if not torch.equal(buffer, saved):
            buffer.data.copy_(saved)
        setattr(module, name, buffer)


def _held_by_callers() -> Iterator[Any]:
    """The variables of every running function, and the attributes of each `self`."""
    for frame, _ in walk_stack(None):
        values = list(frame.f_locals.values())
        values += (
            list(frame.f_globals.values())
            if "site-packages" not in frame.f_code.co_filename
            else []
        )
        yield from values
        yield from list(getattr(frame.f_locals.get("self"), "__dict__", {}).values())
