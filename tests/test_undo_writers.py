"""Each way of writing a file is seen, and undone."""

import logging
import os
import re
import shutil
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from maskspec.watching.guard import Refused
from trees import tree, write_old
from undoing import WRITERS, undone, with_safetensors, write_with

pytestmark = pytest.mark.usefixtures("project")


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


def test_a_database_that_the_caller_has_open_keeps_its_commits():
    with closing(sqlite3.connect("held.db", isolation_level=None)) as held:
        held.executescript("pragma journal_mode=wal; create table t as select 1")
        with undone(), closing(sqlite3.connect("held.db")) as again:
            assert again.execute("select * from t").fetchall() == [(1,)]
        held.execute("insert into t values (2)")
    with closing(sqlite3.connect("held.db")) as reopened:
        assert reopened.execute("select * from t").fetchall() == [(1,), (2,)]


def test_a_log_that_is_left_open_is_named(project):
    write_old(project, "log")
    with ExitStack() as stack, undone() as files:
        stack.enter_context(open("log", "a")).write("new")
    assert any(note.startswith("left open") and "log" in note for note in files.notes)
