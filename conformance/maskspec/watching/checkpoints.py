"""Keeping a watched script from writing a checkpoint, and from removing a real one."""

import builtins
import io
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import product
from pathlib import Path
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
    ("accelerate.accelerator", "Accelerator", "save_model"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
)
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|pkl|pickle|npz|msgpack)$|model.*\.bin$")


class CheckpointGuard(ExitStack):
    """Before its first backward pass a script may be preparing its data, so only weights are held
    back, and older checkpoints kept. From then on its weights are not the ones that it believes,
    so `tighten` guards far more.
    """

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        super().__init__()
        self.has_acted = False
        self._is_paused, self._is_closed, self._is_tight = is_paused, False, False
        self._started = time.time()
        self._kept: set[str] = set()
        """What the script believes it has removed."""
        self.callback(setattr, self, "_is_closed", True)
        self._guard(torch, "save", self._is_checkpoint)
        # Under Python 3.10, pathlib keeps its own references to the functions of os and io.
        for opener in (builtins, io, Path):
            self._guard(opener, "open", self._opens_a_checkpoint, tempfile.TemporaryFile)
        for remover, name in ((os, "remove"), (os, "unlink"), (Path, "unlink"), (shutil, "rmtree")):
            self._guard(remover, name, self._removes_an_old_file)
        for mover, name in (*product((os, Path), ("rename", "replace")), (shutil, "move")):
            self._guard(mover, name, self._moves_a_checkpoint)
        for maker in (os, Path):
            self._guard(maker, "mkdir", lambda path, *_, **__: os.path.abspath(path) in self._kept)

    def tighten(self) -> None:
        if self._is_tight:
            return
        self._is_tight = True
        for module, owner, name in _SAVERS:
            if hasattr(kind := getattr(sys.modules.get(module), owner, None), name):
                self._guard(kind, name, lambda *_, **__: True)
        if "safetensors.torch" in sys.modules:
            self._guard(sys.modules["safetensors.torch"], "serialize_file", lambda *_, **__: True)

    def _guard(
        self,
        owner: Any,
        name: str,
        applies: Callable[..., bool],
        instead: Callable[[], Any] = lambda: None,
    ) -> None:
        original = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            # A name that was imported during the watch still leads here afterwards.
            if self._is_closed or self._is_paused() or not applies(*args, **kwargs):
                return original(*args, **kwargs)
            self.has_acted = True
            return instead()

        self.enter_context(patch.object(owner, name, guarded))

    def _is_checkpoint(self, obj: Any, f: Any, *_: Any, **__: Any) -> bool:
        """A file that is already open has been emptied, and is better filled than left so."""
        if hasattr(f, "write"):
            return False
        return self._is_tight or _holds_weights(obj) or self._removes_an_old_file(f)

    def _opens_a_checkpoint(self, file: Any, *args: Any, **kwargs: Any) -> bool:
        is_written = _writes_bytes(file, *args, **kwargs)
        return is_written and (self._is_tight or self._removes_an_old_file(file))

    def _removes_an_old_file(self, path: Any, *_: Any, dir_fd: Any = None, **__: Any) -> bool:
        if dir_fd is not None:
            return False
        path = Path(os.fsdecode(path))
        files = (file for file in (path, *path.rglob("*")) if file.is_file())
        guarded = (file for file in files if self._is_tight or _CHECKPOINT.search(file.name))
        if is_old := any(file.stat().st_mtime < self._started for file in guarded):
            self._kept.add(os.path.abspath(path))
        return is_old

    def _moves_a_checkpoint(
        self, src: Any, dst: Any = None, *_: Any, target: Any = None, **__: Any
    ) -> bool:
        was_not_written = self.has_acted and not os.path.lexists(src)
        return was_not_written or any(map(self._removes_an_old_file, (src, dst or target)))


def _holds_weights(value: Any, depth: int = 3) -> bool:
    """Whether this is a module or a state dict, or a dict that holds one."""
    if isinstance(value, torch.nn.Module) or hasattr(value, "_metadata"):
        return True
    items = value.items() if isinstance(value, Mapping) and depth else ()
    return any(str(key).endswith(".weight") or _holds_weights(v, depth - 1) for key, v in items)


def _writes_bytes(file: Any, mode: str = "r", *_: Any, opener: Any = None, **__: Any) -> bool:
    return {"w", "b"} <= set(mode) and isinstance(file, str | os.PathLike) and opener is None
