"""Whatever a script does to files is undone, and undoing destroys nothing."""

import errno
import logging
import os
import random
import re
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from maskspec.undo.lifetime import files_put_back
from maskspec.watching.guard import Guard, Refused
from trees import tree, write_old

pytestmark = pytest.mark.usefixtures("project")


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


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_each_way_of_writing_happens_and_is_undone(write, tmp_path):
    write_old(tmp_path, "project/run/old", "elsewhere/old")
    before = tree(tmp_path)
    with undone() as files:
        for path in ("run/old", "run/new", "../elsewhere/old"):
            write(path)
            assert not re.fullmatch(rb"(trained \S+\n)?", Path(path).read_bytes())
    assert tree(tmp_path) == before
    assert f"put back: run/old, {tmp_path}/elsewhere/old" in files.notes
    assert not any("not put back" in note for note in files.notes)


def test_a_writer_that_was_imported_before_is_covered_and_works_afterwards(project):
    save_file = pytest.importorskip("safetensors.torch").save_file
    with undone():
        save_file({"w": torch.ones(2)}, "early")
        kept_meanwhile = open
    with kept_meanwhile("late", "w"):
        assert os.listdir() == ["late"]


def test_a_writer_that_renames_over_a_link_or_a_read_only_file(project):
    write_old(project, "old", "locked")
    os.symlink("old", "latest"), os.chmod("locked", 0o444)
    before = tree(project)
    with undone():
        with_safetensors("latest"), with_safetensors("locked")
    assert tree(project) == before


def test_a_script_that_logs_everything(project):
    write_old(project, "log", "config")
    before, root = tree(project), logging.getLogger()
    with undone(), ExitStack() as stack:
        root.addHandler(handler := logging.FileHandler("log"))
        stack.callback(root.removeHandler, handler), stack.callback(handler.close)
        stack.callback(root.setLevel, root.level), root.setLevel(logging.DEBUG)
        root.debug("starting"), write_with("w")("config"), write_with("w")("new")
    assert tree(project) == before


def test_a_script_cannot_remove_the_old_files_from_where_they_are_kept(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    write_old(project, "old")
    before = tree(project)
    with undone(), pytest.raises(Refused, match="where its old files are kept"):
        os.remove("old")
        for name in os.listdir():
            shutil.rmtree(name, ignore_errors=True)
    assert tree(project) == before


def test_a_data_set_of_many_files(project):
    dataset, pyarrow = pytest.importorskip("pyarrow.dataset"), pytest.importorskip("pyarrow")
    table = pyarrow.table({"a": [1, 2], "b": [3, 4]})
    write_old(project, "data/1/old")
    before = tree(project)
    with undone():
        for folder in ("data", "new/data"):
            options = {"partitioning": ["a"], "existing_data_behavior": "delete_matching"}
            dataset.write_dataset(table, folder, format="parquet", **options)
    assert tree(project) == before


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database(mode, project):
    def add_a_table(path, name):
        database = sqlite3.connect(path)
        database.executescript(f"pragma journal_mode={mode}; create table {name}(x)")
        database.close()

    add_a_table("old.db", "first")
    before = tree(project)
    with undone():
        add_a_table("old.db", "second"), add_a_table("new.db", "second")
    assert tree(project) == before


CHANGES = [
    lambda a, b: write_with("w")(a),
    lambda a, b: write_with("a")(a),
    lambda a, b: write_with("r+")(a),
    lambda a, b: write_with("x")(a),
    lambda a, b: os.truncate(a, 3),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: os.makedirs(a),
    lambda a, b: os.chmod(a, 0o700),
    lambda a, b: os.utime(a, (5, 5)),
    lambda a, b: os.symlink(os.path.abspath(a), b),
    lambda a, b: shutil.copy2(a, b),
    os.link,
    os.rename,
    os.replace,
]


def test_any_series_of_changes_is_made_as_without_a_watch_and_undone(tmp_path, monkeypatch, seed):
    names = ["a", "b", "new", "d", "d/a", "d/e", "d/e/a", "new/a", "new/e", "empty"]

    def changed(number):
        chance, log = random.Random(number), []
        for _ in range(25):
            with suppress(OSError):
                chance.choice(CHANGES)(*chance.sample(names, 2))
            log.append({name: (mode, data if isinstance(data, bytes) else None)
                        for name, (mode, _, data) in tree(".").items()})  # fmt: skip
        return log

    def fresh(name):
        write_old(tmp_path / name, "a", "b", "d/a", "d/e/a")
        (tmp_path / name / "empty").mkdir()
        monkeypatch.chdir(tmp_path / name)

    for number in range(40 * seed, 40 * (seed + 1)):
        fresh(f"plain {number}")
        expected = changed(number)
        fresh(f"watched {number}")
        before = tree(".")
        with undone() as files:
            found = changed(number)
        assert found == expected and tree(".") == before, (number, files.notes)
        assert not any("not put back" in note for note in files.notes), (number, files.notes)


@pytest.mark.parametrize(
    "change",
    [
        lambda: (os.mkdir("bin"), os.rename("run", "bin/run"), shutil.rmtree("bin")),
        lambda: (os.mkdir("t"), Path("t/f").touch(), os.replace("t/f", "run/old"), os.rmdir("t")),
        lambda: (os.link("run/old", "second"), os.chmod("second", 0o600)),
        lambda: (os.link("run/old", "second"), write_with("w")("second")),
        lambda: (os.symlink("run/old", "latest"), os.utime("latest", (5, 5))),
    ],
)
def test_an_old_file_is_followed_through_new_names(change, project):
    write_old(project, "run/old")
    before = tree(project)
    with undone():
        change()
    assert tree(project) == before


@pytest.mark.parametrize("write", ["w", "atomically", "memmap", "torch.save"])
def test_a_file_that_another_process_changed_since_keeps_both_versions(write, project):
    write_old(project, "old")
    with undone() as files:
        WRITERS[write]("old"), WRITERS[write]("new")
        another_process("echo theirs > old; echo theirs > new")
    assert {path.name: path.read_text() for path in project.iterdir()} == {
        "old": "theirs\n",
        "new": "theirs\n",
        "old.before-watch": "trained old\n",
    }
    assert any("not put back: old" in note and "old.before-watch" in note for note in files.notes)


def test_another_process_keeps_what_it_wrote_where_the_script_removed_a_file(project):
    write_old(project, "old")
    command = "read go; echo theirs > old"
    with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE) as other, undone():
        os.remove("old")
        other.communicate(b"go\n")
    assert sorted(path.read_text() for path in project.iterdir()) == ["theirs\n", "trained old\n"]


def test_another_process_keeps_its_lines_in_a_log_that_the_script_holds_open(project):
    write_old(project, "log")
    with undone() as files, open("log", "a") as log:
        print("ours", file=log, flush=True)
        another_process("echo theirs >> log")
        print("ours again", file=log)
    assert Path("log").read_text() == "trained log\nours\ntheirs\n"
    assert any(note.startswith("not put back: log") for note in files.notes)


def test_another_process_keeps_its_file_in_a_folder_that_the_script_made(project):
    with undone() as files:
        os.mkdir("partial"), Path("partial/ours").touch(), os.rename("partial", "run")
        another_process("echo theirs > run/theirs")
    assert sorted(tree(project)) == [".", "run", "run/theirs"]
    assert any("run/theirs" in note for note in files.notes)


def test_what_no_hook_saw_is_named_and_left(project):
    write_old(project, "changed", "removed")
    with undone() as files:
        another_process("echo more >> changed; rm removed; touch added")
    assert sorted(os.listdir()) == ["added", "changed"]
    assert [note.rpartition(": ")[2] for note in files.notes] == ["changed", "removed", "added"]


def test_a_folder_too_large_to_compare_is_not_called_unchanged(project, monkeypatch):
    monkeypatch.setattr("maskspec.undo.scan.MOST_ENTRIES", 1)
    write_old(project, "a", "b")
    with undone() as files:
        pass
    assert len(files.notes) == 1 and "only a part" in files.notes[0]


def test_pipes_and_devices_are_left_alone(project):
    os.mkfifo("pipe")
    with undone() as files:
        write_with("w")(os.devnull)
        os.close(os.open("pipe", os.O_RDWR | os.O_TRUNC))
    assert Path("pipe").is_fifo() and Path(os.devnull).is_char_device() and len(files.notes) == 1


def test_only_new_files_stay_in_a_cache(project, tmp_path):
    cache = tmp_path / "home/.cache/huggingface"
    write_old(cache, "refs/main")
    with undone():
        for name in ("refs/main", "blobs/new"):
            (cache / name).parent.mkdir(exist_ok=True)
            Path("partial").write_text("fetched")
            os.replace("partial", cache / name)
        (kernels := tmp_path / "home/.triton/cache").mkdir(parents=True)
        (kernels / "kernel.cubin").write_text("compiled")
    files = {p.name: p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    assert files == {"main": "trained refs/main\n", "new": "fetched", "kernel.cubin": "compiled"}


def test_a_project_inside_a_cache_folder_is_no_cache(project, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(project.parent))
    with undone():
        Path("last.pt").touch()
    assert not os.listdir()


def test_a_file_on_another_file_system_is_renamed_there(project, monkeypatch):
    monkeypatch.setattr("maskspec.undo.recorder.LARGEST_COPY", 0)
    if not os.path.ismount("/dev/shm"):
        pytest.skip("no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_old(folder, "old")
        before = tree(folder)
        with undone() as files:
            Path(folder, "old").write_text("new")
        assert tree(folder) == before
        assert not Path("/dev/shm", Path(files.journal_folder).name).exists()


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("patched", "shown"),
    [
        (("maskspec.undo.recorder.LARGEST_COPY", 3), "the limit"),
        (("shutil.copyfile", no_room), "No"),
    ],
)
def test_a_write_that_could_not_be_undone_does_not_happen(patched, shown, project, monkeypatch):
    write_old(project, "large")
    before = tree(project)
    monkeypatch.setattr(*patched)
    with undone():
        with pytest.raises(Refused, match=f"large.*{shown}"):
            write_with("r+")("large")
        write_with("a")("large"), write_with("w")("large")  # Neither needs a copy.
    assert tree(project) == before
