"""Whatever a script does to files is undone, and undoing destroys nothing."""

import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pytest

from maskspec.undo.lifetime import undo_abandoned
from maskspec.watching.guard import Refused
from trees import tree, write_old
from undoing import WRITERS, another_process, undone, write_with

pytestmark = pytest.mark.usefixtures("project")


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


def database_with_a_row(name, mode="delete"):
    with closing(sqlite3.connect(name, isolation_level=None)) as database:
        database.executescript(f"pragma journal_mode={mode}; create table t as select 1")


def test_a_database_that_is_attached_or_copied_to(project):
    database_with_a_row("other.db")
    before = tree(project)
    with undone(), closing(sqlite3.connect("new.db", isolation_level=None)) as database:
        database.executescript("attach 'other.db' as o; delete from o.t; vacuum into 'copy.db'")
        assert Path("copy.db").exists()
    assert tree(project) == before


def test_a_handle_that_outlives_the_watch_cannot_harm_the_old_file(project):
    database_with_a_row("old.db", "wal")
    write_old(project, "array")
    before = tree(project)
    with undone() as files:
        database = sqlite3.connect("old.db", isolation_level=None)
        database.execute("delete from t")
        array = np.memmap("array", np.uint8, "r+")
    array[:] = 0
    array.flush()
    database.close()
    assert tree(project) == before
    assert any("left open" in note and "array" in note for note in files.notes)


def test_the_file_that_takes_the_report_comes_back_if_the_script_removes_it(project):
    os.mkdir("out")
    with open("out/log", "w") as log, ExitStack() as stack:
        stack.callback(os.dup2, os.dup(1), 1)
        os.dup2(log.fileno(), 1)
        with undone():
            shutil.rmtree("out")
        os.write(1, b"the report")
    assert Path("out/log").read_text() == "the report"


def test_an_unseen_change_behind_a_link_to_a_folder_is_named(project, tmp_path):
    write_old(tmp_path, "disk/old")
    os.symlink(tmp_path / "disk", "out")
    with undone() as files:
        another_process("echo new > out/old")
    assert any("not put back" in note and "disk/old" in note for note in files.notes)


def test_an_old_file_is_not_listed_as_removed(project):
    write_old(project, "run/old")
    with undone() as files:
        os.rename("run", "earlier")
        os.mkdir("run")
        Path("run/old").write_text("new")
    assert not any("removed" in note for note in files.notes)


def test_undo_after_a_kill_in_the_middle_of_a_write(project):
    write_old(project, "old")
    before = tree(project)
    script = """
import os, time
from maskspec.undo.lifetime import files_put_back
from maskspec.watching.guard import Guard
with files_put_back() as files, Guard(files).installed():
    file = open("old", "wb", buffering=0)
    time.sleep(0.5)
    file.write(b"half")
    time.sleep(0.3)
    os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", script])
    [folder] = Path.home().glob(".maskspec-undo-*")
    assert undo_abandoned(folder) == (["put back: old"], True)
    assert tree(project) == before


def test_a_file_that_the_caller_has_open_is_not_changed_under_its_handle(project):
    h5py = pytest.importorskip("h5py")
    with h5py.File("held.h5", "w") as held:
        held["old"] = np.arange(3)
        held.flush()
        with undone() as files, h5py.File("held.h5", "a") as again:
            again["new"] = np.ones(5000)
            again.flush()
    with h5py.File("held.h5") as reopened:
        assert reopened["old"][:].tolist() == [0, 1, 2]
    assert any("not put back" in note and "held.h5" in note for note in files.notes)


def test_the_next_run_says_where_a_killed_script_has_moved_a_file(project):
    write_old(project, "last.pt")
    script = """
import os
from maskspec.undo.lifetime import files_put_back
from maskspec.watching.guard import Guard
with files_put_back() as files, Guard(files).installed():
    os.replace("last.pt", "previous.pt")
    os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", script])
    with undone() as files:
        pass
    assert "the old last.pt is previous.pt" in files.notes[-1]
