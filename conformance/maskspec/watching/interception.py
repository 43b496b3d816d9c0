"""Running a training function with its passes taped, and no update."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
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

from maskspec.reading.drafts import Drafted
from maskspec.reading.passes import Pass, taken_off
from maskspec.runtime import private
from maskspec.tape.arguments import leaves
from maskspec.tape.graph import ancestors
from maskspec.tape.memory import BEFORE_THE_TAPE
from maskspec.tape.recorder import Tape
from maskspec.watching import updates
from maskspec.watching.evaluations import Evaluation, Evaluations
from maskspec.watching.guard import Stop
from maskspec.watching.loaders import Loaders

MOST_PASSES = 1000
"""A run that makes so many backward passes without an update is stopped."""


class Interception:
    """`on_update` is called at each update, which is then taken back, and `on_evaluation` at each
    call of a model that does not train. Both may raise Stop.
    """

    def __init__(
        self,
        on_update: Callable[[], None],
        before_pass: Callable[[], None],
        on_evaluation: Callable[[Evaluation], None],
        read: Callable[[Pass], Drafted],
    ) -> None:
        self.updates: list[list[Drafted]] = []
        self.pending: list[Drafted] = []
        self.nearby: dict[int, Any] = {}
        """What the script's frames held at its first backward pass, such as a tokenizer."""
        self.paused = False
        """While set, everything runs as if it were not intercepted."""
        self._on_update, self._before_pass, self._read = on_update, before_pass, read
        self.tape = Tape()
        self.loaders = Loaders()
        self.evaluations = Evaluations(self.tape, self.loaders)
        self.is_reading = True
        """False once training is judged, and only its evaluation is still awaited."""
        self._on_evaluation = on_evaluation
        self._depth = 0
        self._is_untaped = False
        """Whether this update began before the tape did, so that the next one stands in for it."""
        self._thread, self._passes, self._scale = threading.get_ident(), 0, 0.0
        self._process = os.getpid()
        self._undo, self._undo_step = ExitStack(), list[ExitStack]()
        self.modules: dict[nn.Module, None] = {}
        """All that were called, and their parts."""
        self._stepped: set[Optimizer] = set()
        self._weights = updates.SavedTensors()
        self._trained: set[Tensor] = set()
        self._is_called_from_threads = self._is_in_replicas = self._has_gradients = False
        self._older_threads = set(threading.enumerate()) - {threading.current_thread()}
        self.has_optimizer = False

    def forget_passes(self) -> None:
        self.updates, self.pending = [], []

    @contextmanager
    def installed(self) -> Iterator[None]:
        scaler = torch.amp.GradScaler
        with self._undo as stack:
            stack.callback(setattr, self, "paused", True)  # For names imported meanwhile.
            stack.callback(self._weights.put_back)
            stack.callback(self._leave_steps)
            stack.enter_context(private.compilation(enabled=False, always=True))
            stack.enter_context(self.loaders.installed())
            for owner, name, handler in (
                (nn.Module, "__call__", self._call),
                (Optimizer, "zero_grad", self._zero_grad),
                (torch.autograd, "backward", self._backward),
                (torch.autograd, "grad", self._grad),
                (scaler, "step", self._scaled_step),
                (scaler, "update", self._scale_updated),
            ):
                stack.enter_context(
                    patch.object(owner, name, self._through(handler, getattr(owner, name)))
                )
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            with self.tape.installed():  # It must be gone before anything is put back.
                yield

    @contextmanager
    def pausing(self) -> Iterator[None]:
        was_paused, self.paused = self.paused, True
        try:
            with self.tape.paused():
                yield
        finally:
            self.paused = was_paused

    def _through(self, handler: Callable[..., Any], original: Callable[..., Any]) -> Any:
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if self.paused:
                return original(*args, **kwargs)
            if self._process != os.getpid():  # A fork has only the thread that made it.
                self._process, self._thread = os.getpid(), threading.get_ident()
            if threading.get_ident() != self._thread and self._starts_to_train(*args[:1]):
                self._thread = threading.get_ident()
            if threading.get_ident() != self._thread:
                self._is_called_from_threads = True
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        return intercepted

    def _starts_to_train(self, called: object = None) -> bool:
        """Whether this thread takes over, as in a script that trains in a thread of its own."""
        is_free = not (self._trained or self._depth or self._is_in_replicas)
        is_the_scripts = threading.current_thread() not in self._older_threads
        if not (is_free and is_the_scripts and isinstance(called, nn.Module)):
            return False
        return torch.is_grad_enabled() and any(each.requires_grad for each in called.parameters())

    def _call(
        self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(module, nn.DataParallel) and torch.is_grad_enabled():
            return self._call_replicas(original, module, *args, **kwargs)
        is_recorded = True
        if not self._depth and next(module.parameters(), None) is None:
            with self.tape.paused():
                self._keep_as_found(module)
            return original(module, *args, **kwargs)  # A metric, or a loss, is no model.
        if not self._depth:
            with self.tape.paused():
                self.notice_an_update_by_hand()
                self._keep_as_found(module)
                is_recorded = not self.evaluations.before_call(module)
                if current := self.evaluations.current:
                    self._look_around()
                    self._on_evaluation(current)
            is_recorded = is_recorded and (self.is_reading or current is not None)
            self.tape.start()
        self._depth += 1
        try:
            with nullcontext() if is_recorded else self.tape.paused():
                run = partial(original, module, *args, **kwargs)
                return self.tape.module_call(module, run, args, kwargs)
        finally:
            self._depth -= 1

    def _zero_grad(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """It mostly comes just before a forward pass, which may call no module."""
        with self.tape.paused():
            original(*args, **kwargs)
        self.tape.start()

    def _call_replicas(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_called_from_threads = False
        with patch.object(self, "_is_in_replicas", True):
            output = original(*args, **kwargs)
        if self._is_called_from_threads:
            raise Stop(
                "nn.DataParallel runs the model in a thread for each GPU, which cannot be "
                "followed: use one GPU, with `CUDA_VISIBLE_DEVICES=0 maskspec watch ...`, or a "
                "process for each, with `torchrun --nproc-per-node N -m maskspec watch ...`"
            )
        return output

    def _keep_as_found(self, module: nn.Module) -> None:
        """Running statistics and gradients are put back afterwards, as if nothing had run."""
        for part in (part for part in module.modules() if part not in self.modules):
            self.modules[part] = None
            for weight in part.parameters(recurse=False):
                if weight.grad is None:
                    self._undo.callback(setattr, weight, "grad", None)
            for name, buffer in part.named_buffers(recurse=False):
                if type(buffer) is Tensor and not buffer.is_meta:
                    self._undo.callback(_put_back, part, name, buffer, buffer.detach().clone())

    def _backward(
        self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._recorded(partial(original, tensors, *args, **kwargs), tensors)
        self._has_gradients = True
        if not (self.has_optimizer or self.paused):
            with self.tape.paused():
                updates.blank_gradients(self._trained)

    def _grad(
        self, original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """It stands for a backward pass if it is of weights, and is the graph's last use."""
        inputs = [inputs] if isinstance(inputs, Tensor) else inputs
        inputs = inputs if isinstance(inputs, dict) else list(inputs)
        run = partial(original, outputs, inputs, *args, **kwargs)
        keeps_graph = any(args[1:3]) or kwargs.get("retain_graph") or kwargs.get("create_graph")
        if keeps_graph or not any(isinstance(each, nn.Parameter) for each in inputs):
            return run()
        return self._recorded(run, outputs)

    def _recorded(self, run_pass: Callable[[], Any], given: Any) -> Any:
        losses = [loss for _, loss in leaves(given)]
        with self.tape.paused():
            if any(loss.is_meta for loss in losses):  # Its operations are only being counted.
                return run_pass()
            self.notice_an_update_by_hand()
            self._count_pass()
            if self.paused:
                return run_pass()
            self._look_around()
            found = taken_off(self.tape, losses) if self.is_reading else None
            self.evaluations.before_backward(ancestors(map(self.tape.tensors.value_of, losses)))
            self.loaders.note_backward()
            with self.pausing():  # Checkpointing calls modules again.
                result = run_pass()
                self.pending.append(self._read(found) if found else Drafted([], True))
            self.tape.forget(after_backward=True)
            self._trained = updates.trainable(self.modules)
            if not self.has_optimizer:
                behind = updates.leaves_behind(losses)
                self._trained = self._trained or behind
                self.has_optimizer = updates.is_optimized(self._trained | behind)
            self._weights.add(self._trained)
        if found and found.gap == BEFORE_THE_TAPE and self.tape.may_stop:
            self.tape.may_stop, self._is_untaped = False, True
        self.tape.start()
        return result

    def notice_an_update_by_hand(self) -> None:
        """Without an optimizer step, an update shows in moved weights or in cleared gradients."""
        if not (self.pending and self._trained):
            return
        is_cleared = self._has_gradients and updates.are_gradients_cleared(self._trained)
        if self.has_optimizer:
            is_updated = is_cleared and self._weights.have_changed()
        else:
            is_updated = is_cleared or self._weights.have_changed()
        if is_updated:
            self._weights.put_back()
            self._end_update()

    def _look_around(self) -> None:
        """A tokenizer may be among what the script holds."""
        if not (self.updates or self.pending):
            self.nearby = {id(value): value for value in _held_by_callers()}

    def _count_pass(self) -> None:
        self._before_pass()
        self._passes += 1
        if self._passes > MOST_PASSES:
            raise Stop(f"it made {MOST_PASSES} backward passes without an update")

    def _scaled_step(self, original: Callable[..., Any], scaler: Any, *args: Any, **kw: Any) -> Any:
        self._scale = scaler.get_scale()
        result = original(scaler, *args, **kw)
        self._drop_skipped_passes()
        return result

    def _scale_updated(
        self, original: Callable[..., Any], scaler: Any, *args: Any, **kw: Any
    ) -> Any:
        self._drop_skipped_passes()  # Some scripts skip the scaler's step themselves.
        return original(scaler, *args, **kw)

    def _drop_skipped_passes(self) -> None:
        """A scaler starts too high on purpose, and skips a step whose gradient overflows.

        Such passes are dropped, unless the loss itself was not finite. That ends the update, but
        not among several ranks: the others may know nothing of it, and would go on alone.
        """
        self.pending = [each for each in self.pending if not each.is_finite]
        if self.pending and rank_count() == 1:
            self._end_update()

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The step runs, since only its own code knows what it reads, and is then taken back."""
        self._undo_step.append(after_the_step := ExitStack())
        if self.paused:
            return args, kwargs
        closure = kwargs.get("closure") or next(iter(args[1:2]), None)
        if callable(closure):  # As in Lightning, it holds the forward and backward passes.
            with torch.enable_grad():
                loss = closure()
            if "closure" in kwargs:
                kwargs = {**kwargs, "closure": lambda: loss}
            else:
                args = (args[0], lambda: loss, *args[2:])
        after_the_step.enter_context(self.tape.busy())
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._undo.enter_context(updates.groups_kept(optimizer))  # A scheduler changes them.
        self.has_optimizer, is_finite = True, updates.has_finite_gradients(weights)
        if not self.pending:
            self._count_pass()
        elif is_finite or self._scale <= 1:  # Else a fused optimizer skips it for the scaler.
            self.pending[-1].is_finite = self.pending[-1].is_finite and is_finite
            self._end_update()
        if not self.paused:
            self._weights.add(w for w in weights if w.requires_grad or w.grad is not None)
            after_the_step.callback(self._weights.put_back)
            after_the_step.enter_context(updates.optimizer_kept(optimizer))
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        if self._undo_step:
            self._undo_step.pop().close()

    def _leave_steps(self) -> None:
        while self._undo_step:
            self._after_step()

    def _end_update(self) -> None:
        self.updates += [] if self._is_untaped else [self.pending]
        self.pending, self._passes, self._is_untaped = [], 0, False
        self._on_update()


def rank_count() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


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
