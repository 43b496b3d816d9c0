"""The pytest gate, in a scratch project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

GATE = """import torch, maskspec

def mask(n):
    if n == 2050:
        print(file=open("searches", "a"))
    return torch.full((n, n), -torch.inf).triu({diagonal})

test_mask = maskspec.check_tests(mask, "causal_mask", accept={accept})
test_model = maskspec.audit_tests(lambda x: x.cumsum(1), maskspec.reals(2), length=6)
"""
WAIVER = dict.fromkeys(["mask.no-future", "mask.softmax", "call.oracle"], "being fixed")


def test_green_red_waived_and_stale(python, tmp_path):
    def gate(diagonal, accept, *words):
        (tmp_path / "test_it.py").write_text(GATE.format(diagonal=diagonal, accept=accept))
        return python("-B", "-m", "pytest", "-q", *words)

    assert gate(1, {}, "-n", 2, "--junitxml", "out.xml").returncode == 0
    assert (tmp_path / "searches").read_text() == "\n"
    names = [case.get("name") for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")]
    assert {"test_mask[mask.no-future]", "test_model[model.future]"} < set(names)

    red = gate(2, {}, "--maskspec-seed", 7)
    assert (red.returncode, "mask(size=2)" in red.stdout, "--seed 7" in red.stdout) == (
        1,
        True,
        True,
    )
    waived = gate(2, WAIVER)
    assert (waived.returncode, "3 xfailed" in waived.stdout) == (0, True)
    assert "stale" in gate(1, WAIVER).stdout
    assert gate(1, {}, "--maskspec-devices", "cuda:99").returncode == 1


def test_skips_alone_are_not_green(python, tmp_path):
    call = "check_tests(lambda n: oracle.causal_mask(n), 'causal_mask', laws=['call.device'])"
    (tmp_path / "test_it.py").write_text(f"from maskspec import check_tests, oracle\ntest = {call}")
    assert "INCONCLUSIVE" in python("-m", "pytest").stdout


def test_an_unrelated_run_imports_nothing_heavy(python, tmp_path):
    body = (
        "assert {'maskspec_pytest', 'maskspec', 'torch'} & set(sys.modules) == {'maskspec_pytest'}"
    )
    (tmp_path / "test_it.py").write_text(f"import sys\ndef test(): {body}")
    assert python("-m", "pytest").returncode == 0


@pytest.mark.parametrize(
    "recipe",
    [
        "nox --no-venv --no-install -s masks",
        "pre_commit run --all-files --config pre-commit-config.yaml",
    ],
)
def test_a_recipe_turns_red_with_the_bug(python, tmp_path, monkeypatch, request, recipe):
    pytest.importorskip(recipe.split()[0])
    shutil.copytree(request.config.rootpath / "examples/gate", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    subprocess.run("git init -q && git add .", shell=True, cwd=tmp_path, check=True)
    assert python("-m", *recipe.split()).returncode == 0
    masks = tmp_path / "masks.py"
    masks.write_text(masks.read_text().replace("triu(1)", "triu(2)"))
    red = python("-m", *recipe.split())
    assert (red.returncode, "make_mask(size=2)" in red.stdout) == (1, True)


def test_a_subject_cannot_end_pytest_with_success(python, tmp_path):
    call = "check_tests(lambda n: os._exit(0), 'causal_mask', arrays='numpy')"
    (tmp_path / "test_it.py").write_text(
        f"import os\nfrom maskspec import check_tests\ntest = {call}"
    )
    done = python("-m", "pytest", "-x")
    assert (done.returncode, "os._exit(0)" in done.stdout) == (1, True)
