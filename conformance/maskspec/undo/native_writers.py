"""Telling the recorder of writes that libraries make from C++ or Rust, which Python cannot see."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce, wraps
from inspect import getattr_static
from pathlib import Path
from typing import Any, Literal

from maskspec.runtime.patching import (
    is_immutable,
    method_replaced,
    replaced_everywhere,
    when_imported,
)
from maskspec.undo.paths import resolved
from maskspec.undo.recorder import Recorder

Effect = Literal["replace", "append", "in place", "lasting", "rename over", "tree", "move", "none"]
"""A "tree" is written to below its path. "none" is for calls that only finish a write."""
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
    file_system: Parameter | None = None
    """One of pyarrow's, which the path lies in."""
    patterns: tuple[str, ...] = ("**/*",)
    """For a tree, what may be written."""


_MODES: dict[object, Effect] = {
    **dict.fromkeys(["w", "wb", "w-", "x"], "replace"),
    **dict.fromkeys(["a", "ab", "r+", "r+b", "rb+"], "in place"),
    True: "lasting",  # torch's shared mappings, which keep no descriptor open.
}
_VOCABULARIES = ("*vocab.*", "*merges.txt", "*unigram.json")
_SELF = (0, "self")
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
        Entry("UntypedStorage.from_file", (0, "filename"), mode=(1, "shared")),
        Entry("from_file", (0, "filename"), mode=(1, "shared")),
    ],
    "safetensors": [Entry("serialize_file", (1, "filename"), "rename over")],
    "tokenizers": [
        Entry("Tokenizer.save", (1, "path")),
        Entry("models.Model.save", (1, "folder"), "tree", patterns=_VOCABULARIES),
    ],
    "h5py": [
        Entry("File.__init__", (1, "name"), mode=(2, "mode")),
        Entry("File.close", effect="none"),
    ],
    "pyarrow": [
        Entry("OSFile.__new__", (1, "path"), mode=(2, "mode")),
        Entry("memory_map", (0, "path"), mode=(1, "mode")),
        Entry("create_memory_map", (0, "path")),
        Entry("CompressedOutputStream.__init__", (1, "stream")),
        Entry("NativeFile.close", effect="none"),
        Entry("output_stream", (0, "source")),
        Entry("RecordBatchFileWriter.__init__", (1, "sink")),
        Entry("RecordBatchStreamWriter.__init__", (1, "sink")),
    ],
    "pyarrow.csv": [
        Entry("write_csv", (1, "output_file")),
        Entry("CSVWriter.__init__", (1, "sink")),
    ],
    "pyarrow.dataset": [
        Entry("write_dataset", (1, "base_dir"), "tree", file_system=(9, "filesystem"))
    ],
    "pyarrow.feather": [Entry("_feather.write_feather", (1, "dest"))],
    "pyarrow.fs": [
        Entry("FileSystem.open_output_stream", (1, "path"), file_system=_SELF),
        Entry("FileSystem.open_append_stream", (1, "path"), "append", file_system=_SELF),
        Entry("FileSystem.copy_file", (2, "dest"), file_system=_SELF),
        Entry("FileSystem.move", (1, "src"), "move", file_system=_SELF),
        Entry("FileSystem.create_dir", (1, "path"), "tree", file_system=_SELF, patterns=()),
        Entry("FileSystem.delete_file", (1, "path"), "rename over", file_system=_SELF),
        Entry("FileSystem.delete_dir", (1, "path"), "tree", file_system=_SELF),
        Entry("FileSystem.delete_dir_contents", (1, "path"), "tree", file_system=_SELF),
        Entry("_copy_files", (3, ""), file_system=(2, "")),
        Entry("_copy_files_selector", (3, ""), "tree", file_system=(2, "")),
    ],
    "pyarrow.orc": [Entry("ORCWriter.__init__", (1, "where"))],
}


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
                    elif name.startswith("__") and is_immutable(owner):
                        setattr(subclasses.setdefault(owner, _stand_in(owner)), name, recorded)
                    else:
                        is_static = isinstance(getattr_static(owner, name), staticmethod)
                        method = staticmethod(recorded) if is_static else recorded
                        patches.enter_context(method_replaced(owner, name, method))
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

        effect = _MODES.get(argument(*entry.mode), "none") if entry.mode else entry.effect
        file_system = argument(*entry.file_system) if entry.file_system else None
        path = _local_path(argument(*entry.path), file_system)
        with ExitStack() as afterwards:
            afterwards.callback(recorder.record_finished_writes)
            afterwards.enter_context(recorder.as_one_change())
            if path is None or effect == "none":
                pass
            elif effect == "tree":
                afterwards.enter_context(_tree_recorded(recorder, resolved(path), entry.patterns))
            elif effect == "lasting":
                recorder.before_lasting_writes(resolved(path))
            elif effect == "move":
                destination = _local_path(argument(2, "dest"), file_system)
                recorder.before_move(
                    *(resolved(each, follow=False) for each in (path, destination))
                )
            elif effect == "rename over":  # Other versions of the library write through a link.
                recorder.before_write(resolved(path), "replace")
                recorder.before_renaming_over(resolved(path, follow=False))
            else:
                recorder.before_write(resolved(path), effect)
            return original(*args, **kwargs)

    return write


def _local_path(path: Any, file_system: Any) -> str | None:
    """None for a stream, and for a file system that is not this machine's."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    name, kind = os.fsdecode(path), getattr(file_system, "type_name", "local")
    if kind == "subtree":
        return _local_path(os.path.join(file_system.base_path, name), file_system.base_fs)
    return os.path.expanduser(name.removeprefix("file://")) if kind == "local" else None


@contextmanager
def _tree_recorded(recorder: Recorder, folder: str, patterns: Sequence[str]) -> Iterator[None]:
    """Which files it will write is not known, so all are copied, and new ones found afterwards."""

    def tree() -> list[Path]:
        contents = sorted({path for each in patterns for path in Path(folder).glob(each)})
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
