"""Keeping a watched script from writing a checkpoint over a real one."""

import builtins
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

# Each of these makes folders or removes old checkpoints before it writes any tensor.
_SAVERS = (
    ("transformers.trainer", "Trainer", "_save_checkpoint"),
    ("transformers.trainer", "Trainer", "save_model"),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
    ("safetensors.torch", "", "serialize_file"),
)


def _holds_weights(value: Any, depth: int = 3) -> bool:
    """Whether this is a module or a state dict, or a dict that holds one."""
    if isinstance(value, torch.nn.Module) or hasattr(value, "_metadata"):
        return True
    inside = value.values() if isinstance(value, Mapping) and depth else ()
    return any(_holds_weights(part, depth - 1) for part in inside)


@contextmanager
def weights_unsaved(instead: Callable[[], None]) -> Iterator[None]:
    """From the start. Other things, such as a cache of tokens, may still be saved."""
    save = torch.save

    def guarded(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        # A file that is already open has been emptied, and is better filled than left so.
        is_checkpoint = _holds_weights(obj) and not hasattr(f, "write")
        return instead() if is_checkpoint else save(obj, f, *args, **kwargs)

    with patch.object(torch, "save", guarded):
        yield


@contextmanager
def nothing_saved(instead: Callable[[], None]) -> Iterator[None]:
    """From the first update on, when the libraries that save have been imported."""
    opening, thread = builtins.open, threading.get_ident()

    def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if (
            mode in ("wb", "wb+", "w+b")
            and isinstance(file, str | os.PathLike)
            and threading.get_ident() == thread
        ):
            instead()
            file = os.devnull
        return opening(file, mode, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(builtins, "open", guarded))
        stack.enter_context(patch.object(torch, "save", lambda *_, **__: instead()))
        for module, owner, name in _SAVERS:
            holder = (
                getattr(sys.modules.get(module), owner, None) if owner else sys.modules.get(module)
            )
            if hasattr(holder, name):
                stack.enter_context(patch.object(holder, name, lambda *_, **__: instead()))
        yield
