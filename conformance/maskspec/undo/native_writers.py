"""Telling the recorder of writes that libraries make from C++ or Rust, which Python cannot see."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce, wraps
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from maskspec.runtime.patching import replaced_everywhere, when_imported
from maskspec.undo.paths import resolved
from maskspec.undo.recorder import Recorder

Effect = Literal["replace", "append", "in place", "lasting", "tree", "folder", "move", "none"]
"""A "tree" is written to anywhere below the path, and a "folder" is made. "none" is for calls that
only finish a write."""
Parameter = tuple[int, str]
"""Its place, counting `self`, and its name."""


@dataclass(frozen=True)
class Entry:
    """A function that writes to a path that it is given."""

    name: str
    path: Parameter = (0, "")
    effect: Effect = "replace"
    mode: Parameter | None = None
    """If it has one, the mode decides the effect."""


_MODES: dict[object, Effect] = {
    **dict.fromkeys(["w", "wb", "w-", "x"], "replace"),
    **dict.fromkeys(["a", "ab", "r+", "r+b", "rb+", True], "in place"),
}
_ENTRIES = {
    "torch": [
        Entry("_C.PyTorchFileWriter.__init__", (1, "")),
        Entry("_C.PyTorchFileWriter.write_end_of_file", effect="none"),
        Entry("_C.ScriptModule.save", (1, "filename")),
        Entry("_C.ScriptModule._save_for_mobile", (1, "filename")),
        Entry("_C.ScriptFunction.save", (1, "filename")),
        Entry("_C._save_jit_module", (1, "")),
        Entry("_C._distributed_c10d.FileStore.__init__", (1, "file_name"), "lasting"),
        Entry("autograd.profiler.profile.export_chrome_trace", (1, "path")),
        Entry("from_file", (0, "filename"), mode=(1, "shared")),
    ],
    "safetensors": [Entry("serialize_file", (1, "filename"))],
    "tokenizers": [
        Entry("Tokenizer.save", (1, "path")),
        Entry("models.Model.save", (1, "folder"), "tree"),
    ],
    "h5py": [
        Entry("File.__init__", (1, "name"), mode=(2, "mode")),
        Entry("File.close", effect="none"),
    ],
    "pyarrow": [
        Entry("OSFile.__new__", (1, "path"), mode=(2, "mode")),
        Entry("OSFile.close", effect="none"),
        Entry("memory_map", (0, "path"), mode=(1, "mode")),
        Entry("create_memory_map", (0, "path")),
        Entry("output_stream", (0, "source")),
        Entry("RecordBatchFileWriter.__init__", (1, "sink")),
        Entry("RecordBatchStreamWriter.__init__", (1, "sink")),
    ],
    "pyarrow.csv": [
        Entry("write_csv", (1, "output_file")),
        Entry("CSVWriter.__init__", (1, "sink")),
    ],
    "pyarrow.dataset": [Entry("write_dataset", (1, "base_dir"), "tree")],
    "pyarrow.feather": [Entry("_feather.write_feather", (1, "dest"))],
    "pyarrow.fs": [
        Entry("LocalFileSystem.open_output_stream", (1, "path")),
        Entry("LocalFileSystem.open_append_stream", (1, "path"), "append"),
        Entry("LocalFileSystem.copy_file", (2, "dest")),
        Entry("LocalFileSystem.move", (1, "src"), "move"),
        Entry("LocalFileSystem.create_dir", (1, "path"), "folder"),
        Entry("LocalFileSystem.delete_file", (1, "path")),
        Entry("LocalFileSystem.delete_dir", (1, "path"), "tree"),
        Entry("LocalFileSystem.delete_dir_contents", (1, "path"), "tree"),
    ],
    "pyarrow.orc": [Entry("ORCWriter.__init__", (1, "where"))],
    "pyarrow.parquet": [
        Entry("ParquetWriter.__init__", (1, "where")),
        Entry("ParquetWriter.close", effect="none"),
    ],
}
_IMMUTABLE_TYPE = 1 << 8
"""CPython's flag for a class whose methods cannot be replaced."""


@contextmanager
def native_writers_recorded(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as patches:

        def patch_library(module: str) -> None:
            functions: list[tuple[object, object]] = []
            subclasses: dict[type, type] = {}
            for entry in _ENTRIES[module]:
                *owners, name = entry.name.split(".")
                with suppress(AttributeError):  # This version or build lacks it.
                    owner: Any = reduce(getattr, owners, sys.modules[module])
                    original = getattr(owner, name)
                    recorded = _recorded(original, entry, recorder)
                    if not isinstance(owner, type):
                        functions.append((original, recorded))
                    elif owner.__flags__ & _IMMUTABLE_TYPE:
                        setattr(subclasses.setdefault(owner, _stand_in(owner)), name, recorded)
                    else:
                        patches.enter_context(patch.object(owner, name, recorded))
            patches.enter_context(replaced_everywhere([*functions, *subclasses.items()]))

        with when_imported(list(_ENTRIES), patch_library):
            yield


def _stand_in(native: type) -> type:
    """A subclass that instances of the native class count as instances of."""

    class Alike(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native)

    return Alike(native.__name__, (native,), {"__module__": native.__module__})


def _recorded(original: Callable[..., Any], entry: Entry, recorder: Recorder) -> Any:
    @wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        def argument(place: int, name: str) -> Any:
            return args[place] if place < len(args) else kwargs.get(name)

        path, effect = argument(*entry.path), entry.effect
        if entry.mode:
            effect = _MODES.get(argument(*entry.mode), "none")
        with ExitStack() as afterwards:
            afterwards.callback(recorder.record_finished_writes)
            afterwards.enter_context(recorder.as_one_change())
            if effect != "none" and isinstance(path, str | bytes | os.PathLike):
                path = _local(path, entry)
                if effect in ("tree", "folder"):
                    afterwards.enter_context(_tree_recorded(recorder, path, effect == "tree"))
                elif effect == "lasting":
                    recorder.before_lasting_writes(path)
                elif effect == "move":
                    recorder.before_move(path, _local(argument(2, "dest"), entry))
                else:
                    recorder.before_write(path, effect)
            return original(*args, **kwargs)

    return write


def _local(path: Any, entry: Entry) -> str:
    name = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    return resolved(name, follow=entry.effect != "move")


@contextmanager
def _tree_recorded(recorder: Recorder, folder: str, with_contents: bool) -> Iterator[None]:
    """Which files it will write is not known, so all are copied, and new ones found afterwards."""

    def tree() -> list[Path]:
        contents = sorted(Path(folder).rglob("*")) if with_contents else []
        paths = [*reversed(Path(folder).parents), Path(folder), *contents]
        return [path for path in paths if os.path.lexists(path)]

    before = tree()
    for path in before:
        if path.is_dir() and (path == before[-1] or path.is_relative_to(folder)):
            recorder.before_attributes(str(path))
        elif path.is_file() and not path.is_symlink():
            recorder.before_write(str(path), "in place")
    try:
        yield
    finally:
        for path in sorted(set(tree()) - set(before)):
            recorder.found_new(str(path))
