"""What a subject in torch needs around its calls: modes for its modules, and room to compile."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from maskspec.randomness import global_generators
from maskspec.references import referred_to
from maskspec_spec.cases import Case, Outcome
from maskspec_spec.errors import SetupError, check_choice

Call = Callable[[Case, Outcome | None], Outcome]
MODES = ("eval", "train", "as_found")


def modules_of(fn: object) -> list[Any]:
    """The torch modules that a subject is, or refers to."""
    torch = sys.modules.get("torch")
    found = (value for value in referred_to(fn) if torch and isinstance(value, torch.nn.Module))
    return list(dict.fromkeys(found))


def is_compiled(fn: object) -> bool:
    parts = [*referred_to(fn), *(part for root in modules_of(fn) for part in root.modules())]
    marks = {"_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl"}
    return any(callable(part) and marks & _attributes(part) for part in parts)


def _attributes(part: object) -> set[str]:
    return {*getattr(part, "__dict__", ()), *getattr(part, "__dict__", {}).get("_modules", ())}


def modes_of(fn: object, asked: Sequence[str] | None) -> Sequence[str | None]:
    flags = {part.training for root in modules_of(fn) for part in root.modules()}
    for mode in asked or ():
        check_choice("each of modes", mode, MODES)
    if asked and not flags:
        raise SetupError("modes needs a subject that is a torch module, or refers to one")
    if not flags:
        return [None]
    return asked or (MODES if len(flags) > 1 else MODES[:2])


def in_each_mode(call: Call, roots: Sequence[Any]) -> Call:
    """Calls in the case's mode, and without dropout unless the case asks for it."""
    from maskspec.auditing import private, rewrites  # These load torch.

    found = {part: part.training for root in roots for part in root.modules()}
    modes_with_dropout: set[str | None] = set()

    def torch_state() -> list[bytes]:
        generators = (each for each in global_generators() if hasattr(each, "manual_seed"))
        return [generator.get_state().numpy().tobytes() for generator in generators]

    def moded(case: Case, reusing: Outcome | None) -> Outcome:
        for part, training in found.items():
            part.training = training if case.mode == "as_found" else case.mode == "train"
        for root in roots if case.mode != "as_found" else ():
            with suppress(Exception):  # Some models override train() with their training loop.
                root.train(case.mode == "train")
        if case.dropout or case.mode not in modes_with_dropout:
            before, outcome = torch_state(), call(case, reusing)
            if case.dropout or case.mode == "eval" or torch_state() == before:
                return outcome
            modes_with_dropout.add(case.mode)
        with private.compilation(False), private.FunctionMode(rewrites.without_dropout):
            return replace(call(case, reusing), dropout_removed=True)

    return moded


@contextmanager
def left_as_found(fn: object) -> Iterator[None]:
    """Put back the subject's modes, attributes, buffers and gradients. Compile without limit."""
    if "torch" not in sys.modules:
        yield
        return
    import torch

    from maskspec.auditing import private
    from maskspec.auditing.snapshot import Snapshot

    roots = modules_of(fn)
    tensors = [value for value in referred_to(fn) if isinstance(value, torch.Tensor)]
    with ExitStack() as stack:
        for weight in [*tensors, *(weight for root in roots for weight in root.parameters())]:
            if weight.requires_grad and weight.is_leaf:
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
        for buffer in (buffer for root in roots for buffer in root.buffers()):
            stack.callback(_put_back, buffer, buffer.clone())
        stack.callback(Snapshot(part for root in roots for part in root.modules()).restore)
        stack.enter_context(private.compiling_freely(is_compiled(fn)))
        yield


def _put_back(buffer: Any, saved: Any) -> None:
    if not (buffer.is_meta or buffer.equal(saved)):
        buffer.data.resize_(saved.shape).copy_(saved)
