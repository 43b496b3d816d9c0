"""Running code as a watched script would run, and the ways in which it may write."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from maskspec.undo.lifetime import files_put_back
from maskspec.watching.guard import Guard


@contextmanager
def undone():
    with files_put_back() as files, Guard(files).installed():
        yield files


def another_process(line):
    subprocess.run(line, shell=True, check=True)


def write_with(mode):
    def write(path):
        with open(path, mode) as file:
            file.write("new")

    return write


def atomically(path):
    descriptor, name = tempfile.mkstemp(dir=".")
    os.close(descriptor)
    torch.save(torch.ones(2), name)
    os.replace(name, path)


def through_a_descriptor(path):
    folder = os.open(Path(path).parent, os.O_RDONLY)
    file = os.open(Path(path).name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, dir_fd=folder)
    os.ftruncate(file, 2)
    os.fchmod(file, 0o600)
    os.close(file), os.close(folder)


def emptied_log(path):
    with open(path, "a+") as file:
        file.truncate(0)
        np.arange(3).tofile(file)


def mapped(path):
    np.memmap(path, np.uint8, "r+" if os.path.exists(path) else "w+", shape=4)[:] = 7


def with_safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(2)}, path)


def with_tokenizers(path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(path)


def with_h5py(path):
    for mode in "wa":
        with pytest.importorskip("h5py").File(path, mode) as file:
            file[mode] = np.arange(3)


def with_pyarrow(module, write):
    def run(path):
        table = pytest.importorskip("pyarrow").table({"a": [1, 2]})
        write(pytest.importorskip(f"pyarrow{module}"), table, path)

    return run


def closed(stream, data=b"new"):
    with stream:
        stream.write(data)


WRITERS = {
    "w": write_with("w"),
    "a": write_with("a"),
    "atomically": atomically,
    "descriptors": through_a_descriptor,
    "an emptied log": emptied_log,
    "memmap": mapped,
    "torch.save": lambda path: torch.save(torch.ones(2), path),
    "torch.jit.save": lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path),
    "safetensors": with_safetensors,
    "tokenizers": with_tokenizers,
    "h5py": with_h5py,
    "parquet": with_pyarrow(".parquet", lambda pq, table, path: pq.write_table(table, path)),
    "feather": with_pyarrow(".feather", lambda pf, table, path: pf.write_feather(table, path)),
    "csv": with_pyarrow(".csv", lambda csv, table, path: csv.write_csv(table, path)),
    "CSVWriter": with_pyarrow(
        ".csv", lambda csv, t, path: closed(csv.CSVWriter(path, t.schema), t)
    ),
    "orc": with_pyarrow(".orc", lambda orc, table, path: orc.write_table(table, path)),
    "ipc": with_pyarrow(".ipc", lambda ipc, t, path: closed(ipc.new_file(path, t.schema), t)),
    "OSFile": with_pyarrow("", lambda pa, _, path: closed(pa.OSFile(path, "wb"))),
    "output_stream": with_pyarrow("", lambda pa, _, path: closed(pa.output_stream(path))),
    "compressed": with_pyarrow("", lambda pa, _, p: closed(pa.CompressedOutputStream(p, "gzip"))),
    "a subtree": with_pyarrow(
        ".fs",
        lambda fs, _, path: closed(
            fs.SubTreeFileSystem(os.getcwd(), fs.LocalFileSystem()).open_output_stream(path)
        ),
    ),
    "copy_files": with_pyarrow(".fs", lambda fs, _, p: fs.copy_files(__file__, os.path.abspath(p))),
    "a shared storage": lambda path: torch.UntypedStorage.from_file(path, True, 4).fill_(7),
    "file system": with_pyarrow(
        ".fs", lambda fs, _, path: closed(fs.LocalFileSystem().open_output_stream(path))
    ),
}
