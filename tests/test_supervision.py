"""The command line gives a truthful exit code and report, whatever a subject or a shell does."""

import json
import os
import pickle
import pty
import shlex
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from maskspec.cli import supervision
from maskspec.cli.commands import commands
from maskspec.reporting.progress import Activity

MASK = """import ctypes, os, subprocess, sys, threading, time
import numpy as np

def mask(size):
    if size == 5:
        {}
    return np.tri(size, dtype=bool)
"""
OPTIONS = "--as causal_mask --arrays numpy --form keep --max-length 9"
CHECK = f"{shlex.quote(sys.executable)} -m maskspec check subject.py:mask {OPTIONS}"


@pytest.fixture
def shell(tmp_path):
    def run(line, at_size_five="pass"):
        (tmp_path / "subject.py").write_text(MASK.format(at_size_five))
        command = ["bash", "-o", "pipefail", "-c", line]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("behaviour", "found"),
    [
        ("os._exit(0)", "exit code 0"),
        ("ctypes.string_at(0)", "signal 11"),
        ("time.sleep(600)", "no answer in 3 s"),
        ("sum(range(10**14))", "no answer in 3 s"),
    ],
)
def test_a_death_or_a_hang_fails_and_names_its_case(shell, tmp_path, behaviour, found):
    (tmp_path / "r.json").write_text('{"status": "pass"}')
    done = shell(f"{CHECK} --json r.json --html r.html --timeout 3", behaviour)
    assert (done.returncode, found in done.stdout, "mask(size=5)" in done.stdout) == (1, True, True)
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "fail"


@pytest.mark.parametrize(
    ("limit", "code"), [("", 3), ("--seconds 60", 3), ("--seconds 60 --timeout 3000", 1)]
)
def test_only_a_timeout_makes_a_slow_call_a_failure(tmp_path, monkeypatch, capsys, limit, code):
    """The supervisor's clock runs fast once the subject has begun its endless call."""
    (tmp_path / "subject.py").write_text(MASK.format("open('begun', 'w'); time.sleep(600)"))
    ticks = count(0, 500)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervision, "monotonic", lambda: Path("begun").exists() and next(ticks))
    words = f"check subject.py:mask {OPTIONS} {limit}".split()
    assert commands.main(words, standalone_mode=False) == code
    assert "mask(size=5)" in capsys.readouterr().out


def test_our_own_time_and_death_are_not_the_subjects(tmp_path):
    record = supervision._Record(1, Activity("mask(size=5)", in_subject=False))
    (tmp_path / "record").write_bytes(pickle.dumps(record))
    worker = SimpleNamespace(wait=lambda _: None, returncode=None)
    with pytest.raises(supervision.NoReport, match="signal 9") as stopped:
        supervision._wait_for_result(
            worker, tmp_path, 60, 1e-9, lambda _: setattr(worker, "returncode", -9)
        )
    assert not stopped.value.is_fault


def test_an_audit_that_dies_names_its_call(shell, tmp_path):
    (tmp_path / "net.py").write_text(
        "import os\ndef f(x): return os._exit(0) if x.shape[1] > 99 else x"
    )
    done = shell(f"{sys.executable} -m maskspec audit net.py:f --stream 'reals(2)'")
    assert (done.returncode, "length 128" in done.stdout) == (1, True)


@pytest.mark.parametrize("redirection", ["> /dev/full", "| true", "--json /dev/full"])
def test_a_write_error_is_no_failure(shell, redirection):
    done = shell(f"{CHECK} {redirection}")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


@pytest.mark.parametrize("path", ["/dev/stdout", "log"])
def test_a_report_on_standard_output_is_added_to_a_log(shell, tmp_path, path):
    (tmp_path / "log").write_text("earlier\n")
    assert shell(f"{CHECK} --json {path} >> log").returncode == 0
    text, _, rest = (tmp_path / "log").read_text().partition("{")
    assert text.startswith("earlier\nPASS") and json.loads("{" + rest)["status"] == "pass"


def test_a_subject_can_neither_move_a_report_nor_print_into_it(shell, tmp_path):
    done = shell(f"{CHECK} --json r.json", "os.chdir('/'); os.write(1, b'noise')")
    assert ((tmp_path / "r.json").exists(), "noise" in done.stdout) == (True, False)


def test_one_path_for_both_reports_is_refused(cli):
    code, _, error = cli("check", "json:loads", "--as", "shift", "--json", "r", "--html", "./r")
    assert (code, "both reports" in error) == (2, True)


def test_colour_is_for_terminals(shell, tmp_path):
    assert "\x1b" not in shell(CHECK).stdout
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment["TERM"] = "xterm"
    subprocess.run(shlex.split(CHECK), cwd=tmp_path, stdout=theirs, env=environment, check=True)
    assert os.read(ours, 100).startswith(b"\x1b[1;32mPASS")


def test_a_bare_flag_is_true(cli):
    words = (
        "check",
        "maskspec.reference:labels",
        "--as",
        "labels",
        "--max-length",
        4,
        "--law",
        "call.returns",
    )
    assert "shifted=True" in cli(*words, "--shifted")[1]


def test_the_workflow_selects_one_session_for_each_torch(python, request):
    pytest.importorskip("nox")
    root = Path(request.config.rootpath)
    workflow = (root / ".github/workflows/ci.yml").read_text()
    [line] = [line for line in workflow.splitlines() if "pipx run nox" in line]
    for torch in json.loads(workflow.partition("torch: ")[2].splitlines()[0]):
        words = shlex.split(line.replace("${{ matrix.torch }}", torch).partition("run nox")[2])
        listed = python("-m", "nox", "-f", root / "noxfile.py", *words, "--list", "--json").stdout
        assert [(each["name"], each["call_spec"]["torch"]) for each in json.loads(listed)] == [
            ("cpu", torch)
        ]
